#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Usage: check-planted.sh PATCH [KEYS], on a kernel with that patch from bugs/.
#
# A plain "check" must have a finding that describes the fault. KEYS shortens the run.
#
# row: full check-wear siw patch=made-up-siw-wear -- made-up-siw-wear only=wear
# row: full real-mthca-doorbell-slots mthca timeout=1800 patch=mthca-doorbell-slots -- \
#	mthca-doorbell-slots
# row: full real-mlx5-advertised-wr mlx5 timeout=1800 patch=mlx5-advertised-wr -- \
#	mlx5-advertised-wr
# row: full real-rxe-qp-socket-leak rxe timeout=1800 patch=rxe-qp-socket-leak -- \
#	rxe-qp-socket-leak
# row: full real-core-cq-zero-size-leak rxe timeout=1800 patch=core-cq-zero-size-leak -- \
#	core-cq-zero-size-leak
# row: full real-rxe-rnr-packet-leak rxe timeout=1800 patch=rxe-rnr-packet-leak -- \
#	rxe-rnr-packet-leak
# row: full real-rxe-invalidate-mr-ref rxe timeout=1800 patch=rxe-invalidate-mr-ref -- \
#	rxe-invalidate-mr-ref
# row: full real-core-failed-ah-gid-ref rxe timeout=1800 patch=core-failed-ah-gid-ref -- \
#	core-failed-ah-gid-ref
# row: full real-core-iwarp-query-ref siw timeout=1800 patch=core-iwarp-query-ref -- \
#	core-iwarp-query-ref
# row: full real-rxe-missed-event rxe timeout=1800 patch=rxe-missed-event -- rxe-missed-event
# row: full real-rxe-recv-not-flushed rxe timeout=1800 patch=rxe-recv-not-flushed -- \
#	rxe-recv-not-flushed
# row: full real-rxe-opcode-never-completes rxe timeout=1800 patch=rxe-opcode-never-completes -- \
#	rxe-opcode-never-completes
# row: full real-siw-rejected-send-returns-ok siw timeout=1800 \
#	patch=siw-rejected-send-returns-ok -- siw-rejected-send-returns-ok
# row: full real-rxe-srq-short-copy rxe timeout=1800 patch=rxe-srq-short-copy -- \
#	rxe-srq-short-copy
# row: full real-rxe-failed-qp-double-put rxe timeout=1800 patch=rxe-failed-qp-double-put -- \
#	rxe-failed-qp-double-put force=1
# row: full real-rxe-srq-resize-oops rxe patch=rxe-srq-resize-oops expect=crash -- \
#	rxe-srq-resize-oops
# row: full real-siw-small-send-page-split siw timeout=1800 patch=siw-small-send-page-split -- \
#	siw-small-send-page-split
# row: full real-rxe-ud-short-recv rxe timeout=1800 patch=rxe-ud-short-recv -- rxe-ud-short-recv
# row: full real-cma-iwarp-vlan siw timeout=1800 patch=cma-iwarp-vlan -- cma-iwarp-vlan
# row: full real-rxe-timer-destroy-race rxe timeout=1800 patch=rxe-timer-destroy-race -- \
#	rxe-timer-destroy-race force=1
# row: full real-rxe-drain-missing-queue rxe timeout=1800 patch=rxe-drain-missing-queue expect=crash -- \
#	rxe-drain-missing-queue force=1
# row: full real-rxe-read-reply-mr-ref rxe timeout=1800 patch=rxe-read-reply-mr-ref -- \
#	rxe-read-reply-mr-ref force=1
# row: full made-up-rare-cq-leak rxe timeout=1800 patch=made-up-rare-cq-leak -- \
#	made-up-rare-cq-leak
# row: full made-up-work-item-leak rxe timeout=1800 patch=made-up-work-item-leak -- \
#	made-up-work-item-leak
# row: full made-up-netdev-ref rxe timeout=1800 patch=made-up-netdev-ref -- made-up-netdev-ref
# row: full made-up-mlx4-poll mlx4 timeout=1800 patch=made-up-mlx4-poll -- made-up-mlx4-poll
# row: full made-up-mthca-post mthca timeout=1800 patch=made-up-mthca-post -- made-up-mthca-post

# The test is called by name, and jq expands what is in single quotes.
# shellcheck disable=SC2016,SC2317

# shellcheck source=selftests/common/lib.sh
. "${0%/*}/../../common/lib.sh"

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
	holds '(.findings | length <= 3) and any(.runs[]; .verdict == "skip" and .leak_reported_in? != null)'
}

is_found()
{
	needs_test_machine
	case $patch in
	mthca-doorbell-slots)		described capacity 'fell from 1024 CQs .* address space' ;;
	mlx5-advertised-wr)		described limit 'advertises send_wr' ;;
	rxe-qp-socket-leak)		described memory rxe_qp_from_init; is_proved_once ;;
	rxe-rnr-packet-leak)		described stall 'destroy did not return' ;;
	rxe-missed-event)		described lost-completion 'REPORT_MISSED_EVENTS .* returned 0' ;;
	rxe-recv-not-flushed)		described lost-completion '^receive .* never completed' ;;
	rxe-opcode-never-completes)	described lost-completion '^RDMA_READ_WITH_INV .* never completed' ;;
	siw-rejected-send-returns-ok)	described lost-completion 'in 7 SGEs: the post returned 0' ;;
	rxe-srq-short-copy)		described data 'should have succeeded' ;;
	rxe-srq-resize-oops)		described kernel-warning 'oopsed at rxe_srq' ;;
	rxe-failed-qp-double-put)	described kernel-warning refcount_warn_saturate ;;
	rxe-drain-missing-queue)	described kernel-warning 'oopsed at .*after a failed allocation' ;;
	rxe-read-reply-mr-ref)		described stall rxe_dereg_mr ;;
	siw-small-send-page-split)	described data 'in pages of .* bytes at its destination' ;;
	rxe-ud-short-recv)		described conformance 'B is in ERR and should be in RTS' ;;
	rxe-timer-destroy-race)		described kernel-warning 'rxe_sched_task|__reserve_if_idle' ;;
	made-up-rare-cq-leak)		described memory rxe_cq_init_stamp ;;
	made-up-work-item-leak)		described memory rxe_qp_init_counters ;;
	made-up-netdev-ref)		described reference '^netdev references'; is_proved_once ;;
	made-up-mlx4-poll)		described conformance 'invalidated key' ;;
	made-up-mthca-post)		described lost-completion 'armed CQ never came' ;;
	made-up-siw-wear)		described conformance 'CQ after 102400 were refused' ;;
	rxe-invalidate-mr-ref)
		described stall rxe_dereg_mr
		holds 'any(.runs[]; .reason // "" | test("^not run, since two cases"))' ;;
	core-failed-ah-gid-ref)
		described reference '^gid references'
		holds '.findings[0] | .trial as $trial | .command | test(" trial=\($trial) ")' ;;
	core-cq-zero-size-leak)
		keys=only=zero-cq
		described memory __ib_create_cq ;;
	cma-iwarp-vlan)
		ip link add link dummy0 name dummy0.5 up type vlan id 5
		ip address add 198.51.100.1/24 dev dummy0.5
		described conformance '^binding to 198.51.100.1 .* it failed' ;;
	core-iwarp-query-ref)
		ip -4 address flush dummy0
		described reference '^in_device references' ;;
	*)
		fail "nothing is known of $patch" ;;
	esac
}

run_tests is_found
