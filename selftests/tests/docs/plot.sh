#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Tests samples/plot-icm.py, in the build environment. plot.json is a report of
# "cycle rounds=10" with bugs/mthca-doorbell-slots.patch.
#
# row: quick plot build-env

# The tests are called by name.
# shellcheck disable=SC2317

# shellcheck source=selftests/common/ktap.sh
. "${0%/*}/../../common/ktap.sh"

plot=$checkout/samples/plot-icm.py
json=$selftests/data/plot.json
export MPLCONFIGDIR=$tmp

# In an SVG picture, each text is also a comment.
draws_the_figures()
{
	"$plot" "$json" "$tmp/icm.svg"
	for text in 'ICM pages held' 19 4,090 506; do
		grep -q "<!-- $text -->" "$tmp/icm.svg"
	done
}

draws_no_zero_for_what_was_not_seen()
{
	jq 'del(.runs[].rounds[].new_addresses)' "$json" | "$plot" /dev/stdin "$tmp/icm.svg"
	grep -q 'not observable' "$tmp/icm.svg"
}

explains_a_wrong_report()
{
	exits 1 "$plot" <(echo 'KTAP version 1') "$tmp/none.png"
	says format=json
	exits 1 "$plot" <(jq 'del(.runs[].icm)' "$json") "$tmp/none.png"
	says 'ICM figures'
	[[ ! -e $tmp/none.png ]]
}

run_plan draws_the_figures draws_no_zero_for_what_was_not_seen explains_a_wrong_report
