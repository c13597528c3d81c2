#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# The CQ of an IPoIB interface overruns, and the log has only its number, as reported of mthca
# in 2007.
#
# row: full ipoib-overrun mthca

# The tests are called by name, and jq expands what is in single quotes.
# shellcheck disable=SC2016,SC2317

# shellcheck source=selftests/common/lib.sh
. "${0%/*}/../../common/lib.sh"
# shellcheck source=selftests/common/hca.sh
. "${0%/*}/../../common/hca.sh"
# shellcheck source=selftests/common/watch.sh
. "${0%/*}/../../common/watch.sh"

# qp_of INTERFACE: print the number of its QP, which is part of its hardware address.
qp_of()
{
	echo $((16#$(cut -d: -f2-4 "/sys/class/net/$1/address" | tr -d :)))
}

# cq_of INTERFACE: print the number of the CQ on which that QP's receives complete.
cq_of()
{
	stress pass 'watch timeout=1'
	jq --argjson qp "$(qp_of "$1")" '.runs[0].qps[] | select(.qp == $qp and .completes != "send").cq' "$report"
}

each_cq_has_its_interface()
{
	local interface cq

	for interface in ib0 ib1; do
		cq=$(cq_of $interface)
		holds --argjson cq "$cq" --arg interface $interface \
			'.runs[0].cqs[] | select(.cq == $cq) | [.owner, .interface] == ["ib_ipoib", $interface]'
	done
	holds '.runs[0].cqs | map(select(.owner != "ib_ipoib")) | length > 0 and all(.interface == null)'
}

overrun_names_the_interface()
{
	local cq number

	cq=$(cq_of ib1)
	begin_watch timeout=60
	"$hcactl" fault overrun "$cq"
	await 10 logged 'overrun: .*interface ib1'
	stop_watch
	jq -r '.findings[].summary' "$report"
	holds --argjson cq "$cq" '.findings | length == 1 and (.[0] | [.kind, .cq, .interface] ==
		["overrun", $cq, "ib1"] and .producer >= 0 and .pending == .producer - .consumer)'

	number=$(new_log | sed -n 's/^ib_mthca .*CQ overrun on CQN //p')
	stress pass "watch cq=$number"
	holds '.runs[0].cqs | map(.interface) == ["ib1"]'
	says 'interface ib1.* producer index [0-9]+, consumer index [0-9]+'
}

ipoib_up
ip link set ib1 up
run_tests each_cq_has_its_interface overrun_names_the_interface
