#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Usage: process.sh [TEST]...
#
# What "limits" says of a process, through the program.
#
# row: full limits-process-rxe rxe
# row: full limits-process-mlx5 mlx5

# The tests are called by name, and jq expands what is in single quotes.
# shellcheck disable=SC2016,SC2317

# shellcheck source=selftests/common/lib.sh
. "${0%/*}/../../common/lib.sh"

# locked KIB COMMAND...: run COMMAND under that limit of locked memory.
locked()
(
	ulimit -l "$1" && exec setpriv --bounding-set -ipc_lock --inh-caps -ipc_lock "${@:2}"
)

a_request_that_both_get_passes()
{
	exits 0 locked 4096 rdmastress --json limits cqe=4096
	holds '.findings == [] and .runs[0].sizes[0].process == 4096 and
		(.runs[0] | has("process_question") | not)'
}

the_survey_has_both_figures()
{
	exits 0 rdmastress --json limits obj=cq
	holds '.runs[0] | .limits[0].process > 0 and .limits[0].process == .process_limits[0].largest'
}

what_only_the_kernel_has_is_noted()
{
	local keys

	for keys in pages=16 rdma_ctxs=4 'obj=cq count=4'; do
		# shellcheck disable=SC2086
		exits 0 rdmastress --json limits $keys
		holds 'any(.runs[0].notes[]; test("^a process was not asked: only the kernel"))'
	done
}

the_device_says_whose_figures_it_has()
{
	stress pass 'limits cqe=16 account=none'
	holds 'any(.runs[0].notes[]; test("kernel consumer.s figures"))'
}

# libfabric PR #9940.
a_process_gets_less()
{
	exits 0 rdmastress --json limits send_wr=max mem=16m
	holds '.runs[0].limits[0] | [.largest, .process] == [5461, 4096]'
	exits 0 rdmastress --json limits inline=max
	holds '.runs[0].limits[0] | [.largest, .process] == [888, 828]'
	exits 1 rdmastress --json limits send_wr=1638 send_sge=30 mem=16m
	holds '.findings | map([.consumer, .cause, .field, .largest]) ==
		[["process", "size-limit", "send_wr", 1489]]'
}

# UCX #8229.
locked_memory_is_named()
{
	exits 1 locked 64 rdmastress --json limits cqe=4096
	holds '.findings | length == 1 and (.[0] | .cause == "locked-memory" and .locked_limit == 65536 and
		.pinned_bytes < 65536 and (.summary | test("the limit is 64 KiB, and it has pinned")))'
}

# rxe does not pin its queues.
locked_memory_does_not_matter()
{
	exits 0 locked 64 rdmastress --json limits cqe=4096
}

if (($# == 0)); then
	set -- a_request_that_both_get_passes the_survey_has_both_figures \
		what_only_the_kernel_has_is_noted the_device_says_whose_figures_it_has
	case ${RDMASTRESS_HCA-} in
	rxe)	set -- "$@" locked_memory_does_not_matter ;;
	mlx5)	set -- "$@" a_process_gets_less locked_memory_is_named ;;
	esac
fi
modprobe ib_uverbs
run_tests "$@"
