# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash disable=SC2016,SC2154
#
# For programs that use lib.sh on a firmware model.

hcactl=$selftests/hca/hcactl

# fault FAULT...: inject a fault until the test ends.
fault()
{
	trap '"$hcactl" fault none' EXIT
	"$hcactl" fault "$@"
}

# agrees: require that the report has the model's counts since "hcactl mark".
agrees()
{
	local model

	model=$("$hcactl" stat)
	holds --argjson model "$model" \
		'.runs[0].icm | [.mapped, .unmapped, .fresh] == ($model | [.mapped, .unmapped, .fresh])' ||
		fail "the model has $model"
}

# rebind: start the driver afresh, which gives back all that it has lost.
rebind()
{
	local address driver

	address=$("$hcactl" device)
	driver=$(readlink -f "/sys/bus/pci/devices/$address/driver")
	echo "$address" >"$driver/unbind"
	echo "$address" >"$driver/bind"
}

# ipoib_up: give port 1 the address 192.0.2.1, which rdma_cm needs. On RoCE it has it already.
ipoib_up()
{
	[[ $RDMASTRESS_LINK != roce ]] || return 0
	modprobe ib_ipoib
	ip link set ib0 up
	ip address replace 192.0.2.1/24 dev ib0
}

# dma_is_clean: require that the adapter has made no forbidden access since "hcactl mark".
dma_is_clean()
{
	local model

	model=$("$hcactl" stat)
	jq -e '.dma_unmapped + .dma_denied == 0' <<<"$model" >/dev/null || fail "the model has $model"
}
