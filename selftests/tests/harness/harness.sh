#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Usage: scripts/env selftests/tests/harness/harness.sh
#
# Runs on the host: the helpers of the tests fail when they should, and selftests/run
# starts the rows that the headers state, and resumes.
#
# row: quick harness build-env

# The tests are called by name, and jq expands what is in single quotes.
# shellcheck disable=SC2016,SC2317

# shellcheck source=selftests/common/lib.sh
. "${0%/*}/../../common/lib.sh"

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
	cd "$(mktemp -d -p "$tmp")"
	export RDMASTRESS_CACHE=$PWD/cache state=$PWD
	unset RDMASTRESS_KERNEL MAKEFLAGS AFRESH
	mkdir checkout
	env -C "$checkout" cp --parents Makefile scripts/lib.sh selftests/{run,common/rows.awk} "$PWD/checkout"
	cd checkout
	mkdir src
	echo first >"$state/kernel"
	printf '#!/bin/sh\ncat "$state/kernel"\n' | install /dev/stdin scripts/vm
	install /dev/stdin selftests/row.sh <<-'EOF'
		#!/bin/sh
		# row: quick a host -- a
		# row: full real-b host -- b
		# row: full real-c host -- c
		# row: bench d host -- d
		echo "$1${RDMASTRESS_KERNEL:+@$RDMASTRESS_KERNEL}" >>"$state/ran"
		sh "$state/$1" && echo "ok 1 $1"
	EOF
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
	touch selftests/row.sh rdmastress.ko
	runs 0 '' selftests/run --resume
	echo '# edited' >>selftests/row.sh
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

# states PROGRAM ROW...: add a program with those rows in its header.
states()
{
	printf '# row: %s\n' "${@:2}" >"selftests/$1"
}

# Make the test machine record how it was started, and exit with the status in $state/status.
record_guests()
{
	echo 0 >"$state/status"
	install /dev/stdin scripts/vm <<-'EOF'
		#!/bin/sh
		[ "$1" = --hca ] || exit 0
		echo "${RDMASTRESS_APPEND-},${RDMASTRESS_VF-},$*" >"$state/guest"
		echo "ok 1 guest"
		exit "$(cat "$state/status")"
	EOF
}

# booted TEXT...: require that this is how the last guest was started.
booted()
{
	[[ $(<"$state/guest") == "$*" ]] || fail "the guest was: $(<"$state/guest")"
}

programs_of_a_row_share_a_guest()
{
	made_up_checkout
	record_guests
	states x.sh 'quick shared siw step=2 patch=q patch=p tests=t,u memory=1G vf=1'
	states y.sh $'quick shared siw patch=p timeout=9 peer=z.sh load=no append=k=v \\\n#\tRDMASTRESS_SEED=2 -- $(echo 3)'
	exits 0 selftests/run shared
	booted 'k=v,1,--hca siw --patch selftests/bugs/p.patch --patch selftests/bugs/q.patch --memory 1G' \
		'--timeout 9 --peer selftests/z.sh --no-load --' \
		"RDMASTRESS_SEED=2 selftests/y.sh 3 && RDMASTRESS_TESTS='t u' selftests/x.sh"
}

debug_rows_end_with_the_log_check()
{
	made_up_checkout
	record_guests
	mkdir -p scripts/setup tree
	touch tree/vmlinux
	printf '#!/bin/sh\necho .\n' | install /dev/stdin scripts/setup/debug-kernel
	states x.sh 'debug clean rxe' 'debug noisy rxe expect=warnings'
	exits 0 selftests/run --debug clean
	booted ',,--hca rxe --kernel debug --' \
		'(selftests/x.sh); status=$?; selftests/common/clean-log.sh && exit $status'
	exits 0 selftests/run --debug noisy
	booted ',,--hca rxe --kernel debug -- selftests/x.sh'
}

only_an_expected_crash_passes()
{
	made_up_checkout
	record_guests
	states x.sh 'quick crashes rxe expect=crash' 'quick survives rxe'
	exits 1 selftests/run crashes
	echo 123 >"$state/status"
	exits 0 selftests/run crashes
	exits 1 selftests/run survives
}

list_has_the_longest_rows_first_and_runs_nothing()
{
	made_up_checkout
	states x.sh 'full long rxe minutes=30' 'quick m2 rxe minutes=2' 'quick m10 rxe minutes=10'
	runs 0 '' selftests/run --full --list
	[[ $(awk '{ print $2 }' "$report" | xargs) == 'm10 m2 a long real-b real-c' ]]
	says '^full +long +scripts/vm --hca rxe -- "selftests/x.sh"$'
}

# A row that was passed over in silence would be a test that never runs.
wrong_header_runs_nothing()
{
	local row

	made_up_checkout
	for row in 'quik e rxe' 'quick e' 'quick e rxe pach=p' 'quick e rxe argument' 'quick e host patch=p' \
		'quick e rxe step=2' 'quick a host' 'quick a rxe step=2' 'full a host step=2' \
		'quick e rxe timeout=1 timeout=2' 'quick e rxe expect=luck' $'quick e rxe \\\ncode'; do
		states x.sh "$row"
		runs 1 '' selftests/run
		says '^selftests/x.sh:1: '
	done
}

every_program_is_in_a_row()
{
	local tier program

	for tier in --full --debug --bench; do
		"$selftests/run" $tier --list
	done >"$tmp/rows"
	for program in "$selftests"/*.sh "$selftests"/tests/*/*.sh; do
		program=${program#"$checkout"/}
		# build.sh boots the guest for this one, after it has built the modules for it.
		[[ $program != */vendor.sh ]] || continue
		grep -qF "$program" "$tmp/rows" || fail "no row runs $program"
	done
}

run_plan true_filters_hold missing_key_never_holds null_is_not_ordered nothing_never_holds \
	failed_search_is_no_absence lost_log_is_no_silence full_run_resumes_without_the_benchmarks \
	interrupted_run_resumes any_change_runs_all_again other_rows_keep_their_logs_and_do_not_count \
	programs_of_a_row_share_a_guest debug_rows_end_with_the_log_check only_an_expected_crash_passes \
	list_has_the_longest_rows_first_and_runs_nothing wrong_header_runs_nothing every_program_is_in_a_row
