# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash disable=SC2154
#
# Runs in a second guest, which has to be in pair-peer.sh.

shared=${RDMASTRESS_SHARED:?needs scripts/vm --peer}

# remote COMMAND: begin a run in the second guest, after stopping any that it has.
remote()
{
	rm -f "$shared/begun" "$shared/stop"
	echo "$1 format=json" >"$shared/next"
	mv "$shared/next" "$shared/command"
	await 90 test -e "$shared/begun"
}

# serve KEYS: start the server in the second guest.
serve()
{
	remote "serve $1"
}

# Wait for that run to end, and make its report the one that is examined.
remote_ends()
{
	await 90 test -e "$shared/report"
	cp "$shared/report" "$report"
}

stop_remote()
{
	: >"$shared/stop"
	remote_ends
}
