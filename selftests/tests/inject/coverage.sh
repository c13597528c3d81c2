#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Usage: coverage.sh [TEST]...
#
# "coverage=1" tells the functions that ran from those that did not.
#
# row: quick check-rxe rxe step=2 -- check_is_covered
# row: full coverage rxe

# The tests are called by name, and jq expands what is in single quotes.
# shellcheck disable=SC2016,SC2317

# shellcheck source=selftests/common/lib.sh
. "${0%/*}/../../common/lib.sh"
# shellcheck source=selftests/common/track.sh
. "${0%/*}/../../common/track.sh"

# is_missed true|false FUNCTION...: require that of these functions of rxe.
is_missed()
{
	holds --argjson expected "$1" --arg names "${*:2}" '.coverage.rdma_rxe.missed as $missed |
		$names | split(" ")[] | IN($missed[]) == $expected'
}

check_is_covered()
{
	stress pass 'check only=cycle-pd,cycle-cq coverage=1 account=none'
	is_missed false rxe_alloc_pd rxe_create_cq
	is_missed true rxe_create_qp rxe_mmap
	holds '.coverage[] | .reached + (.missed | length) == .functions'
	holds '.coverage | .ib_core.reached > 0 and .rdma_cm.reached == 0'
	no_probe_is_attached
}

# The runs of one report add up, and the total is that of the kernel's own list.
runs_add_up()
{
	local keys="coverage=1 account=none dev=$dev" functions

	functions=$(grep -F '[rdma_rxe]' /sys/kernel/tracing/available_filter_functions |
		grep -cv __ftrace_invalid_address)
	send pass "check only=cycle-pd $keys"$'\n'"check only=cycle-cq $keys format=json"
	is_missed false rxe_alloc_pd rxe_create_cq
	holds --argjson functions "$functions" '.coverage.rdma_rxe.functions == $functions'
	send pass "check only=cycle-pd $keys"
	says "^#   rdma_rxe: [0-9]+ of $functions \([0-9]+%\)$"
	stress pass 'check only=cycle-pd account=none'
	holds 'has("coverage") | not'
}

track_follows_a_reload()
{
	begin_track 'coverage=1 account=warnings'
	stress pass 'cycle obj=srq count=1 rounds=1 account=none'
	rdma link delete "$dev"
	rmmod rdma_rxe
	modprobe rdma_rxe
	rdma link add "$dev" type rxe netdev dummy0
	stop_track pass
	is_missed false rxe_create_srq rxe_register_device
	is_missed true rxe_mmap
	no_probe_is_attached
}

(($# > 0)) || set -- check_is_covered runs_add_up track_follows_a_reload
run_tests "$@"
