#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# A healthy driver passes every time, on a quiet machine and on a busy one.
#
# row: full soak-rxe rxe timeout=3600
# row: full soak-siw siw timeout=3600
# row: full soak-mthca mthca timeout=7200 RDMASTRESS_TIMES=10 -- passes_every_time \
#	check_passes_every_time
# row: full soak-mlx4 mlx4 timeout=7200 RDMASTRESS_TIMES=10 -- passes_every_time \
#	check_passes_every_time
# row: full soak-mlx5 mlx5 timeout=7200 RDMASTRESS_TIMES=10 -- passes_every_time \
#	check_passes_every_time

# The tests are called by name, and jq expands what is in single quotes.
# shellcheck disable=SC2016,SC2317

# shellcheck source=selftests/common/lib.sh
. "${0%/*}/common/lib.sh"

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

# For the firmware models, on which traffic is slow.
check_passes_every_time()
{
	repeat 'check skip=traffic'
}

passes_beside_other_users()
{
	python3 "$selftests/common/neighbour.py" "$dev" >"$tmp/neighbour" &
	# shellcheck disable=SC2064
	trap "kill $!" EXIT
	await 60 test -s "$tmp/neighbour"
	repeat 'cycle obj=all'
	kill -0 $! || fail "the neighbour stopped early"
	echo "the neighbour finished $(tail -n 1 "$tmp/neighbour") bursts meanwhile"
}

(($#)) || set -- passes_every_time passes_beside_other_users
run_tests "$@"
