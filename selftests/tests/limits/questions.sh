#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Usage: questions.sh [TEST]...
#
# The questions that consumers put to "limits", beyond one request's sizes.
#
# row: full questions-rxe rxe
# row: full questions-siw siw
# row: full questions-mlx5 mlx5
# row: full questions-mlx4 mlx4

# The tests are called by name, and jq expands what is in single quotes.
# shellcheck disable=SC2016,SC2317

# shellcheck source=selftests/common/lib.sh
. "${0%/*}/../../common/lib.sh"
# shellcheck source=selftests/common/hca.sh
. "${0%/*}/../../common/hca.sh"

# The largest is granted and one more is not, as "cycle" confirms, which shares no search.
one_size_is_maximised()
{
	local largest

	stress pass 'limits recv_sge=max recv_wr=64 account=none'
	holds '.runs[0].limits | length == 1 and (.[0] | [.field, .with, .bound] ==
		["recv_sge", "recv_wr=64", "refused"])'
	largest=$(jq '.runs[0].limits[0].largest' "$report")
	holds ".runs[0].sizes[] | select(.field == \"recv_sge\") | .granted >= $largest"
	stress pass "cycle obj=qp recv_wr=64 recv_sge=$largest count=1 rounds=1 account=none"
	stress ENODATA "cycle obj=qp recv_wr=64 recv_sge=$((largest + 1)) count=1 rounds=1 account=none"
}

a_maximum_needs_the_rest_to_be_granted()
{
	stress EUCLEAN 'limits send_wr=max recv_sge=200 mem=8m account=none'
	holds '.findings | map(.field) == ["recv_sge"]'
}

a_count_that_fits_needs_no_force()
{
	stress pass 'limits obj=qp count=50 account=restrack'
	holds '.runs[0].count | [.first, .bound, .errno] == [50, "asked", null]'
}

a_qp_may_have_no_receive_queue()
{
	stress pass 'limits send_wr=16 recv_wr=0 mem=2m account=none'
	holds '.runs[0] | (.sizes | all(.field != "recv_wr")) and .cqe_that_cannot_overrun.recv_only <= 1'
}

# The receive queue is then an SRQ, and has the limits of one.
a_qp_may_be_on_an_srq()
{
	local largest

	stress pass 'limits obj=srq recv_sge=max account=none'
	largest=$(jq '.runs[0].limits[0].largest' "$report")
	stress EUCLEAN 'limits srq=1 send_wr=16 recv_sge=200 mem=8m account=none'
	holds ".findings | map([.field, .largest]) == [[\"recv_sge\", $largest]]"
	holds '.findings[0].works | test(" srq=1")'
}

a_qp_is_costed_with_its_mrs()
{
	local alone

	stress pass 'limits send_wr=16 mem=1m account=memory'
	alone=$(jq '.runs[0].object_cost.bytes' "$report")
	stress pass 'limits send_wr=16 mrs=20 pages=256 mem=2m account=memory'
	holds ".runs[0] | .object_cost.bytes > $alone + 20 * 256 * 8 and .object_cost.bytes <= .estimated_bytes"
	stress pass 'limits count=8 mrs=100 pages=256'
}

a_type_of_mr_that_is_missing_is_named()
{
	stress EOPNOTSUPP 'limits mr_type=integrity account=none'
	holds '.runs[0].reason == "the driver does not support MRs of type integrity"'
	stress EOPNOTSUPP 'limits send_wr=16 mrs=4 mr_type=integrity account=none'
	says 'MRs of type integrity'
}

# The pool of NVMe-oF, on firmware without signature offload.
a_refused_type_of_mr_is_named()
{
	local keys

	for keys in 'pages=256' 'send_wr=128 mrs=32 pages=256'; do
		stress EUCLEAN "limits $keys mr_type=integrity mem=16m"
		holds '.findings | length == 1 and (.[0] | [.field, .errno, .cause, .advertised] ==
			["mr_type", "EINVAL", "unsupported", false] and (.summary | test("type integrity")))'
	done
	stress pass 'limits pages=256 mr_type=sg-gaps mem=1m account=none'
}

a_cq_can_be_resized()
{
	stress pass 'limits resize=1 account=none'
	holds '.runs[0].cq_resize'
}

a_cq_cannot_be_resized()
{
	stress EUCLEAN 'limits cqe=4096 resize=1 account=none'
	holds '.findings | map([.field, .errno]) == [["resize", "EOPNOTSUPP"]]'
	stress pass 'limits cqe=4096 account=none'
	holds '.runs[0].cq_resize == false'
}

a_count_that_does_not_fit_says_how_many_do()
{
	fault limit $(($("$hcactl" stat | jq .icm) + 16))
	stress EUCLEAN 'limits obj=qp count=500'
	holds '.findings | length == 1 and (.[0] | [.field, .asked, .cause] == ["count", 500, "firmware"] and
		.largest > 50 and .largest < 70)'
	# The device was full only once.
	holds '.runs[0] | (.rounds | length == 1) and (.holders | length > 0)'
	stress EPERM 'limits obj=qp count=60000'
}

too_many_mrs_are_blamed()
{
	fault limit $(($("$hcactl" stat | jq .icm) + 16))
	stress EUCLEAN 'limits send_wr=16 mrs=64 pages=256 mem=4m'
	holds '.findings[0] | .cause == "firmware" and any(.cuts[]; .field == "mrs" and .largest > 0)'
}

mlx5_explains_its_send_queue()
{
	stress pass 'limits send_wr=max send_sge=30 mem=16m'
	holds '.runs[0] | .limits[0].largest == 1638 and
		(.arithmetic | [.request_bytes, .blocks_allowed] == [640, 16384])'
	stress pass 'limits inline=max account=none'
	holds '.runs[0] | .limits[0].largest == 888 and .arithmetic.request_bytes == 1024'
	# A limit that is not one of sizes has no arithmetic.
	stress ENODATA 'limits send_wr=16384 account=none'
	holds '.runs[0] | has("arithmetic") | not'
}

mlx4_explains_its_queues()
{
	stress EUCLEAN 'limits send_wr=20000 mem=32m account=none'
	holds '.findings[0].largest + 33 == .runs[0].arithmetic.requests_allowed'
}

if (($# == 0)); then
	set -- one_size_is_maximised a_maximum_needs_the_rest_to_be_granted a_count_that_fits_needs_no_force \
		a_qp_may_have_no_receive_queue a_qp_may_be_on_an_srq a_qp_is_costed_with_its_mrs
	case ${RDMASTRESS_HCA-} in
	rxe)	set -- "$@" a_type_of_mr_that_is_missing_is_named a_cq_can_be_resized ;;
	siw)	set -- "$@" a_type_of_mr_that_is_missing_is_named a_cq_cannot_be_resized ;;
	mlx4)	set -- "$@" mlx4_explains_its_queues ;;
	mlx5)	set -- "$@" a_refused_type_of_mr_is_named a_count_that_does_not_fit_says_how_many_do \
			too_many_mrs_are_blamed mlx5_explains_its_send_queue ;;
	esac
fi
run_tests "$@"
