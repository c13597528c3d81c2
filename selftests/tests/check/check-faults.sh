#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Usage: check-faults.sh [TEST]..., on rxe with bugs/made-up-contract-faults.patch.
#
# row: quick check-faults rxe patch=made-up-contract-faults minutes=2
# row: full check-faults-slow rxe patch=made-up-contract-faults -- dead_vector responder_stays \
#	large_page_offset one_member drain_hangs

# The tests are called by name, and jq expands what is in single quotes.
# shellcheck disable=SC2016,SC2317

# shellcheck source=selftests/common/lib.sh
. "${0%/*}/../../common/lib.sh"

fault=/sys/module/rdma_rxe/parameters/fault

# shows CASE KIND[/RULE] PATTERN: with the fault that the calling test is named after, CASE has a
# finding of that kind and rule, whose summary matches.
shows()
{
	echo "${FUNCNAME[1]}" >$fault
	trap 'echo >$fault' EXIT
	stress EUCLEAN "check only=$1 settle=1"
	holds --arg kind "$2" --arg pattern "$3" \
		'any(.findings[]; ([.kind, .rule // empty] | join("/")) == $kind and (.summary | test($pattern)))'
}

# The first finding's command fails in the same way with the fault, and passes without it.
replays()
{
	local command summary

	command=$(jq -r '.findings[0].command' "$report")
	summary=$(jq -r '.findings[0].summary' "$report")
	send EUCLEAN "$command format=json"
	holds --arg summary "$summary" '.runs[0].trials.run == 1 and [.findings[].summary] == [$summary]'
	echo >$fault
	send pass "$command"
}

stale_query()		{ shows transitions conformance/wrong-state 'to ERR: .* another state'; replays; }
inline_overlaps()	{ shows flags data/wrong-memory 'bytes of the receive buffers'; }
always_signals()	{ shows flags conformance/unsignalled-success 'was not signalled'; }
arming_replaces()	{ shows arming lost-completion/missing-event 'armed CQ never came'; }
stays_armed()		{ shows arming conformance/spurious-event 'event came without cause'; }
no_limit_event()	{ shows srq lost-completion/missing-event SRQ_LIMIT_REACHED; }
no_bad_wr()		{ shows bad-requests conformance/no-bad-wr bad_wr; }
off_by_one()		{ shows bad-keys conformance/bad-request-succeeded 'a byte past the MR: it should have failed'; }
invalid_mr_works()	{ shows bad-keys conformance/bad-request-succeeded 'should have failed'; }
drains_early()		{ shows 'drain trial=2' lost-completion/not-drained '^receive .* when ib_drain_qp returned'; }
swaps_sges()		{ shows rdma-rw data/wrong-memory '^rdma_rw on 5 SG entries: RDMA_WRITE'; replays; }
dead_vector()		{ shows polling lost-completion/missing-event 'armed CQ never came'; says 'on completion vector 1'; }
short_query()		{ shows transitions conformance/query-differs 'MIN_RNR_TIMER is not what was set'; }
responder_stays()	{ shows 'oversize trial=1' conformance/wrong-state 'B is in RTS and should be in ERR'; }
misses_page_end()	{ shows 'boundaries trial=2' data/wrong-memory 'SEND of 3 bytes'; }
large_page_offset()	{ shows boundaries data/wrong-memory 'in pages of 8192 bytes, in MRs from offset 4104'; }
early_timeout()		{ shows 'timers trial=4' conformance/completed-early 'timeout=13 retry_cnt=2'; }
one_member()		{ shows multicast lost-completion/never-completed 'group of 3 QPs: receive'; }
# The worker never returns, so this comes last.
drain_hangs()		{ shows 'drain trial=3' stall 'did not return .* in __ib_drain_rq'; }

flushes_twice()
{
	shows flush conformance/completed-twice 'completed twice'
	shows 'race-timers duration=5' conformance/completed-twice 'timers expire: SEND .* completed twice'
}

# A leak gives its size, and the trial that repeats it.
refusal_leak()
{
	local command

	shows bad-cq memory '^memory leak in rxe_create_cq: .* in allocations of 64 bytes$'
	holds '.findings[0] | .allocation_sizes == [64] and .trial == 1'
	command=$(jq -r '.findings[0].command' "$report")
	send EUCLEAN "$command format=json"
	holds '.runs[0].trials.run == 1 and [.findings[].trial] == [1]'
	holds '.findings[0].summary == "memory leak in rxe_create_cq: 64 bytes per trial"'
}

# One leak is one failure. A later case that meets it does not pass either, but one that does not may.
reset_leak()
{
	shows transitions,flush,bad-cq memory rxe_qp_from_attr
	holds '(.findings | length) == 1 and [.runs[].verdict] == ["fail", "skip", "pass"]'
	# The first trials reset no QP that has resources to lose.
	holds '.findings[0].trial > 1'
	holds '.runs[1].leak_reported_in == .runs[0].name'
}

any_transition()
{
	shows bad-transitions conformance/bad-call-succeeded 'from RESET to RTS: it succeeded'
	shows bad-modifies conformance/bad-mask-accepted 'the mask is not allowed'
}

# A random sequence is shrunk to the request at fault, and what that needs.
no_byte_len()
{
	shows 'random seed=1' conformance/wrong-field 'wrong byte_len'
	holds '.findings[0] | .opcode == "receive" and .field == "byte_len"'
	holds '.findings[0].steps | length <= 4 and any(test("RDMA_WRITE_WITH_IMM"))'
	replays
	shows opcodes conformance/wrong-field 'wrong byte_len'
}

(($# > 0)) || set -- refusal_leak reset_leak any_transition stale_query no_byte_len inline_overlaps \
	always_signals flushes_twice arming_replaces stays_armed no_limit_event no_bad_wr off_by_one \
	invalid_mr_works drains_early swaps_sges short_query misses_page_end early_timeout
run_tests "$@"
