#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Usage: inject.sh [VERBS]
#
# Injection finds the faults of bugs/made-up-error-paths.patch and names their failure, passes
# without them, and leaves alone what it must not fail. VERBS is what common/workloads/build prints.
#
# row: quick check-rxe rxe step=3 tests=force_is_needed,healthy_driver_passes
# row: full inject rxe patch=made-up-error-paths timeout=1800 minutes=6 -- \
#	$(selftests/common/workloads/build)
# row: full inject-rxe-faults rxe tests=read_reply_warns,qp1_stays_in_error
# row: full inject-rxe-mended rxe patch=healthy-rxe-read-reply patch=healthy-rxe-qp1 tests=rxe_is_mended

# The tests are called by name, and jq expands what is in single quotes.
# shellcheck disable=SC2016,SC2317

# shellcheck source=selftests/common/lib.sh
. "${0%/*}/../../common/lib.sh"
# shellcheck source=selftests/common/track.sh
. "${0%/*}/../../common/track.sh"

verbs=${1-}
cqs='cycle obj=cq inject=1 force=1 settle=1'

plant()
{
	set_switch /sys/module/rdma_rxe/parameters/error_fault made-up-error-paths "$1"
}

# is_blamed KIND: require just one finding, of KIND, after the failure of a CQ's buffer.
is_blamed()
{
	holds --arg kind "$1" '[.findings[].kind] == [$kind]'
	holds '.findings[0] | .injected.function == "rxe_queue_init" and
		(.summary | test("after a failed allocation in rxe_queue_init"))'
	holds '.findings[0] | .injected.site as $site | .command | contains(" site=\($site) call=")'
}

force_is_needed()
{
	stress EPERM 'check inject=1'
	stress EPERM 'cycle site=1'
	stress EPERM 'track inject=1'
	stress EOPNOTSUPP 'check only=no-memory'
	holds '.runs[0] | (.name | test("^check inject ")) and (.reason | test("force=1"))'
}

# With the patch, a failure of what must not fail would warn.
healthy_driver_passes()
{
	mark_log
	stress pass "$cqs"
	holds '.runs[0].injection | .failed_sites >= 3 and .failures >= 4 * .failed_sites'
	logged 'failing the allocation in rxe_queue_init, .*; to repeat: cycle obj=cq .* site=0x'
	no_probe_is_attached
}

teardown_is_not_failed()
{
	plant none
	stress pass "$cqs"
	holds '.runs[0].injection.teardown_sites >= 1'
}

unknown_site_is_inconclusive()
{
	stress ENODATA "$cqs site=1"
	says 'did not get to that site'
}

call_that_never_comes_is_inconclusive()
{
	stress ENODATA "$cqs call=500"
	says 'none of the planned calls came'
}

# The neighbour exits if one of its verbs fails.
neighbour_is_not_failed()
{
	start_verbs busy cq 1000 16
	stress pass "$cqs account=warnings rounds=50"
	end_verbs
}

warning_is_found_and_repeated()
{
	plant warn
	stress EUCLEAN 'check only=regions trial=1 inject=1 force=1'
	is_blamed kernel-warning
	send EUCLEAN "$(jq -r '.findings[0].command' "$report") format=json"
	is_blamed kernel-warning
	holds '.runs[0].injection.failures == 1'
}

later_failure_is_found()
{
	plant break
	stress EUCLEAN "$cqs"
	is_blamed conformance
	holds '.findings[0].rule == "no-recovery"'
}

leak_is_found()
{
	plant leak
	stress EUCLEAN "$cqs"
	is_blamed memory
	finds memory plant_error_leak
}

lost_slot_is_found()
{
	plant slot
	stress EUCLEAN "$cqs"
	is_blamed numbers
}

# Documentation/injection.rst traces these two.
read_reply_warns()
{
	stress EUCLEAN 'check only=opcodes inject=1 force=1'
	holds '[.findings[].known_fault] == ["read-reply-resumes-late"]'
}

qp1_stays_in_error()
{
	stress EUCLEAN 'cycle obj=conn site=all force=1'
	holds '[.findings[].known_fault] == ["qp1-stays-in-error"]'
}

rxe_is_mended()
{
	stress pass 'check only=opcodes inject=1 force=1'
	stress pass 'cycle obj=conn site=all force=1'
}

# injected EXPECTED [KEYS]: repeat a small application under a track, and require that result.
injected()
{
	begin_track "until=verdict timeout=$track_timeout settle=1 inject=1 force=1 ${2-}"
	"$selftests/common/mark-cqs.py" "$dev"
	observer_ends "$1"
}

healthy_track_passes()
{
	injected pass
	holds '.runs[0] | .injection.failed_sites >= 4 and .marks > 2 * .injection.failed_sites'
	holds 'any(.runs[0].injection_sites[]; .function == "rxe_queue_init" and .failures > 0)'
	no_probe_is_attached
}

# The neighbour creates CQs from the same sites as the workload, and far more often.
neighbour_survives_a_track()
{
	launcher=setsid start_verbs busy cq 1000 16
	injected pass account=warnings
	holds '.runs[0].injection.failed_sites >= 4'
	end_verbs
}

pid_chooses_the_work()
{
	local other

	stress EINVAL 'track pid=1'
	stress EINVAL 'track inject=1 force=1 pid=4194304'
	injected pass "account=warnings pid=$$"
	injected pass 'account=warnings pid=all'
	sleep "$track_timeout" &
	other=$!
	injected ENODATA "account=warnings pid=$other"
	kill "$other"
	says 'nothing was failed'
}

track_finds_the_later_failure()
{
	plant break
	injected EUCLEAN
	is_blamed conformance
}

track_finds_the_leak()
{
	plant leak
	injected EUCLEAN
	is_blamed memory
}

unfinished_track_is_inconclusive()
{
	begin_track 'inject=1 force=1'
	stop_track ENODATA
	says 'nothing was failed'
}

run_tests force_is_needed healthy_driver_passes teardown_is_not_failed unknown_site_is_inconclusive \
	neighbour_is_not_failed warning_is_found_and_repeated later_failure_is_found leak_is_found \
	lost_slot_is_found unfinished_track_is_inconclusive healthy_track_passes \
	call_that_never_comes_is_inconclusive neighbour_survives_a_track pid_chooses_the_work \
	track_finds_the_later_failure track_finds_the_leak
