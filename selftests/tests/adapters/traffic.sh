#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Usage: traffic.sh [TEST]...
#
# The commands that carry traffic, on an unmodified driver and its firmware model.
#
# row: quick limits-mlx5 mlx5 step=4 -- a_few_messages_pass
# row: full traffic-mlx5 mlx5 timeout=3600 minutes=6
# row: full traffic-mlx4 mlx4 timeout=3600 minutes=6
# row: full traffic-mthca mthca timeout=3600 minutes=6
# row: full zero-sizes-mlx5 mlx5 -- mlx5_shifts_too_far
# row: full faults-mthca mthca -- mthca_has_known_faults
# row: full faults-mthca-mended mthca patch=healthy-mthca-destroy-poll -- destroys_do_not_break_polls
# row: full traffic-mlx5-roce mlx5 link=roce timeout=3600 minutes=6
# row: full traffic-mlx5-iommu mlx5 iommu=1 timeout=3600 minutes=10
# row: full traffic-mlx5-swiotlb mlx5 append=swiotlb=131072,force timeout=3600 minutes=6

# The tests are called by name, and jq expands what is in single quotes.
# shellcheck disable=SC2016,SC2317

# shellcheck source=selftests/common/lib.sh
. "${0%/*}/../../common/lib.sh"
# shellcheck source=selftests/common/hca.sh
. "${0%/*}/../../common/hca.sh"

# passes COMMAND: with all ledgers on, and with no access by the adapter to what is not mapped.
passes()
{
	"$hcactl" mark
	stress pass "$1"
	holds 'all(.runs[] | select(.verdict == "pass").ledgers; .memory == "on" and .dma == "on" and .icm == "on")'
	dma_is_clean
}

# ran NAME...: require that each of these cases of a check has passed.
ran()
{
	holds --arg names "$*" \
		'($names | split(" ")) - [.runs[] | select(.verdict == "pass").name | split(" ")[1]] == []'
}

a_few_messages_pass()
{
	stress pass 'check only=opcodes,regions account=none'
	holds 'all(.runs[]; .verdict == "pass" and .trials.run > .trials.unsupported)'
}

many_qps_pass()
{
	passes 'pingpong qps=4000'
	holds '.runs[0].traffic | .passes > 0 and .completions == .passes * 4000 * 8'
}

every_size_passes()
{
	local op largest

	for op in send write read; do
		# Without fast registration, RDMA reaches only one contiguous block.
		largest=23
		[[ $RDMASTRESS_HCA != mthca || $op == send ]] || largest=21
		passes "bw op=$op size=all iters=10 force=1"
		holds --argjson largest $largest '[.runs[0].bandwidth[].bytes] == [range(1; $largest + 1) | pow(2; .)]'
	done
}

overruns_are_reported()
{
	passes 'overrun force=1'
	holds '.runs | length == 3 and all(.overruns | length > 0 and all(.events > 0 and .lost > 0))'
}

check_passes()
{
	ipoib_up
	passes 'check force=1'
	ran cycle-conn opcodes flags flush arming srq polling drain boundaries cq-pool oversize not-ready \
		bad-{connects,requests,states,keys} timers random race-{destroy,timers,disconnect} inject
}

# UBSAN reports each place once in a boot, and the first report ends a run.
mlx5_shifts_too_far()
{
	grep -q __ubsan_handle_shift /proc/kallsyms || skip "needs CONFIG_UBSAN_SHIFT"
	stress EUCLEAN 'check only=zero-sizes trial=1 force=1'
	finds kernel-warning set_rq_size
	stress EUCLEAN 'check only=zero-sizes trial=2 force=1'
	finds kernel-warning __mlx5_ib_alloc_mr
}

mthca_has_known_faults()
{
	stress EUCLEAN 'check only=zero-sizes trial=3 force=1'
	finds kernel-warning mthca_buf_alloc
	stress EUCLEAN 'check only=race-destroy trial=1 duration=90 force=1'
	holds '[.findings[].known_fault] == ["poll-finds-destroyed-qp"]'
}

destroys_do_not_break_polls()
{
	stress pass 'check only=race-destroy trial=1 duration=90 force=1'
}

(($# > 0)) || set -- many_qps_pass every_size_passes overruns_are_reported check_passes
run_tests "$@"
