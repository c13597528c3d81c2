#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Usage: program.sh VERBS, the program that common/workloads/build prints.
#
# "rdmastress track" and "rdmastress mark" on the module.
#
# row: full track-program rxe patch=made-up-blind-spots timeout=1800 minutes=8 -- \
#	$(selftests/common/workloads/build)

# The tests are called by name, and jq and sh expand what is in single quotes.
# shellcheck disable=SC2016,SC2317

# shellcheck source=selftests/common/lib.sh
. "${0%/*}/../../common/lib.sh"
# shellcheck source=selftests/common/source-lines.sh
. "${0%/*}/../../common/source-lines.sh"

verbs=${1:?name the program of common/workloads/build}
loop=("$verbs" "$dev" loop cq 16 1)
keys=(settle=2 timeout=300)

plant_leak()
{
	set_switch /sys/module/rdma_rxe/parameters/plant made-up-blind-spots 1 0
}

is_tracking()
{
	grep -q 'still running: tracking' "$node"
}

has_no_track()
{
	! grep -q 'still running' "$node"
}

has_gone()
{
	[[ ! -e /proc/$1 ]]
}

# begin ARGUMENT...: start "rdmastress --json track" as process $program.
begin()
{
	env --default-signal rdmastress --json track "${keys[@]}" "$@" >"$tmp/json" 2>"$tmp/stderr" &
	program=$!
}

# finish STATUS: wait for it, and require that status and one line of JSON.
finish()
{
	local status=0

	wait "$program" || status=$?
	cp "$tmp/json" "$report"
	((status == $1)) || fail "the status is $status, and not $1: $(tail "$tmp/stderr")"
	[[ $(wc -l <"$report") == 1 ]]
}

# begin_sleeper: begin a track whose third repetition waits for process $sleeper.
begin_sleeper()
{
	rm -f "$tmp/count" "$tmp/sleeper"
	begin until=stop -- sh -c 'echo >>"$0/count"; [ "$(wc -l <"$0/count")" = 3 ] || exec "$@"
		sh -c "echo \$\$ >$0/sleeper; exec sleep 600"; true' "$tmp" "${loop[@]}"
	await 120 test -s "$tmp/sleeper"
	sleeper=$(<"$tmp/sleeper")
}

# await_report: wait for a track that was ended too early for any verdict to be required.
await_report()
{
	wait "$program" || (($? == 3))
	cp "$tmp/json" "$report"
	holds '.errors == [] and .findings == [] and .runs[0].running? == null'
}

healthy_program_passes()
{
	begin -- sh -c 'echo out; echo err >&2; ls -l /proc/$$/fd; exec "$@"' - "${loop[@]}"
	finish 0
	holds '.runs[0] | .marks > 1 and .program.repetitions == .marks and .program.failures == {}'
	holds --argjson lines "$(grep -cxE 'out|err' "$tmp/stderr")" '2 * .runs[0].marks == $lines'
	grep -q ' 0 -> /dev/null' "$tmp/stderr"
	no_match grep "$node" "$tmp/stderr"
}

leak_has_its_line_and_its_baseline()
{
	plant_leak
	names_line "$(planted_line made-up-blind-spots rxe_verbs.c 'plant_sink = kmalloc')" \
		track "${keys[@]}" -- "${loop[@]}"
	says "repeat with: rdmastress track .* -- $verbs $dev loop cq 16 1\$"

	begin -- "${loop[@]}"
	finish 1
	# The loop has one more CQ, for its QPs.
	holds '.findings[0].bytes_per_round == 17 * 64'
	exits 0 rdmastress --baseline "$tmp/json" track "${keys[@]}" -- "${loop[@]}"
	says '^findings: new=0 known=1 fixed=0$'
}

growth_names_its_owner()
{
	local owner

	"$verbs" "$dev" pile qp 5 >/dev/null &
	owner=$!
	# shellcheck disable=SC2064
	trap "kill $owner" EXIT
	exits 1 rdmastress --junit "$tmp/junit.xml" track "${keys[@]}" -- sleep 1
	says '^FINDING \(growth\) in track'
	says "verbs.*\\b$owner\\b"
	grep -q '<failure .*type="growth"' "$tmp/junit.xml"
}

