#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Usage: selftests/tests/traffic/accept.sh TEST...
#
# Connections that are slow to be accepted, on siw with bugs/siw-slow-accept.patch.
# early_message_arrives also needs bugs/healthy-siw-accept.patch.
#
# row: full accept-race siw patch=siw-slow-accept -- early_message_is_lost
# row: full accept-mended siw patch=siw-slow-accept patch=healthy-siw-accept -- \
#	early_message_arrives stop_waits_for_a_connect

# The tests are called by name.
# shellcheck disable=SC2317

# shellcheck source=selftests/common/lib.sh
. "${0%/*}/../../common/lib.sh"

pause_accepts()
{
	set_switch /sys/module/siw/parameters/accept_pause_ms siw-slow-accept "$1" 0
}

early_message_is_lost()
{
	pause_accepts 500
	stress EUCLEAN 'pingpong qps=4 account=none'
	jq -r '.findings[].summary' "$report"
	holds '([.findings[].waiting[] | [.index, .round]] | unique) == [[3, 1]] and
		all(.findings[].summary; test("finished accepting"))'
}

early_message_arrives()
{
	pause_accepts 500
	stress pass 'pingpong qps=4 account=none'
}

# On any other transport, a verb that still blocks 10 s after the stop is reported as hung.
stop_waits_for_a_connect()
{
	pause_accepts 15000
	start 'cycle obj=conn count=1 account=none'
	await 30 grep -qs siw_accept "/proc/$(pgrep rdmastress/work)/stack"
	send pass stop
	ends EINTR
	holds '.findings == []'
}

run_tests "$@"
