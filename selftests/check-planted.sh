#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Usage: check-planted.sh PATCH [KEYS], on a kernel with that patch from bugs/.
#
# A plain "check" must have a finding that describes the fault. KEYS shortens the run.

# The test is called by name, and jq expands what is in single quotes.
# shellcheck disable=SC2016,SC2317

# shellcheck source=selftests/lib.sh
. "${0%/*}/lib.sh"

patch=${1:?name a patch}
keys=${2-}

# described KIND PATTERN: require a finding of KIND whose summary or stack matches.
described()
{
	local filter='.findings[] | select(.kind == $kind and any(.summary, .stack[]; test($pattern)))'

	stress EUCLEAN "check $keys"
	holds --arg kind "$1" --arg pattern "$2" "any($filter; true)"
	jq -r --arg kind "$1" --arg pattern "$2" "first($filter) | .run + \": \" + .summary" "$report"
}

is_proved_once()
{
	holds '(.findings | length <= 3) and any(.runs[]; .reason // "" | test("an earlier case has found"))'
}

is_found()
{
	needs_test_machine
	case $patch in
	mthca-doorbell-slots)		described capacity 'fell from 1024 CQs .* address space' ;;
	mlx5-advertised-wr)		described limit 'advertises send_wr' ;;
	rxe-qp-socket-leak)		described memory rxe_qp_from_init; is_proved_once ;;
	rxe-rnr-packet-leak)		described stall 'destroy did not return' ;;
	core-failed-ah-gid-ref)		described reference '^gid references' ;;
	rxe-missed-event)		described lost-completion 'REPORT_MISSED_EVENTS .* returned 0' ;;
	rxe-recv-not-flushed)		described lost-completion '^receive .* never completed' ;;
	rxe-opcode-never-completes)	described lost-completion '^RDMA_READ_WITH_INV .* never completed' ;;
	siw-rejected-send-returns-ok)	described lost-completion 'in 7 SGEs: the post returned 0' ;;
	rxe-srq-short-copy)		described data 'should have succeeded' ;;
	rxe-srq-resize-oops)		described kernel-warning 'oopsed at rxe_srq' ;;
	rxe-failed-qp-double-put)	described kernel-warning refcount_warn_saturate ;;
	made-up-rare-cq-leak)		described memory rxe_cq_init_stamp ;;
	made-up-work-item-leak)		described memory rxe_qp_init_counters ;;
	made-up-netdev-ref)		described reference '^netdev references'; is_proved_once ;;
	made-up-siw-wear)		described conformance 'CQ after 102400 were refused' ;;
	rxe-invalidate-mr-ref)
		described stall rxe_dereg_mr
		holds 'any(.runs[]; .reason // "" | test("^not run, since two cases"))' ;;
	core-cq-zero-size-leak)
		keys=only=zero-cq
		described memory __ib_create_cq ;;
	core-iwarp-query-ref)
		ip -4 address flush dummy0
		described reference '^in_device references' ;;
	*)
		fail "nothing is known of $patch" ;;
	esac
}

run_tests is_found
