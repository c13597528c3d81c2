#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# The debug kernel fails allocations on request, and clean-log.sh notices each of
# its checkers. For --kernel debug with bugs/made-up-checker-bait.patch.
#
# row: debug debug-checkers rxe patch=made-up-checker-bait expect=warnings

# The tests are called by name.
# shellcheck disable=SC2317

# shellcheck source=selftests/common/lib.sh
. "${0%/*}/../../common/lib.sh"

switch=/sys/module/rdma_rxe/parameters/bait

bait()
{
	[[ -e $switch ]] || skip "needs bugs/made-up-checker-bait.patch"
	echo "$1" >$switch
}

# checked TEST: run that test of clean-log.sh, and leave its output in $report.
checked()
{
	RDMASTRESS_TESTS=$1 "$selftests/common/clean-log.sh" >"$report"
}

# noticed BAIT TEST PATTERN: require that TEST fails, and shows PATTERN.
noticed()
{
	bait "$1"
	! checked "$2" || fail "$2 passed"
	says "^not ok 1 $2"
	says "$3"
}

# Makes the earlier reports look like the rest of the log, so that each fault is judged alone.
forget_reports()
{
	dmesg --clear
	echo 'Linux version of a cleared log' >/dev/kmsg
}

all_is_quiet_at_first()
{
	checked 'kmemleak_finds_nothing lockdep_is_still_on log_has_no_report'
	[[ $(grep -c '^ok [^#]*# [0-9]* s$' "$report") == 3 ]]
}

# The patch sets current->fail_nth around one GFP_KERNEL allocation of each kind.
first_allocation_can_be_failed()
{
	local kind

	for kind in kmalloc page highmem; do
		mark_log
		bait "fail-$kind"
		logged "bait: $kind: spared, then failed" || fail "$kind did not fail"
	done
}

leak_is_noticed()
{
	noticed leak kmemleak_finds_nothing 'bait_leak'
}

# This comes before the reports that would switch lockdep off themselves.
lock_inversion_is_noticed()
{
	noticed inversion lockdep_is_still_on 'switched itself off'
	noticed none log_has_no_report 'circular locking dependency'
}

atomic_sleep_is_noticed()
{
	forget_reports
	noticed sleep log_has_no_report 'sleeping function called from invalid context'
}

bad_shift_is_noticed()
{
	forget_reports
	noticed shift log_has_no_report 'UBSAN: shift-out-of-bounds'
}

use_after_free_is_noticed()
{
	forget_reports
	noticed freed log_has_no_report 'KASAN: slab-use-after-free'
}

lost_log_is_no_pass()
{
	dmesg --clear
	noticed none log_has_no_report 'start of the log is lost'
}

run_tests all_is_quiet_at_first first_allocation_can_be_failed leak_is_noticed \
	lock_inversion_is_noticed atomic_sleep_is_noticed bad_shift_is_noticed \
	use_after_free_is_noticed lost_log_is_no_pass
