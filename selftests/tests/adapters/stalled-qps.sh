#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Usage: stalled-qps.sh [unlinked]
#
# Completions that stop with many QPs, as reported of mthca in 2005. That takes both an adapter
# that drops doorbells and, for "unlinked", a driver with bugs/mthca-first-wqe.patch.
#
# row: full stalled-qps-stock mthca
# row: full stalled-qps mthca patch=mthca-first-wqe -- unlinked

# The tests are called by name, and jq expands what is in single quotes.
# shellcheck disable=SC2016,SC2317

# shellcheck source=selftests/common/lib.sh
. "${0%/*}/../../common/lib.sh"
# shellcheck source=selftests/common/hca.sh
. "${0%/*}/../../common/hca.sh"

exchange='pingpong qps=400 rounds=1 account=none'

dropped_doorbells_alone_are_harmless()
{
	fault doorbells 104
	stress pass "$exchange"
}

unlinked_sends_alone_are_harmless()
{
	stress pass "$exchange"
}

# An exchange that fails leaves the first send of just one of its two QPs stuck.
stuck_qps_are_named()
{
	local completed

	fault doorbells 104
	mark_log
	stress EUCLEAN "$exchange"
	jq -r '.findings[].summary' "$report"
	holds 'all(.findings[]; .kind == "lost-completion" and .lost == "completion")'
	holds '[.findings[].stuck[]] | length > 0 and all(.step == "send" and .state == "rts" and .round == 1)'
	completed=$(new_log | sed -n 's,.*pass 1: \([0-9]*\)/400 completions.*,\1,p' | tail -n 1)
	((completed <= 104))
	holds --argjson completed "$completed" \
		'[.findings[].summary | capture("(?<it>[0-9]+) of 400 QPs").it | tonumber] | add == 400 - $completed'
}

ipoib_up
case ${1-} in
unlinked)	run_tests unlinked_sends_alone_are_harmless stuck_qps_are_named ;;
*)		run_tests dropped_doorbells_alone_are_harmless ;;
esac
