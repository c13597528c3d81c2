#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Usage: speed.sh PEERS
#
# What "cycle" costs, against the programs that peers/build has left in PEERS.
# Times are in milliseconds, from the start of the write to the verdict.
#
# row: bench speed rxe memory=4G timeout=1800 -- $(selftests/bench/peers/build)

# The tests are called by name.
# shellcheck disable=SC2317

# shellcheck source=selftests/bench/lib.sh
. "${0%/*}/lib.sh"
# shellcheck source=selftests/common/memory.sh
. "${0%/*}/../common/memory.sh"

peers=${1:?name the output of peers/build}

write()
{
	echo "${*:2}" >"$1"
}

# Each of these takes OBJECT COUNT ROUNDS.
accounted()	{ milliseconds write $node "cycle obj=$1 count=$2 rounds=$3 dev=$dev"; }
unaccounted()	{ milliseconds write $node "cycle obj=$1 count=$2 rounds=$3 dev=$dev account=none"; }
plain()		{ milliseconds write /sys/module/plain/parameters/run "$@"; }
libibverbs()	{ milliseconds "$peers/verbs" "$dev" loop "$@"; }

# Most of what a short run adds is the fixed cost of attaching and detaching probes.
default_run_is_quick()
{
	in_turn "milliseconds write $node cycle dev=$dev" "unaccounted cq 4096 4" "accounted cq 1 1"
	ratio "the default run, all ledgers to none" "${medians[0]}" "${medians[1]}"
	echo "one CQ with all ledgers: ${medians[2]}"
	(($(sort -n "$tmp/figures1" | tail -n 1) <= 5000)) || fail "the slowest default run took over 5 s"
}

loop_and_ledgers_cost_little()
{
	local work

	for work in 'cq 4096 40' 'qp 4096 16'; do
		in_turn "accounted $work" "unaccounted $work" "plain $work" "libibverbs $work"
		ratio "$work, no ledger to plain C" "${medians[1]}" "${medians[2]}" '<= 1.1'
		ratio "$work, all ledgers to none" "${medians[0]}" "${medians[1]}" '<= 1.3'
		ratio "$work, libibverbs to all ledgers" "${medians[3]}" "${medians[0]}"
	done
	all_met
}

faster_than_libibverbs()
{
	local work

	for work in 'cq 4096 4:5' 'qp 4096 4:3'; do
		in_turn "libibverbs ${work%:*}" "accounted ${work%:*}"
		ratio "${work%:*}, libibverbs to all ledgers" "${medians[@]}" ">= ${work#*:}"
	done
	all_met
}

# Plain C shows how much more the driver itself takes for each of many objects.
time_is_linear()
{
	in_turn "accounted cq "{40960,4096}" 8" "plain cq "{40960,4096}" 8"
	ratio "40960 CQs to 4096, plain C" "${medians[2]}" "${medians[3]}"
	ratio "40960 CQs to 4096, all ledgers" "${medians[0]}" "${medians[1]}"
	ratio "the same, at plain C's time for each of 4096" \
		$((medians[0] * 10 * medians[3] / medians[2])) "${medians[1]}" '<= 11'
	all_met
}

# Print the bytes that the module holds once a run of so many CQs is under way.
held_for()
{
	trace_rust_memory 256
	start "cycle count=$1 rounds=1000000"
	end_trace
	rust_bytes
	send pass stop
	ends EINTR
}

memory_is_linear()
{
	samples=1 in_turn "held_for "{40960,4096}
	ratio "40960 CQs to 4096, the module's bytes" "${medians[@]}" '<= 11'
	all_met
}

insmod "$peers/plain.ko"
run_tests default_run_is_quick loop_and_ledgers_cost_little faster_than_libibverbs time_is_linear \
	memory_is_linear
