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
