#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Usage: track.sh VERBS [more]
#
# "track" tells a leak in the kernel from an application that piles up objects, and both from one
# that is busy; with marks and without. VERBS is what common/workloads/build prints.
#
# row: quick track rxe patch=made-up-blind-spots minutes=2 -- $(selftests/common/workloads/build)
# row: full track-more rxe patch=made-up-blind-spots timeout=1800 minutes=5 -- \
#	$(selftests/common/workloads/build) more

# The tests are called by name, and jq expands what is in single quotes.
# shellcheck disable=SC2016,SC2317

# shellcheck source=selftests/common/lib.sh
. "${0%/*}/../../common/lib.sh"
# shellcheck source=selftests/common/track.sh
. "${0%/*}/../../common/track.sh"
# shellcheck source=selftests/common/blind-spots.sh
. "${0%/*}/../../common/blind-spots.sh"

verbs=${1:?name the output of workloads/build}

mark_needs_a_track()
{
	send ENOENT mark
}

healthy_loop_passes()
{
	tracked pass settle=1 verbs_loop pd,cq,qp,srq,mr,ah 16
	passed rdma_rxe ib_core ib_uverbs
	holds '.runs[0] | .marks >= 8 and .tracked_ms > 0 and (.timeline | length > 0)'
}

leak_is_found()
{
	plant leak
	tracked EUCLEAN settle=1 verbs_loop cq 4096
	blames plant_leak
	logged '^rdmastress: .*plant_leak'
}

piled_qps_name_the_process()
{
	start_verbs pile qp 20
	tracked EUCLEAN settle=1 sleep 0.25
	end_verbs
	grew qp
}

piled_ahs_name_the_process()
{
	start_verbs pile ah 20
	tracked EUCLEAN settle=1 sleep 0.25
	end_verbs
	grew ah
}

# Both processes have the same name, and the busy one has more QPs at first.
busy_neighbour_is_not_named()
{
	start_verbs busy qp 100 256
	begin_track 'interval=1 timeout=180'
	start_verbs pile qp 20
	await 150 logged "^rdmastress: .*verbs.*\b$application\b"
	stop_track EUCLEAN
	end_verbs
	grew qp
}

leak_is_found_without_marks()
{
	plant leak
	begin_track 'interval=1 timeout=180'
	cat $node >"$report"
	holds '.runs[0].running and .findings == []'

	start_verbs busy cq 400 256
	await 150 logged '^rdmastress: .*plant_leak'
	cat $node >"$report"
	holds '.runs[0].running and [.findings[].kind] == ["memory"]'
	stop_track EUCLEAN
	end_verbs
	blames plant_leak
}

# busy_passes RATE SLOTS: an object lives for SLOTS / RATE seconds on average.
short_lives_pass_without_marks()
{
	begin_track 'interval=1 timeout=60'
	start_verbs busy pd,cq,qp,srq,mr,ah 200 120
	observer_ends pass
	end_verbs
	passed rdma_rxe
}

# An xarray's node lasts as long as the last of its 64 objects. With lives of 10 s, the nodes are
# often still getting more after a minute, and the track has to say that it cannot tell.
long_lives_are_not_accused()
{
	begin_track 'interval=1 timeout=60'
	start_verbs busy pd,cq,qp,srq,mr,ah 60 600
	wait "$observer" || true
	cat <&4 >"$report"
	end_verbs
	holds '.findings == [] and .runs[0].ledgers.memory == "on"'
	holds '.verdict == "pass" or (.runs[0].reason | test("a longer track|objects were accumulating"))'
}

marks_are_counted()
{
	local count

	begin_track timeout=60
	for count in 1 2 3; do
		send pass 'mark format=json'
		holds --argjson count $count '[.runs[] | [.marks, .settled]] == [[$count, false]]'
	done
	send pass stop
	wait "$observer" || true
	cat <&4 >"$report"
	holds '.runs[0].marks == 3 and .findings == []'
	send ENOENT mark
	no_probe_is_attached
}

case ${2-} in
more)	run_tests marks_are_counted piled_ahs_name_the_process busy_neighbour_is_not_named \
		leak_is_found_without_marks short_lives_pass_without_marks long_lives_are_not_accused ;;
*)	run_tests mark_needs_a_track healthy_loop_passes leak_is_found piled_qps_name_the_process ;;
esac
