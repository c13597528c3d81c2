#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# "overrun" on a healthy driver; with "faults", on rxe with bugs/made-up-overruns.patch.
#
# row: quick data-rxe rxe step=2
# row: full data-siw siw step=2 patch=healthy-siw-accept
# row: full overrun-faults rxe patch=made-up-overruns -- faults

# The tests are called by name, and jq expands what is in single quotes.
# shellcheck disable=SC2016,SC2317

# shellcheck source=selftests/common/lib.sh
. "${0%/*}/../../common/lib.sh"

each_side_is_reported_and_contained()
{
	needs_test_machine
	stress pass overrun
	holds '[.runs[].name | capture("side=(?<it>\\w+)").it] == ["send", "recv", "shared"]'
	holds '.runs | all(.ledgers.memory == "on" and (.overruns | length >= 4 and
		all(.events > 0 and .lost > 0 and .kept >= .entries and .kept + .lost == .owed)))'
}

rdma_cm_is_a_choice()
{
	needs_test_machine
	stress pass 'overrun side=shared rounds=1 rdma_cm=1 account=none'
	holds '.runs[0] | .overruns[0].events > 0 and (has("mtu") | not)'
}

needs_force_where_a_warning_is_fatal()
{
	needs_test_machine
	sysctl -q kernel.panic_on_warn=1
	trap 'sysctl -q kernel.panic_on_warn=0' EXIT
	stress EPERM overrun
	says 'panic_on_warn is set; add force=1'
	stress pass 'overrun side=send cqe=1 rounds=1 account=none force=1'
}

# planted FAULT EXPECTED
planted()
{
	echo "$1" >/sys/module/rdma_rxe/parameters/overrun_fault
	stress "$2" 'overrun side=send'
}

silent_overrun_is_found()
{
	planted silent EUCLEAN
	holds '[.findings[] | [.kind, .rule, .events, .lost > 0]] == [["overrun", "overrun-unreported", 0, true]]'
}

cq_that_never_fills_is_no_pass()
{
	planted bottomless ENODATA
	holds '.runs[0].reason | startswith("nothing overran")'
}

device_that_dies_is_found()
{
	planted fatal EUCLEAN
	holds '[.findings[].summary] | (.[0] | test("did not use the CQ")) and (.[1] | test("new connection"))'
	holds '[.findings[].rule] == ["other-connection-broken", "new-connection-broken"]'
}

case ${1-} in
faults)	run_tests silent_overrun_is_found cq_that_never_fills_is_no_pass device_that_dies_is_found ;;
*)	run_tests each_side_is_reported_and_contained rdma_cm_is_a_choice \
		needs_force_where_a_warning_is_fatal ;;
esac
