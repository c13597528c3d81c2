#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# "bw" against ib_send_bw on the same device, and a sweep against single sizes, in
# millions of messages a second.
#
# row: bench bandwidth rxe timeout=2400

# The tests are called by name, and jq expands what is in single quotes.
# shellcheck disable=SC2016,SC2317

# shellcheck source=selftests/bench/lib.sh
. "${0%/*}/lib.sh"

# ours SIZE [ITERATIONS]
ours()
{
	stress pass "bw size=$1 ${2:+iters=$2} account=none"
	jq '.runs[0].bandwidth[0].mpps' "$report"
}

# Its column of rates has too few digits for large messages, so this takes that of MiB/s.
theirs()
{
	local options=(-d "$dev" -R -F -s "$1" -n "$2")

	timeout 120 ib_send_bw "${options[@]}" >/dev/null &
	await 30 sh -c 'rdma resource show cm_id | grep -q LISTEN'
	timeout 120 ib_send_bw "${options[@]}" 192.0.2.1 |
		awk -v size="$1" '$1 == size { print size < 65536 ? $5 : $4 * 1.048576 / size }'
	wait $!
}

at_least_as_fast_as_ib_send_bw()
{
	local size iterations

	needs_test_machine
	for ((size = 2; size <= 8 << 20; size *= 2)); do
		# About as many packets at each size. ib_send_bw takes no fewer than 5 messages.
		iterations=$((size > 1024 ? (5 << 20) / size : 5120))
		iterations=$((iterations < 5 ? 5 : iterations))
		in_turn {ours,theirs}" $size $iterations"
		ratio "$size bytes, bw to ib_send_bw" "${medians[@]}" '>= 1'
	done
	all_met
}

# Print the rate of one size in the latest sweep.
swept()
{
	jq ".runs[0].bandwidth[] | select(.bytes == $1).mpps" "$tmp/sweep"
}

sweep()
{
	stress pass 'bw size=all account=none'
	cp "$report" "$tmp/sweep"
	echo 0
}

sweep_agrees_with_single_sizes()
{
	local size i=1

	in_turn sweep {"swept 2","ours 2","swept 4096","ours 4096","swept 65536","ours 65536"}
	for size in 2 4096 65536; do
		ratio "$size bytes, sweep to single" "${medians[@]:i:2}" '>= 0.67 && r <= 1.5'
		i=$((i + 2))
	done
	all_met
}

run_tests at_least_as_fast_as_ib_send_bw sweep_agrees_with_single_sizes
