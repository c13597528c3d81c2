#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Usage: limits-mlx5.sh [TEST]...
#
# How "limits" explains the ENOMEMs of mlx5, on the firmware model.
#
# row: quick limits-mlx5 mlx5 minutes=4
# row: full limits-swiotlb mlx5 append=swiotlb=force -- a_failed_mapping_is_no_size_limit

# The tests are called by name, and jq expands what is in single quotes.
# shellcheck disable=SC2016,SC2317

# shellcheck source=selftests/common/lib.sh
. "${0%/*}/../../common/lib.sh"
# shellcheck source=selftests/common/hca.sh
. "${0%/*}/../../common/hca.sh"

# blames CAUSE FIELD LARGEST: require one finding, of a request that was refused with ENOMEM.
blames()
{
	holds --arg cause "$1" --argjson field "$2" --argjson largest "$3" \
		'.findings | length == 1 and (.[0] | [.kind, .errno, .cause, .field?, .largest?] ==
			["limit", "ENOMEM", $cause, $field, $largest])'
}

# limit_free_icm PAGES: let the firmware take this much more ICM.
limit_free_icm()
{
	fault limit $(($("$hcactl" stat | jq .icm) + $1))
}

a_deep_send_queue_is_a_size_limit()
{
	stress EUCLEAN 'limits send_wr=16384 send_sge=2'
	blames size-limit '"send_wr"' 5461
	holds '.runs[0] | (.notes | length == 1) and .cqe_that_cannot_overrun.send_only == 5461'
	holds '.runs[0].arithmetic | [.request_bytes, .blocks_needed, .blocks_allowed] == [192, 65536, 16384]'
	holds '.runs[0].object_cost | .bytes > 1048576 and .icm_bytes > 900 and .icm_bytes < 1200'
}

fewer_sges_allow_more_requests()
{
	stress EUCLEAN 'limits send_wr=16384 send_sge=30 mem=64m'
	blames size-limit '"send_wr"' 1638
	holds '.findings[0].trade_offs | map([.with, .largest]) ==
		[["send_sge=15", 2730], ["send_sge=7", 4096], ["send_sge=1", 5461]]'
}

firmware_exhaustion_is_told_apart()
{
	fault refuse CREATE_QP 1
	stress EUCLEAN 'limits send_wr=5461 send_sge=2'
	blames firmware null null
	stress ENODATA 'limits obj=qp'
	holds '.findings == [] and (.runs[0].reason | test("firmware"))'
}

firmware_can_lack_room_for_a_large_object()
{
	limit_free_icm 16
	stress EUCLEAN 'limits pages=65536 mem=8m'
	holds '.findings[0] | [.errno, .cause, .field] == ["ENOMEM", "firmware", "pages"]'
	stress ENODATA 'limits obj=mr'
	holds '.findings == [] and (.runs[0].reason | test("firmware"))'
}

an_unobserved_enomem_is_inconclusive()
{
	limit_free_icm 16
	stress ENODATA 'limits obj=mr account=memory,dma'
	holds '.findings == [] and .runs[0].limits[0].cause != "size-limit"'
	fault none
	stress ENODATA 'limits send_wr=16384 send_sge=2 account=memory'
	holds '.findings == [] and (.runs[0].refusal | [.cause, .largest] == ["unknown", 5461])'
}

the_survey_stays_within_the_advertised_sizes()
{
	stress pass 'limits obj=mr'
	holds '.runs[0] | .tries.refused == 0 and
		(.limits[0] | .bound == "advertised" and .largest == .advertised)'
}

# Bounce buffers map at most 256 KiB in one piece, which is a list of 32,768 pages.
a_failed_mapping_is_no_size_limit()
{
	grep -qw swiotlb=force /proc/cmdline || skip "needs swiotlb=force"
	stress ENODATA 'limits obj=mr'
	holds '.findings == [] and (.runs[0].limits[0] | .cause == "dma-mapping" and .largest < .advertised)'
}

the_samples_are_explained()
{
	send EUCLEAN "$(<"$checkout/samples/lustre-qp.conf")"
	says '^# FINDING \(limit\).*ENOMEM: a size limit.* send_wr=5461$'
	send EUCLEAN "$(<"$checkout/samples/nfs-qp.conf")"
	says '^# FINDING \(limit\).*send_wr=4096 for the 9326 needed.* rdma_ctxs=2962$'
	says 'the core silently lowers'
}

a_count_needs_force()
{
	stress EPERM 'limits obj=qp count=max'
	holds '.runs == [] and (.errors[0].message | test("is hardware; add force=1"))'
}

a_count_names_the_firmware()
{
	limit_free_icm 64
	stress pass 'limits obj=qp count=max force=1 mem=64m'
	holds '.runs[0].count | [.errno, .ran_out] == ["ENOMEM", "firmware"] and
		.first == .again and .first > 250 and .first < 262'
}

a_count_shows_lost_capacity()
{
	limit_free_icm 64
	fault lose 32
	stress EUCLEAN 'limits obj=qp count=max force=1 mem=64m settle=1'
	holds 'any(.findings[]; .kind == "capacity" and .ran_out == "firmware")'
	holds '.runs[0].count | .again < .first'
}

(($# > 0)) || set -- a_deep_send_queue_is_a_size_limit fewer_sges_allow_more_requests \
	firmware_exhaustion_is_told_apart firmware_can_lack_room_for_a_large_object \
	an_unobserved_enomem_is_inconclusive the_survey_stays_within_the_advertised_sizes \
	the_samples_are_explained a_count_needs_force a_count_names_the_firmware \
	a_count_shows_lost_capacity
run_tests "$@"
