#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# What the debug kernel's checkers have found since it booted. selftests/run
# ends each row of the debug tier with this. It unloads rdmastress.

# The tests are called by name.
# shellcheck disable=SC2317

# shellcheck source=selftests/common/lib.sh
. "${0%/*}/lib.sh"

# Once the module is gone, so are its pointers to whatever it failed to free.
module_unloads()
{
	needs_test_machine
	rmmod rdmastress
}

kmemleak_finds_nothing()
{
	needs_debug_kernel
	scan_for_leaks >"$tmp/leaks"
	head -n 200 "$tmp/leaks"
	[[ ! -s $tmp/leaks ]] || fail "leaked objects: $(grep -c '^unreferenced' "$tmp/leaks")"
}

# Lockdep gives up at its first report, and when its tables are full.
lockdep_is_still_on()
{
	needs_debug_kernel
	grep -qE '^ *debug_locks: +1$' /proc/lockdep_stats || fail "lockdep has switched itself off"
}

log_has_no_report()
{
	local reports='^(WARNING|UBSAN|Oops): |^(kernel )?BUG[: ]|^(rcu: )?INFO: |^kmemleak: .*([Dd]isabl|[Cc]annot)'

	dmesg --notime >"$tmp/log"
	grep -q '^Linux version' "$tmp/log" || fail "the start of the log is lost"
	! grep -E -m 10 -A 70 "$reports" "$tmp/log" || fail "the kernel complained"
}

run_tests module_unloads kmemleak_finds_nothing lockdep_is_still_on log_has_no_report
