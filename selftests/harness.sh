#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Usage: scripts/env selftests/harness.sh
#
# Runs on the host: the helpers of the tests fail when they should, and selftests/run resumes.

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

# Enter a checkout whose rows are made up, and whose test machine only names its kernel.
made_up_checkout()
{
	local checkout

	checkout=$(realpath "${0%/*}/..")
	cd "$(mktemp -d -p "$tmp")"
	export RDMASTRESS_CACHE=$PWD/cache state=$PWD
	unset RDMASTRESS_KERNEL MAKEFLAGS AFRESH
	mkdir checkout
	env -C "$checkout" cp --parents Makefile scripts/lib.sh selftests/run "$PWD/checkout"
	cd checkout
	mkdir src
	echo first >"$state/kernel"
	printf '#!/bin/sh\ncat "$state/kernel"\n' | install /dev/stdin scripts/vm
	install /dev/stdin row <<-'EOF'
		#!/bin/sh
		echo "$1${RDMASTRESS_KERNEL:+@$RDMASTRESS_KERNEL}" >>"$state/ran"
		sh "$state/$1" && echo "ok 1 $1"
	EOF
	printf '%s | host | ./row %s\n' 'quick a' a 'full real-b' b 'full real-c' c 'bench d' d >selftests/suites
	touch "$state"/{a,b,c,d}
}

# runs STATUS ROWS COMMAND...: require that exit status, and that just those rows ran.
runs()
{
	local ran

	: >"$state/ran"
	exits "$1" "${@:3}"
	ran=$(sort "$state/ran" | xargs)
	[[ $ran == "$2" ]] || fail "'${*:3}' ran '$ran', expected '$2'"
}

full_run_resumes_without_the_benchmarks()
{
	made_up_checkout
	echo false >"$state/b"
	runs 2 'a a@7.2 b c' make test-full
	runs 2 b make test-full
	says '^pass real-c: earlier'
	says '^check found 1 of 2 real bugs$'
	says '^2 passed, 1 failed$'
	: >"$state/b"
	runs 0 b make test-full
	runs 0 '' make test-full
	says '^3 of 3 rows passed earlier.*AFRESH=1'
	runs 0 'a a@7.2 b c' make test-full AFRESH=1
	runs 0 a make test
	runs 0 d make bench
}

interrupted_run_resumes()
{
	made_up_checkout
	runs 0 'a b c' selftests/run --full
	echo 'kill -KILL 0' >"$state/b"
	RDMASTRESS_JOBS=1 runs 137 'a b' setsid --wait selftests/run --full
	: >"$state/b"
	runs 0 'b c' selftests/run --full --resume
}

any_change_runs_all_again()
{
	made_up_checkout
	runs 0 a selftests/run --resume
	touch row rdmastress.ko
	runs 0 '' selftests/run --resume
	echo '# edited' >>row
	runs 0 a selftests/run --resume
	echo second >"$state/kernel"
	runs 0 a selftests/run --resume
	RDMASTRESS_SEED=2 runs 0 a selftests/run --resume

	echo 'touch edited' >"$state/a"
	runs 0 a selftests/run
	rm edited
	runs 0 a selftests/run --resume
}

other_rows_keep_their_logs_and_do_not_count()
{
	made_up_checkout
	echo 'echo broken; false' >"$state/b"
	runs 1 'a b c' selftests/run --full
	runs 0 c selftests/run --full real-c
	says '^1 passed, 0 failed$'
	grep -q broken "$RDMASTRESS_CACHE"/output/*/logs/stock/real-b.out
	runs 1 '' selftests/run --full nonesuch
}

run_plan true_filters_hold missing_key_never_holds null_is_not_ordered nothing_never_holds \
	failed_search_is_no_absence lost_log_is_no_silence full_run_resumes_without_the_benchmarks \
	interrupted_run_resumes any_change_runs_all_again other_rows_keep_their_logs_and_do_not_count
