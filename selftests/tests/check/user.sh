#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Usage: user.sh [TEST]...
#
# The group "user" of "check", which the program runs.
#
# row: quick program rxe step=2
# row: full user-rxe rxe minutes=4 -- rxe_has_known_faults misuse_needs_force can_be_interrupted \
#	killed_process_is_inconclusive another_track_is_inconclusive
# row: full user-control rxe timeout=1800 minutes=3 -- stop_ends_the_command timeout_is_no_stop \
#	trial_of_another_interface_is_repeated
# row: full user-rxe-mended rxe timeout=1800 minutes=5 patch=healthy-rxe-odp-copy \
#	patch=healthy-rxe-window-bounds patch=healthy-rxe-bind-wrap patch=healthy-rxe-user-inv-flag -- \
#	passes adds_to_coverage creates_survive_injection
# row: full user-siw siw minutes=2 -- siw_has_known_faults
# row: full user-siw-mended siw patch=healthy-siw-iova minutes=2 -- siw_takes_an_iova
# row: full user-mlx5 mlx5 timeout=1800 minutes=3 -- passes
# row: full user-umem-leak rxe patch=made-up-user-umem-leak timeout=1800 minutes=3 -- leak_names_its_case
# row: full real-rxe-user-srq-double-free rxe patch=rxe-user-srq-double-free timeout=1800 minutes=3 -- \
#	srq_double_free_is_found
# row: full real-rxe-mw-bind-pd rxe patch=rxe-mw-bind-pd timeout=1800 minutes=3 -- bind_to_another_pd_is_found

# The tests are called by name, and jq expands what is in single quotes.
# shellcheck disable=SC2016,SC2317

# shellcheck source=selftests/common/lib.sh
. "${0%/*}/../../common/lib.sh"

# checks STATUS KEY...: require that status of the program, and leave its JSON in $report.
checks()
{
	local status=0 started=$SECONDS

	rdmastress --json check "${@:2}" >"$report" || status=$?
	echo "check ${*:2} took $((SECONDS - started)) s"
	((status == $1)) || fail "'check ${*:2}' exited with $status, expected $1"
}

child()
{
	pgrep -f -- --run-user-cases
}

device_needs_the_program()
{
	stress EOPNOTSUPP 'check only=user'
	holds '.runs | length == 8 and all(.verdict == "skip" and (.reason | test("rdmastress program")))'
}

cases_join_the_report()
{
	checks 0 only=queries,user-objects --junit "$tmp/junit.xml"
	holds '.totals.pass == 2 and (.runs[1] | .trials.run > 50 and .ledgers.memory == "on" and .marks >= 8)'
	grep -q '<testcase name="check user-objects on ' "$tmp/junit.xml"
}

absent_library_is_the_reason()
{
	exits 4 unshare --mount sh -c 'mount --bind /dev/null /usr/lib/*/libibverbs.so.1 &&
		exec rdmastress check only=user-objects'
	says 'libibverbs cannot be loaded'
}

passes()
{
	checks 0 only=user force=1
	holds 'all(.runs[]; .verdict == "pass" or (.reason | test("no IP address")))'
	holds '[.runs[].trials.run // 0] | add > 200'
}

# known_faults NAME...: require just these, that each command repeats its own, and a quiet baseline.
known_faults()
{
	local fault command

	checks 1 only=user
	holds --arg names "$*" '[.findings[].known_fault] | unique == ($names | split(" ") | sort)'
	holds 'all(.runs[]; .verdict != "inconclusive" and (has("inconclusive") | not))'
	cp "$report" "$tmp/baseline"
	for fault; do
		read -ra command < <(jq -r --arg fault "$fault" \
			'first(.findings[] | select(.known_fault == $fault)).command' "$tmp/baseline")
		checks 1 "${command[@]:1}"
		holds --arg fault "$fault" '[.findings[].known_fault] == [$fault] and .runs[0].trials.run == 1'
	done
	checks 0 only=user --baseline "$tmp/baseline"
}

