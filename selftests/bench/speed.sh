#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# How long a verdict takes, and what accounting costs. Medians, taken in turn.

# The tests are called by name, and jq expands what is in single quotes.
# shellcheck disable=SC2016,SC2317

# shellcheck source=selftests/lib.sh
. "${0%/*}/../lib.sh"

samples=7

# milliseconds COMMAND: print how long the write takes, from start to verdict.
milliseconds()
{
	local start=${EPOCHREALTIME/./}

	echo "$1 dev=$dev" >$node
	echo $(((${EPOCHREALTIME/./} - start) / 1000))
}

median()
{
	sort -n "$1" | sed -n "$((samples / 2 + 1))p"
}

verdict_within_5_seconds()
{
	for _ in $(seq $samples); do
		milliseconds 1
	done >"$tmp/times"
	echo "echo 1: median $(median "$tmp/times") ms, slowest $(sort -n "$tmp/times" | tail -n 1) ms"
	(($(sort -n "$tmp/times" | tail -n 1) <= 5000))
}

# compare COMMAND: print the cost of accounting, and leave it in $percent.
compare()
{
	local with without

	rm -f "$tmp/with" "$tmp/without"
	for _ in $(seq $samples); do
		milliseconds "$1" >>"$tmp/with"
		milliseconds "$1 account=none" >>"$tmp/without"
	done
	with=$(median "$tmp/with") without=$(median "$tmp/without")
	percent=$((100 * with / without))
	printf '%s: %d ms, against %d ms with account=none: %d.%02d times\n' \
		"$1" "$with" "$without" $((percent / 100)) $((percent % 100))
}

accounting_costs_at_most_half_as_much_again()
{
	compare cycle
	compare 'cycle rounds=40'
	((percent <= 150))
	compare 'cycle obj=qp rounds=10'
	((percent <= 150))
}

run_tests verdict_within_5_seconds accounting_costs_at_most_half_as_much_again
