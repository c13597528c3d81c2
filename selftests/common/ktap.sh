# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
#
# Runs shell functions as tests, and prints KTAP. A test fails at its first command
# that fails, and is then shown with what it left in $report.

export LC_ALL=C

selftests=$(realpath "${BASH_SOURCE[0]%/*}/..")
# shellcheck disable=SC2034
checkout=${selftests%/*}
tmp=$(mktemp -d)
report=$tmp/report
ksft_skip=4
trap 'rm -rf "$tmp"' EXIT

fail()
{
	echo "$*" >&2
	return 1
}

# skip REASON: end the test without a result.
skip()
{
	echo "$*" >"$tmp/skip"
	exit $ksft_skip
}

# needs PROGRAM...
needs()
{
	hash "$@" 2>/dev/null || skip "needs $*"
}

skip_all()
{
	printf '%s\n' "KTAP version 1" "1..0 # SKIP $*"
	exit $ksft_skip
}

# says PATTERN: require that a line of the report matches.
says()
{
	grep -qE -- "$1" "$report" || fail "not in the report: $1"
}

# exits STATUS COMMAND...: require that exit status, and leave the output in $report.
exits()
{
	local status=0

	"${@:2}" >"$report" 2>&1 || status=$?
	((status == $1)) || fail "'${*:2}' exited with $status, expected $1"
}

# no_match COMMAND...: require that a search, such as grep or pgrep, works and finds nothing.
# "! COMMAND" would also pass if it could not search.
no_match()
{
	local status=0

	"$@" || status=$?
	((status == 1)) || fail "'$*' exited with $status, and should have found nothing"
}

# await SECONDS COMMAND...: wait for COMMAND to succeed.
await()
{
	local deadline=$((SECONDS + $1))

	until "${@:2}"; do
		((SECONDS < deadline)) || fail "gave up waiting for: ${*:2}" || return
		sleep 0.1
	done
}

after_failure()
{
	tail -n 60 "$report"
}

# run_plan FUNCTION...
run_plan()
{
	local number=0 failed=0 skipped=0 name started status

	# shellcheck disable=SC2086
	[[ -z ${RDMASTRESS_TESTS-} ]] || set -- $RDMASTRESS_TESTS
	printf '%s\n' "KTAP version 1" "1..$#"
	for name; do
		number=$((number + 1)) started=$SECONDS
		: >"$report"
		# Not the condition of an "if", which would switch errexit off.
		(set -eo pipefail; "$name") >"$tmp/output" 2>&1
		status=$?
		sed 's/^/# /' "$tmp/output"
		case $status in
		0)
			echo "ok $number $name # $((SECONDS - started)) s" ;;
		"$ksft_skip")
			skipped=$((skipped + 1))
			echo "ok $number $name # SKIP $(<"$tmp/skip")" ;;
		*)
			failed=$((failed + 1))
			after_failure >"$tmp/output"
			head -c 8000 "$tmp/output" | awk '{ print "# | " $0 }'
			echo "not ok $number $name" ;;
		esac
	done
	((failed == 0)) || exit 1
	((skipped < number)) || exit $ksft_skip
}
