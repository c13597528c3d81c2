#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# A little of each kind of run on a healthy driver, sized for the debug kernel.
#
# row: debug debug-rxe rxe timeout=1800
# row: debug debug-siw siw patch=healthy-siw-accept timeout=1800

# The tests are called by name, and jq expands what is in single quotes.
# shellcheck disable=SC2016,SC2317

# shellcheck source=selftests/common/lib.sh
. "${0%/*}/../../common/lib.sh"

every_object_cycles()
{
	stress pass 'cycle obj=all count=4 threads=2 rounds=4'
	holds '[.runs[] | select(.verdict == "pass" and .ledgers.memory == "on")] | length >= 6'
}

limits_are_found()
{
	stress pass 'limits obj=cq mem=16m'
}

messages_are_exchanged()
{
	stress pass 'pingpong qps=2 rounds=2'
	holds '.runs[0].ledgers.memory == "on"'
	stress pass 'pingpong qps=3 mode=event srq=1 account=none'
}

every_operation_moves_data()
{
	local op

	for op in send write read; do
		stress pass "bw op=$op size=5000 iters=20 tx_depth=4 bidir=1 account=none"
	done
}

watch_attaches()
{
	stress pass 'watch timeout=10'
}

run_tests every_object_cycles limits_are_found messages_are_exchanged every_operation_moves_data \
	watch_attaches
