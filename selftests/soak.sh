#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# A healthy driver passes every time, on a quiet machine and on a busy one.

# The tests are called by name, and jq expands what is in single quotes.
# shellcheck disable=SC2016,SC2317

# shellcheck source=selftests/lib.sh
. "${0%/*}/lib.sh"

times=${RDMASTRESS_TIMES:-20}

# repeat COMMAND
repeat()
{
	local i

	for ((i = 1; i <= times; i++)); do
		stress pass "$1" || fail "in run $i"
	done
}

passes_every_time()
{
	repeat 'cycle obj=all'
}

# For a port that is down.
check_passes_every_time()
{
	repeat 'check skip=traffic'
}

passes_beside_other_users()
{
	python3 "${0%/*}/neighbour.py" "$dev" >"$tmp/neighbour" &
	# shellcheck disable=SC2064
	trap "kill $!" EXIT
	await 60 test -s "$tmp/neighbour"
	repeat 'cycle obj=all'
	kill -0 $! || fail "the neighbour stopped early"
	echo "the neighbour finished $(tail -n 1 "$tmp/neighbour") bursts meanwhile"
}

(($#)) || set -- passes_every_time passes_beside_other_users
run_tests "$@"
