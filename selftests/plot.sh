#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Tests samples/plot-icm.py, in the build environment. plot.json is a report of
# "cycle rounds=10" with bugs/mthca-doorbell-slots.patch.

# The tests are called by name.
# shellcheck disable=SC2317

plot=${0%/*}/../samples/plot-icm.py
report=${0%/*}/plot.json
tmp=$(mktemp -d)
trap 'rm -rf "$tmp"' EXIT
export MPLCONFIGDIR=$tmp

# In an SVG picture, each text is also a comment.
draws_the_figures()
{
	"$plot" "$report" "$tmp/icm.svg"
	for text in 'ICM pages held' 19 4,090 506; do
		grep -q "<!-- $text -->" "$tmp/icm.svg"
	done
}

draws_no_zero_for_what_was_not_seen()
{
	jq 'del(.runs[].rounds[].new_addresses)' "$report" | "$plot" /dev/stdin "$tmp/icm.svg"
	grep -q 'not observable' "$tmp/icm.svg"
}

explains_a_wrong_report()
{
	echo 'KTAP version 1' | "$plot" /dev/stdin "$tmp/none.png" 2>&1 | grep -q format=json
	jq 'del(.runs[].icm)' "$report" | "$plot" /dev/stdin "$tmp/none.png" 2>&1 | grep -q 'ICM figures'
	[[ ! -e $tmp/none.png ]]
}

tests=(draws_the_figures draws_no_zero_for_what_was_not_seen explains_a_wrong_report)
number=0 status=0
echo "KTAP version 1"
echo "1..${#tests[@]}"
for name in "${tests[@]}"; do
	(set -e; "$name")
	# shellcheck disable=SC2181
	(($? == 0)) || { status=1; printf 'not '; }
	echo "ok $((++number)) $name"
done
exit $status
