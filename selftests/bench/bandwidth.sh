#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# "bw" against ib_send_bw on the same device, and a sweep against single sizes.
# Medians, taken in turn.

# The tests are called by name, and jq expands what is in single quotes.
# shellcheck disable=SC2016,SC2317

# shellcheck source=selftests/lib.sh
. "${0%/*}/../lib.sh"

samples=${RDMASTRESS_SAMPLES:-5}

median()
{
	sort -g "$1" | sed -n "$((samples / 2 + 1))p"
}

# ours SIZE ITERATIONS and theirs SIZE ITERATIONS: print millions of messages a second.
ours()
{
	stress pass "bw size=$1 iters=$2 account=none"
	jq '.runs[0].bandwidth[0].mpps' "$report"
}

theirs()
{
	local options=(-d "$dev" -R -F -s "$1" -n "$2")

	timeout 120 ib_send_bw "${options[@]}" >/dev/null &
	await 30 sh -c 'rdma resource show cm_id | grep -q LISTEN'
	timeout 120 ib_send_bw "${options[@]}" 192.0.2.1 | awk -v size="$1" '$1 == size { print $5 }'
	wait $!
}

# ratio LABEL A B LEAST MOST: print the ratio of two medians, and require it to be in a range.
ratio()
{
	awk -v label="$1" -v a="$(median "$2")" -v b="$(median "$3")" -v least="$4" -v most="$5" 'BEGIN {
		printf "%s: %g Mpps against %g: %.2f times\n", label, a, b, a / b
		exit !(a / b >= least && a / b <= most) }'
}

at_least_as_fast_as_ib_send_bw()
{
	local case status=0

	needs_test_machine
	for case in 2:10000 4096:2000 65536:200; do
		rm -f "$tmp/ours" "$tmp/theirs"
		for _ in $(seq "$samples"); do
			ours "${case%:*}" "${case#*:}" >>"$tmp/ours"
			theirs "${case%:*}" "${case#*:}" >>"$tmp/theirs"
		done
		ratio "${case%:*} bytes, bw to ib_send_bw" "$tmp/ours" "$tmp/theirs" 1 1000 || status=1
	done
	return $status
}

sweep_agrees_with_single_sizes()
{
	local size status=0 sizes=(2 4096 65536)

	for _ in $(seq "$samples"); do
		stress pass 'bw size=all account=none'
		cp "$report" "$tmp/sweep"
		for size in "${sizes[@]}"; do
			jq ".runs[0].bandwidth[] | select(.bytes == $size).mpps" "$tmp/sweep" >>"$tmp/swept$size"
			stress pass "bw size=$size account=none"
			jq '.runs[0].bandwidth[0].mpps' "$report" >>"$tmp/single$size"
		done
	done
	for size in "${sizes[@]}"; do
		ratio "$size bytes, sweep to single" "$tmp/swept$size" "$tmp/single$size" 0.67 1.5 || status=1
	done
	return $status
}

run_tests at_least_as_fast_as_ib_send_bw sweep_agrees_with_single_sizes