failing_program_does_not_pass()
{
	local failing=(sh -c '"$@"; exit 7' - "${loop[@]}")

	exits 3 rdmastress track "${keys[@]}" -- "${failing[@]}"
	says 'give --ignore-failure'
	exits 0 rdmastress --ignore-failure track "${keys[@]}" -- "${failing[@]}"
	says 'repetitions: ([0-9]+), of which \1 failed \(exit status 7\)'
}

timeout_ends_the_program()
{
	local keys=(settle=2 timeout=10)

	begin -- sh -c 'echo $$ >"$0"; exec sleep 600' "$tmp/sleeper"
	await_report
	holds '.runs[0] | .marks == 0 and .program.repetitions == 0 and .program.cut_short'
	has_gone "$(<"$tmp/sleeper")"
}

refusals_leave_no_track()
{
	exits 2 rdmastress track -- /nonexistent
	says '^rdmastress: cannot run /nonexistent: No such file'
	has_no_track
	exits 2 rdmastress track dev=nonesuch -- touch "$tmp/ran"
	says '^rdmastress: .*nonesuch'
	exits 2 rdmastress track ./application
	says "put '--' before it"
	exits 2 rdmastress mark

	begin
	await 60 is_tracking
	exits 2 rdmastress track -- touch "$tmp/ran"
	says 'is active'
	kill -INT "$program"
	await_report
	holds '.runs[0].marks == 0'
	[[ ! -e $tmp/ran ]]
}

any_end_reaches_the_program()
{
	local end

	for end in INT TERM stop; do
		begin_sleeper
		if [[ $end == stop ]]; then rdmastress stop; else kill -$end "$program"; fi
		await_report
		holds '.runs[0] | .marks == 2 and .program.repetitions == 2 and .program.cut_short'
		has_gone "$sleeper"
	done
}

killing_ends_the_track()
{
	begin_sleeper
	# shellcheck disable=SC2064
	trap "kill $sleeper" EXIT
	kill -KILL "$program"
	await 120 has_no_track
	await 60 no_probe_is_attached
}

# The progress of both runs is then in KTAP.
another_run_is_left_alone()
{
	bash -c 'echo cycle obj=pd count=1 rounds=100000000 account=none >"$1"' - "$node" 2>/dev/null &
	await 60 is_running
	exits 2 rdmastress track -- /nonexistent
	says 'cannot run'
	is_running
	echo stop >"$node"
	await 60 has_no_track
}

script_marks_for_itself()
{
	plant_leak
	begin until=verdict
	await 60 is_tracking
	while "${loop[@]}" && rdmastress mark | grep 'settled: no' >/dev/null; do :; done
	finish 1
	finds memory plant_leak
}

terminal_has_output_progress_and_report()
{
	plant_leak
	exits 1 env TERM=xterm script --quiet --return /dev/null --command "stty cols 80 rows 24
		rdmastress track ${keys[*]} -- sh -c 'printf wh; sleep 0.3; echo ole; ${loop[*]}'"
	grep -qazP 'tracking(?s:.*)\x1b\[2K(?s:.*)FINDING' "$report"
	sed -i 's/\x1b\[[0-9;]*[A-Za-z]//g; s/\r/\n/g' "$report"
	says "^  repetitions: $(grep -cx whole "$report")\$"
	# The path of the program cannot be wrapped.
	no_match grep -E '.{81}' <(sed -n '/^FINDING/,$p' "$report" | grep -vF "$verbs")

	exits 2 script --quiet --return /dev/null --command "rdmastress track -- cat /dev/tty"
	says 'wants to use the terminal'
}

[[ ${RDMASTRESS_HCA-} ]] || skip_all "only for the test machine"
run_tests healthy_program_passes leak_has_its_line_and_its_baseline growth_names_its_owner \
	failing_program_does_not_pass timeout_ends_the_program refusals_leave_no_track \
	any_end_reaches_the_program killing_ends_the_track another_run_is_left_alone \
	script_marks_for_itself terminal_has_output_progress_and_report
