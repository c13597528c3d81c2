#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Usage: selftests/control.sh [short]
#
# The device node: who may use it, what it refuses, and how a run is ended.
# "short" leaves out the tests that would take minutes on the debug kernel.
#
# row: quick control rxe minutes=4
# row: debug debug-control rxe timeout=1800 -- short

# The tests are called by name, and jq expands what is in single quotes.
# shellcheck disable=SC2016,SC2317

# shellcheck source=selftests/common/lib.sh
. "${0%/*}/common/lib.sh"

quick="cycle count=8 rounds=4 account=none dev=$dev"
long='cycle rounds=1000000'
# A valid command whose verdict is inconclusive on any device.
failing="cycle obj=qp send_sge=1000 count=1 account=none dev=$dev"

# runs N: require that N runs have begun since mark_log.
runs()
{
	local count

	new_log >"$tmp/log" || return
	count=$(grep -c '^rdmastress: cycle obj=[a-z]* count=' "$tmp/log" || true)
	((count == $1)) || fail "$count runs began, expected $1"
}

only_an_administrator_may_open()
{
	[[ $(stat -c %a $node) == 600 ]]
	setpriv --bounding-set -sys_admin cat $node 2>&1 | errno_of >"$report" || true
	says EPERM
}

bad_input_runs_nothing()
{
	mark_log
	send EINVAL 'cylce'
	says "^not ok 1 EINVAL # ERROR line 1: unknown command 'cylce' \(did you mean cycle\?\); choose from cycle"
	stress EINVAL 'cycle count=0'
	holds '.verdict == "error" and .runs == [] and (.errors[0].message | test("count=0.* 1 to "))'
	stress EINVAL 'cycle obj=cqq'
	says 'one or more of cq, qp'
	stress EINVAL 'cycle send_wr=8'
	says 'nothing for obj=cq'
	stress EINVAL 'cycle port=99'
	says 'no such port'
	send ENODEV 'cycle dev=nonesuch'
	says "choose from .*$dev"

	# A later line is checked, against the device too, before the first runs.
	printf '%s\n' "$quick" 'cycle dev=nonesuch' >"$tmp/script"
	! cat "$tmp/script" 2>/dev/null >$node || fail "a bad second line was accepted"
	grep -q 'line 2: dev=nonesuch' $node
	runs 0
}

requests_over_the_limits_run_nothing()
{
	mark_log
	stress E2BIG 'cycle count=4096 mem=1m'
	says 'over the memory budget.*would fit'
	stress E2BIG 'cycle obj=qp count=16m send_wr=16m'
	# The objects alone would fit the budget, but not with their entries in the ledgers.
	stress E2BIG 'cycle obj=pd count=20000 mem=20m'
	stress E2BIG 'cycle mem=1000t'
	says 'are available'
	head -c 70000 /dev/zero | tr '\0' '\n' >"$tmp/script"
	dd if="$tmp/script" of=$node bs=70000 2>&1 | errno_of >"$report" || true
	says E2BIG
	runs 0
}

most_of_a_device_needs_force()
{
	local command='cycle obj=ah count=20000 rounds=1 account=none'

	needs_test_machine
	sysctl -q kernel.panic_on_oops=1
	trap 'sysctl -q kernel.panic_on_oops=0' EXIT
	stress EPERM "$command"
	says 'add force=1'
	stress pass "$command force=1"
}

default_count_fits_the_budget()
{
	stress pass 'cycle mem=1m rounds=4 account=none'
	holds '.runs[0].rounds[0].created | . > 10 and . < 128'
}

failure_runs_once_from_every_writer()
{
	local writer writers=(
		'bash -c "echo $failing >$node"'
		'bash -c "printf %s \"$failing\" >$node"'
		'dash -c "echo $failing >$node"'
		'busybox sh -c "echo $failing >$node"'
		'echo "$failing" | tee $node'
		'echo "$failing" | busybox tee $node'
		'/bin/echo "$failing" >$node'
		'python3 -c "with open(\"$node\", \"w\") as f: f.write(\"$failing\")"'
		'python3 -c "with open(\"$node\", \"w\") as f: print(\"$failing\", file=f, flush=True)"'
	)

	needs dash busybox python3
	for writer in "${writers[@]}"; do
		mark_log
		! eval "$writer" >/dev/null 2>&1 || fail "no failing status from: $writer"
		runs 1 || fail "from: $writer"
	done
}

