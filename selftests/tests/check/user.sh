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
# row: full user-rxe-mended rxe timeout=1800 minutes=5 patch=healthy-rxe-odp-copy \
#	patch=healthy-rxe-window-bounds patch=healthy-rxe-bind-wrap -- passes adds_to_coverage \
#	creates_survive_injection
# row: full user-siw siw minutes=2 -- siw_has_known_faults
# row: full user-siw-mended siw patch=healthy-siw-iova minutes=2 -- passes
# row: full user-mlx5 mlx5 timeout=1800 minutes=3 -- passes
# row: full user-umem-leak rxe patch=made-up-user-umem-leak timeout=1800 minutes=3 -- leak_names_its_case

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
	known_faults bind-wraps-around on-demand-data-misplaced window-bounds-ignored
}

siw_has_known_faults()
{
	known_faults iova-ignored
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

(($# > 0)) || set -- device_needs_the_program cases_join_the_report absent_library_is_the_reason
run_tests "$@"
