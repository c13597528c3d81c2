#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Usage: scripts/env selftests/harness.sh
#
# Runs on the host: the helpers of the tests fail when they should.

# The tests are called by name, and jq expands what is in single quotes.
# shellcheck disable=SC2016,SC2317

# shellcheck source=selftests/lib.sh
. "${0%/*}/lib.sh"

write_report()
{
	echo '{"none": null, "empty": [], "text": "a.b", "runs": [{"n": 1, "icm": {"held": 2}}, {"n": 3}]}' >"$report"
}

# rejects FILTER...: require that none of them holds.
rejects()
{
	local filter

	for filter; do
		! holds "$filter" 2>"$tmp/error" || fail "this held: $filter"
		no_match grep 'compile error' "$tmp/error"
	done
}

true_filters_hold()
{
	write_report
	holds '.none == null and .empty == [] and .runs[0].icm.held == 2 and (has("gone") | not)'
	holds '.runs | all(.n > 0.5 and .n >= 1 and .n < 4.0e0 and .n <= 3) and last.n == 3'
	holds '.runs[0].n | (. < 1 or . > 1 or . <= 0 or . >= 2) | not'
	holds '.text == "a.b" and (.text | test("^a\\.b(?<it>\")?")) and (.text | capture("(?<it>b)").it) == "b"'
	holds --argjson made '{"n": 3}' '(.runs[] | select(.n == $made.n)) as $run | $run == {n: .runs[1:][-1].n}'
	holds '[.runs[].icm.held?] == [2, null] and ([.runs[].icm.held // 0] | add) == 2'
	holds '.runs[] | .n > 0'
}

missing_key_never_holds()
{
	write_report
	rejects '.gone < 1' '.gone == null' '.gone != 1' '.gone == .lost' '.gone | not' \
		'.gone | length == 0' '.runs | all(.gone < 260)' '[.runs[].icm.held] | add == 2' \
		'.runs[2].n == null' '.runs | first.gone == null' '.runs[0] as $run | $run.gone == null' \
		'any(.runs[]; .gone) | not' '(.none // .gone) == null' '{n: .gone} == {n: null}'
}

null_is_not_ordered()
{
	write_report
	rejects '.none < 1' '.none <= 1' '1 > .none' '1 >= .none' '.text > 1' '.empty | add < 1'
}

nothing_never_holds()
{
	write_report
	rejects '.empty | all' '.empty | all(. > 1)' 'all(.empty[]; . > 1)' '.empty[] > 1' '.none'
	rejects '.runs[].n == 3' '.runs | all(.n == 3)'
	: >"$report"
	rejects true
}

failed_search_is_no_absence()
{
	write_report
	no_match grep gone "$report"
	exits 1 no_match grep root /etc/passwd
	exits 1 no_match grep gone "$tmp/gone"
	exits 1 no_match "$tmp/gone"
}

lost_log_is_no_silence()
{
	local log=$'old BUG\nthe mark\nnew line'

	dmesg() { echo "$log"; }
	mark='the mark'
	not_logged BUG
	exits 1 not_logged 'new line'
	log='new line'
	exits 1 not_logged BUG
	says overflowed
}

run_plan true_filters_hold missing_key_never_holds null_is_not_ordered nothing_never_holds \
	failed_search_is_no_absence lost_log_is_no_silence
