#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# The guards of "limits", on rxe.
#
# row: quick limits-rxe rxe step=2

# The tests are called by name, and jq expands what is in single quotes.
# shellcheck disable=SC2016,SC2317

# shellcheck source=selftests/common/lib.sh
. "${0%/*}/../../common/lib.sh"

the_budget_bounds_a_search()
{
	stress pass 'limits obj=qp mem=4m'
	holds '.runs[0].limits[0] | .field == "send_wr" and .bound == "budget" and .largest < 16384'
	says 'raise mem='
}

a_budget_of_nearly_all_memory_leaves_a_margin()
{
	local kills

	needs_test_machine
	kills=$(grep ^oom_kill /proc/vmstat)
	stress pass "limits obj=srq mem=$(awk '/^MemAvailable/ { print int($2 * 0.97) }' /proc/meminfo)k"
	grep -qx "$kills" /proc/vmstat
}

a_request_over_the_budget_runs_nothing()
{
	stress E2BIG 'limits send_wr=1m send_sge=32'
	holds '.runs == [] and (.errors[0].message | test("over the memory budget"))'
	stress E2BIG 'limits send_wr=16384 mem=1m'
}

what_would_warn_needs_force()
{
	stress EPERM 'limits pages=1m'
	holds '.runs == [] and (.errors[0].message | test("warn.*force=1"))'
}

a_count_needs_force_if_the_kernel_would_panic()
{
	local knob

	needs_test_machine
	for knob in /proc/sys/kernel/panic_on_{warn,oops}; do
		# shellcheck disable=SC2064
		trap "echo 0 >$knob" EXIT
		echo 1 >"$knob"
		stress EPERM 'limits obj=pd count=max'
		says "${knob##*/} is set"
		stress pass 'limits obj=pd count=max mem=1m force=1 account=none'
		echo 0 >"$knob"
	done
}

every_object_can_be_counted()
{
	stress pass 'limits count=max mem=4m account=restrack'
	holds '.runs | length == 8 and all(.count | .bound == "budget" and .first == .again)'
}

the_samples_pass()
{
	local sample

	for sample in "$checkout"/samples/{lustre,nfs}-qp.conf; do
		send pass "$(<"$sample")"
		says '^ok 1 limits obj=qp '
	done
}

run_tests the_budget_bounds_a_search a_budget_of_nearly_all_memory_leaves_a_margin \
	a_request_over_the_budget_runs_nothing what_would_warn_needs_force \
	a_count_needs_force_if_the_kernel_would_panic every_object_can_be_counted the_samples_pass