failure_runs_again_after_its_report_is_read()
{
	mark_log
	exec 3<>$node
	! echo "$failing" 2>/dev/null >&3 || fail "it passed"
	cat <&3 >/dev/null
	! echo "$failing" 2>/dev/null >&3 || fail "it passed"
	runs 2
}

text_is_taken_as_saved()
{
	printf '\xef\xbb\xbf# \xe9\r\n\r\nCYCLE\tCount=0x10  ROUNDS=4 dev=%s # x\r\ncycle count=1K rounds=4 dev=%s format=JSON' \
		"$dev" "$dev" >"$tmp/script"
	cat "$tmp/script" >$node
	cat $node >"$report"
	holds '[.runs[].rounds[0].created] == [16, 1024]'
}

line_cut_at_a_block_waits()
{
	local size

	for size in 512 1536 4096; do
		# The first block ends after "count=1".
		printf "#%$((size - 15))s\\n%s\\n" '' "cycle count=12 rounds=4 account=none dev=$dev format=json" >"$tmp/script"
		dd if="$tmp/script" of=$node bs=$size status=none
		cat $node >"$report"
		holds '[.runs[].rounds[0].created] == [12]'
	done

	printf '%4096s' "$quick format=json" >"$tmp/script"
	cat "$tmp/script" >$node
	cat $node >"$report"
	holds '[.runs[].rounds[0].created] == [8]'
}

# The second half of this comment would be a command.
rest_of_a_failed_write_does_not_run()
{
	mark_log
	exec 3<>$node
	printf '%512s' $'nonsense\n# not this: ' >"$tmp/script"
	dd if="$tmp/script" status=none 2>&1 >&3 | errno_of >"$report" || true
	says EINVAL
	echo "$quick" 2>&1 >&3 | errno_of >"$report" || true
	says EINVAL
	runs 0
	cat <&3 >/dev/null
	echo "$quick" >&3
	runs 1
}

# dd calls close() itself. A subshell closes the file only as it exits, when signals no longer
# reach it.
run_at_the_close_can_be_killed()
{
	local closer

	printf '%4096s' "$long dev=$dev" >"$tmp/script"
	for closer in dd exit; do
		case $closer in
		dd)	dd if="$tmp/script" of=$node bs=4096 status=none & ;;
		exit)	printf %s "$(<"$tmp/script")" >$node & ;;
		esac
		writer=$!
		disown
		await 60 is_running
		kill -KILL "$writer"
		await 30 test ! -e "/proc/$writer" || fail "the $closer survived"
		grep -q 'stopped or interrupted' $node
		send pass "$quick"
	done
}

killed_writer_runs_no_half_line()
{
	mark_log
	exits 137 bash -c 'exec 3>"$2"; printf %512s "$1" >&3; kill -KILL $$' - "$quick" $node
	await 10 grep -q 'stopped or interrupted' $node
	runs 0
}

one_file_is_one_report()
{
	exec 3<>$node
	echo "$quick format=json" >&3
	echo devices >$node
	echo "$quick obj=pd" >&3
	cat <&3 >"$report"
	holds '[.runs[].command | .[0:12]] == ["cycle obj=cq", "cycle obj=pd"]'
	cmp "$report" $node
}

unfinished_write_never_reads_as_a_result()
{
	local reads=0

	exec 3<>$node
	{ for _ in $(seq 20); do echo "$quick format=json"; done; echo "$long dev=$dev"; } >"$tmp/script"
	cat "$tmp/script" 2>/dev/null >&3 &
	await 60 grep -q 'still running' $node
	until grep -q 'rounds=1000000' "$report"; do
		cat $node >"$report"
		says '"running": true'
		((++reads < 1000))
	done
	cat <&3 >"$report"
	holds '.verdict == "inconclusive" and .runs[0].running'
	send pass stop
}

# has_progress FILTER: tell whether FILTER is true of the run that is active.
has_progress()
{
	cat $node >"$report"
	holds ".runs[0] | .running? and ($1)" >/dev/null 2>&1
}

