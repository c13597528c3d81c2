#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# "cycle" against kmemleak, on the debug kernel with the four planted leaks at once.
# Both see the same work; kmemleak's time is that of the work without ledgers, and
# of its scans. Only rdmastress is held to the planted figures.
#
# row: bench kmemleak rxe kernel=debug timeout=2400 patch=made-up-rare-cq-leak \
#	patch=made-up-work-item-leak patch=rxe-qp-socket-leak patch=made-up-netdev-ref

# The tests are called by name, and jq expands what is in single quotes.
# shellcheck disable=SC2016,SC2317

# shellcheck source=selftests/bench/lib.sh
. "${0%/*}/lib.sh"

scan()
{
	scan_for_leaks >"$tmp/leaks"
}

# run_both COMMAND: leave our report in $report, and kmemleak's in $tmp/leaks.
run_both()
{
	local ours work scans

	needs_debug_kernel
	work=$(milliseconds stress pass "$1 account=none")
	objects=$(jq '[.runs[0].rounds[] | .objects // .created] | add' "$report")
	scans=$(milliseconds scan)
	echo "$1: $objects objects; kmemleak took $work + $scans ms"

	ours=$(milliseconds stress EUCLEAN "$1")
	echo "rdmastress took $ours ms"
	jq -r '.findings[].summary' "$report"
}

# counted FUNCTION PLANTED: leave in $count how many leaked objects kmemleak has under FUNCTION.
counted()
{
	count=$(awk -v name=" $1[+.]" '/^unreferenced/ { seen = 0 } $0 ~ name && !seen++ { count++ }
		END { print count + 0 }' "$tmp/leaks")
	echo "$1 leaked $2 times, and kmemleak reports $count objects"
}

# found FUNCTION FILTER: require that of the finding with FUNCTION on its stack.
found()
{
	holds --arg function "$1" 'any(.findings[]; any(.stack[]; startswith($function)) and '"$2"')'
}

rare_cq_leak()
{
	run_both 'cycle obj=cq count=1000 rounds=7'
	counted rxe_cq_init_stamp $((objects / 1000))
	found rxe_cq_init_stamp '(.allocations_per_round | . > 0.99 and . < 1.01)'
}

qp_leaks()
{
	run_both 'cycle obj=qp count=64 rounds=7'
	counted rxe_qp_init_counters "$objects"
	found rxe_qp_init_counters '.allocations_per_object == 1'
	# A socket is several allocations, and the two tools have to agree on how many.
	counted rxe_qp_from_init "$objects"
	found rxe_qp_from_init ".allocations_per_object == ($count / $objects | round)"
}

netdev_reference()
{
	run_both 'cycle obj=ah count=64 rounds=7'
	echo "kmemleak reports $(grep -c ^unreferenced "$tmp/leaks") objects"
	holds 'any(.findings[]; .kind == "reference" and .counter == "netdev" and .per_object == 1)'
}

# The first is the one that counts all that kmemleak reports.
run_tests netdev_reference rare_cq_leak qp_leaks
