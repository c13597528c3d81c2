#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Usage: baseline.sh TEST [key=value]...
#
# An unmodified siw fails "check". With a baseline it passes, until it gets worse.
# The keys are given to each check.
#
# row: full baseline-siw siw timeout=3600 minutes=10 -- own_baseline_passes
# row: full baseline-released siw timeout=1800 -- released_baseline_passes
# row: full baseline-regression siw patch=siw-rejected-send-returns-ok timeout=1800 -- regression_alone_is_shown

# The tests are called by name.
# shellcheck disable=SC2317

# shellcheck source=selftests/common/lib.sh
. "${0%/*}/../../common/lib.sh"

keys=("${@:2}")
released=$selftests/data/0.2.2/check-siw.json
# That release lacks these cases, in which siw has findings too.
later=skip=drain,rdma-rw,race,user

own_baseline_passes()
{
	exits 1 rdmastress --json check "${keys[@]}"
	cp "$report" "$tmp/baseline"
	for _ in 1 2 3 4 5; do
		exits 0 rdmastress --baseline "$tmp/baseline" check "${keys[@]}"
		says '^findings: new=0 known=[1-9]'
	done
}

released_baseline_passes()
{
	exits 0 rdmastress --baseline "$released" check $later "${keys[@]}"
	says '^findings: new=0 known=[1-9]'
}

# A post that siw rejects now returns 0, so each new finding is of a request that never completes.
regression_alone_is_shown()
{
	exits 1 rdmastress --baseline "$released" check $later "${keys[@]}"
	says '^NEW FINDING \(lost-completion\) in check bad-requests '
	says '^findings: new=[1-9][0-9]* known=[1-9]'
	no_match grep -P 'FINDING (?!\(lost-completion\))|known_cause' "$report"
}

run_tests "${1:?name a test}"