progress_says_how_far()
{
	local first

	mark_log
	launch "devices; $quick; $long count=8 dev=$dev; cycle"
	await 60 has_progress '.total? == 1000000 and .done > 0'
	holds '.runs[0] | .run_number == 2 and .runs == 3 and (.progress | test("^rounds [0-9]+ to "))'
	first=$(jq '.runs[0].done' "$report")
	await 60 has_progress ".done > $first"
	await 30 logged 'cycle obj=cq on .*; [0-9]+% done; run 2 of 3$'
	send pass stop
	ends EINTR
	holds 'all(.runs[]; .done? == null and .run_number? == null)'

	# Misuse is harmless only to the test machine.
	[[ ${RDMASTRESS_HCA-} ]] || return 0
	echo "check only=queries,random sequences=100000 dev=$dev" 2>"$tmp/result" >$node &
	writer=$!
	await 60 grep -q 'check random on .*still running: round' $node
	cat $node >"$report"
	grep -qzP '# done: 0\n# total: 4\n# run_number: 2\n# runs: 2\n' "$report"
	send pass stop
	ends EINTR
}

help_devices_and_stop_answer_during_a_run()
{
	start "$long"
	stress EBUSY cycle
	send pass help
	says ' cycle  *create and destroy'
	send pass 'devices format=json'
	holds --arg dev "$dev" 'any(.runs[0].devices[]; .name == $dev and .ledgers.memory == "yes" and
		.advertised_counts.cq > 0 and .ports[0].port >= 0)'
	is_running

	send pass stop
	ends EINTR
	holds '.verdict == "error" and .errors[0].errno == "EINTR" and .runs[0].verdict == "inconclusive"'
	send pass stop
	says 'no run was active'
	send pass "$quick"
}

# As at a shell prompt, the write and the read each open the device.
answer_is_read_once_during_a_run()
{
	start "$long"
	echo devices format=json >$node
	cat $node >"$report"
	holds --arg dev "$dev" '(.runs | length == 1) and any(.runs[0].devices[]; .name == $dev)'
	is_running
	exits 1 bash -c 'echo "$1" >"$2"' - "$quick" $node
	cat $node >"$report"
	says 'EBUSY.*another run is active'
	is_running
	send pass stop
	ends EINTR

	# An answer that nobody has read does not hide the run's result.
	start "$long"
	echo help >$node
	send pass stop
	ends EINTR
	holds '.errors[0].errno == "EINTR"'
}

stopped_command_is_not_retried()
{
	needs python3
	mark_log
	python3 -c "import os; os.write(os.open('$node', os.O_WRONLY), b'$long dev=$dev')" 2>/dev/null &
	await 60 is_running
	send pass stop
	! wait $! || fail "the stopped write succeeded"
	runs 1
}

signal_ends_the_run()
{
	local signal

	for signal in TERM KILL; do
		start "$long"
		kill -s $signal "$writer"
		wait "$writer" 2>/dev/null || true
		grep -q 'stopped or interrupted' $node
		send pass "$quick"
	done
}

end_of_a_background_job_does_not()
{
	bash -c 'sleep 600 & echo $! >"$1"; echo "$2" >"$3"' - "$tmp/job" "$long dev=$dev" $node 2>"$tmp/result" &
	writer=$!
	await 60 is_running
	kill "$(<"$tmp/job")"
	sleep 1
	is_running
	send pass stop
	ends EINTR
}

tests=(only_an_administrator_may_open bad_input_runs_nothing requests_over_the_limits_run_nothing
       failure_runs_again_after_its_report_is_read line_cut_at_a_block_waits one_file_is_one_report
       help_devices_and_stop_answer_during_a_run stopped_command_is_not_retried signal_ends_the_run
       rest_of_a_failed_write_does_not_run run_at_the_close_can_be_killed killed_writer_runs_no_half_line
       answer_is_read_once_during_a_run)
[[ ${1-} == short ]] ||
	tests+=(most_of_a_device_needs_force default_count_fits_the_budget
		failure_runs_once_from_every_writer text_is_taken_as_saved
		unfinished_write_never_reads_as_a_result end_of_a_background_job_does_not
		progress_says_how_far)
run_tests "${tests[@]}"
