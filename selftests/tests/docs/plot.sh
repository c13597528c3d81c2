#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Tests samples/plot-icm.py, in the build environment. plot.json is a report of
# "cycle rounds=10" with bugs/mthca-doorbell-slots.patch.
#
# row: quick plot build-env

# The tests are called by name, and a device's name may have a dollar sign.
# shellcheck disable=SC2016,SC2317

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

# plot_track: plot a report whose timeline is on standard input.
plot_track()
{
	jq '{runs: [{name: "track on $a$", verdict: "fail", timeline: .}]}' |
		"$plot" /dev/stdin "$tmp/track.svg"
}

draws_a_track_in_fitting_units()
{
	jq -n '[range(9) | {seconds: (. * 3600), marks: (. * 500), bytes: (. * 104857600),
		dma_bytes: 8192, pinned_bytes: 0, objects: 3}]' | plot_track
	for text in 'track on $a$: fail' 'repetitions: 4,000' Hours '(MiB)' 750 '(KiB)' '(bytes)'; do
		grep -qF "<!-- $text -->" "$tmp/track.svg"
	done
	no_match grep 'not observable' "$tmp/track.svg"
}

draws_what_a_track_could_read()
{
	plot_track <<<'[{"seconds": 0, "marks": 0, "bytes": null, "pinned_bytes": null, "objects": 1},
		{"seconds": 5, "marks": 0, "bytes": 64}]'
	[[ $(grep -c '<!-- not observable -->' "$tmp/track.svg") == 2 ]]
	no_match grep repetitions "$tmp/track.svg"
}

explains_a_wrong_report()
{
	exits 1 "$plot" <(echo 'KTAP version 1') "$tmp/none.png"
	says format=json
	exits 1 "$plot" <(jq 'del(.runs[].icm)' "$json") "$tmp/none.png"
	says 'ICM figures'
	[[ ! -e $tmp/none.png ]]
}

run_plan draws_the_figures draws_no_zero_for_what_was_not_seen draws_a_track_in_fitting_units \
	draws_what_a_track_could_read explains_a_wrong_report
