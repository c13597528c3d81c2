#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# A healthy driver passes every time, on a quiet machine and on a busy one.

# The tests are called by name, and jq expands what is in single quotes.
# shellcheck disable=SC2016,SC2317

# shellcheck source=selftests/lib.sh
. "${0%/*}/lib.sh"

times=${RDMASTRESS_TIMES:-20}

repeat()
{
	local i

	for ((i = 1; i <= times; i++)); do
		stress pass 'cycle obj=all' || fail "in run $i"
	done
}

passes_every_time()
{
	repeat
}

passes_beside_other_users()
{
	python3 "${0%/*}/neighbour.py" "$dev" >"$tmp/neighbour" &
	# shellcheck disable=SC2064
	trap "kill $!" EXIT
	await 60 test -s "$tmp/neighbour"
	repeat
	kill -0 $! || fail "the neighbour stopped early"
	echo "the neighbour finished $(tail -n 1 "$tmp/neighbour") bursts meanwhile"
}

run_tests passes_every_time passes_beside_other_users