# Documentation/user.rst traces each of these.
rxe_has_known_faults()
{
	known_faults bind-wraps-around invalidate-flag-missing on-demand-data-misplaced window-bounds-ignored
}

# A READ is overtaken only now and then.
siw_has_known_faults()
{
	checks 1 only=user
	holds '[.findings[].known_fault] - ["read-overtaken"] | unique == ["empty-receive-refused", "iova-ignored"]'
	holds 'all(.runs[]; .verdict != "inconclusive" and (has("inconclusive") | not))'
}

siw_takes_an_iova()
{
	checks 0 only=user-regions,user-keys
}

misuse_needs_force()
{
	needs_test_machine
	sysctl -q kernel.panic_on_warn=1
	trap 'sysctl -q kernel.panic_on_warn=0' EXIT
	checks 4 only=user-misuse,user-keys,user-replies
	holds 'all(.runs[]; .reason | test("force=1"))'
}

can_be_interrupted()
{
	local program status=0

	rdmastress --json check only=user-traffic >"$report" &
	program=$!
	await 60 child
	kill -TERM "$program"
	wait "$program" || status=$?
	((status == 3))
	holds '.errors[0].errno == "EINTR" and .runs[0].verdict == "inconclusive"'
	no_match child
}

stop_ends_the_command()
{
	{ await 60 child && echo stop >"$node"; } &
	checks 3 only=user-traffic
	holds '[.errors[].errno] == ["EINTR"]'
	no_match child
}

timeout_is_no_stop()
{
	checks 3 only=user-traffic timeout=2
	holds '(.errors // []) == [] and .runs[0].verdict == "inconclusive"'
}

# The last trials are those by write.
trial_of_another_interface_is_repeated()
{
	local last

	checks 3 only=user-objects trial=9999
	last=$(jq -r '.runs[0].reason | capture("the last is (?<last>[0-9]+)").last' "$report")
	checks 0 only=user-objects trial="$last"
	holds '.runs[0].trials | .run == 1 and .unsupported == 0'
}

killed_process_is_inconclusive()
{
	{ await 60 child && kill -KILL "$(child)"; } &
	checks 3 only=user-traffic,user-cm
	holds '(.runs[0].reason | test("ended with SIGKILL")) and .runs[1].verdict == "pass"'
}

another_track_is_inconclusive()
{
	launch track
	await 60 grep -qs 'running: tracking' "$node"
	checks 3 only=user-objects
	holds '.runs[0].reason | test("the ledgers could not be kept")'
	kill "$writer"
	wait "$writer" || true
}

adds_to_coverage()
{
	checks 0 only=opcodes,user-regions coverage=1
	holds '.coverage.rdma_rxe | .reached + (.missed | length) == .functions and
		(.missed | any(. == "rxe_map_mr_sg" or . == "rxe_bind_mw") | not)'
}

creates_survive_injection()
{
	checks 0 only=user-objects inject=1 force=1
	holds '.runs[0].injection.failed_sites > 30'
}

leak_names_its_case()
{
	checks 1 only=user-objects,user-kill
	holds '.findings[0] | .kind == "memory" and (.command | startswith("check only=user-objects "))'
	holds '.runs[1].leak_reported_in == .runs[0].name'
}

# described KIND PATTERN: require a finding of KIND that is no known fault, and whose summary matches.
described()
{
	needs_test_machine
	checks 1 only=user force=1
	holds --arg kind "$1" --arg pattern "$2" \
		'any(.findings[]; .kind == $kind and (has("known_fault") | not) and (.summary | test($pattern)))'
}

srq_double_free_is_found()
{
	described kernel-warning 'an SRQ, with 16 of [0-9]+ bytes writable in the driver'
}

bind_to_another_pd_is_found()
{
	described conformance 'window of type 2 to an MR of another PD: it should have failed'
}

(($# > 0)) || set -- device_needs_the_program cases_join_the_report absent_library_is_the_reason
run_tests "$@"
