#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Runs on the host: scripts/check-frames, which "make lint" runs on the module, tells
# large stack frames from small ones.
#
# row: quick harness build-env step=2

# The tests are called by name.
# shellcheck disable=SC2317

# shellcheck source=selftests/common/ktap.sh
. "${0%/*}/../../common/ktap.sh"

# checks STATUS BYTES: require that status for a Rust function with an array of BYTES.
checks()
{
	rustc --crate-name planted --crate-type lib --emit "obj=$tmp/frame.o" -O -Cno-redzone - <<-EOF
		#[no_mangle]
		pub fn has_array(fill: fn(&mut [u8])) {
		    fill(&mut [0; $2]);
		}
	EOF
	exits "$1" "$checkout/scripts/check-frames" "$tmp/frame.o"
}

a_frame_within_the_limit_passes()
{
	checks 0 1900
}

a_frame_over_the_limit_fails()
{
	checks 1 2049
	says ' has_array$'
}

# The host's target has stack probes: unrolled for a few pages, and in a loop for many.
a_probed_frame_fails()
{
	checks 1 8192
	says ' has_array$'
	checks 1 1048576
	says ' has_array$'
}

an_object_with_no_frames_fails()
{
	as -o "$tmp/empty.o" /dev/null
	exits 1 "$checkout/scripts/check-frames" "$tmp/empty.o"
	says 'no stack frames'
}

run_plan a_frame_within_the_limit_passes a_frame_over_the_limit_fails a_probed_frame_fails \
	an_object_with_no_frames_fails
