#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Pinned user pages that grow or shrink without a leak.
#
# row: full track-pins rxe timeout=900 minutes=2

# The tests are called by name, and jq expands what is in single quotes.
# shellcheck disable=SC2016,SC2317

# shellcheck source=selftests/common/lib.sh
. "${0%/*}/../../common/lib.sh"
# shellcheck source=selftests/common/track.sh
. "${0%/*}/../../common/track.sh"

start_holder()
{
	coproc holder { exec "$selftests/common/hold-mrs.py" "$dev"; }
}

# hold KIB: have that process replace its MR by one of this size.
hold()
{
	echo "$1" >&"${holder[1]}"
	read -r -t 120 -u "${holder[0]}"
}

# mark_sizes KIB...
mark_sizes()
{
	local size

	for size; do
		hold "$size"
		send pass mark
	done
}

# rxe's list of an MR's pages grows with the MR, so other ledgers may have something to say.
pins_pass()
{
	send pass stop
	wait "$observer" || true
	cat <&4 >"$report"
	holds '.runs[0].ledgers.memory == "on" and (.findings | map(select(.allocator? == "pinned"))) == []'
	holds '[.runs[0] | (.reason // ""), .notes[] | select(test("pin(s|ned|ning)"))] == []'
}

larger_mrs_are_no_leak()
{
	start_holder
	begin_track settle=1
	mark_sizes {2048..24576..2048}
	pins_pass
	holds '.runs[0].timeline[-1].pinned_bytes == (24576 + 4) * 1024'
}

older_mrs_are_no_leak()
{
	start_holder
	hold 28672
	begin_track settle=1
	mark_sizes 28672 {2048..24576..2048}
	pins_pass
	holds '.runs[0].timeline[-1].pinned_bytes == 0'
}

run_tests larger_mrs_are_no_leak older_mrs_are_no_leak
