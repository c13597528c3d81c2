#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Usage: limits-planted.sh siw|mlx5, on a kernel with the matching patch from bugs/.
#
# row: quick limits-faults siw patch=made-up-siw-limits -- siw
# row: full limits-claim mlx5 patch=mlx5-advertised-wr -- mlx5

# The tests are called by name, and jq expands what is in single quotes.
# shellcheck disable=SC2016,SC2317

# shellcheck source=selftests/common/lib.sh
. "${0%/*}/../../common/lib.sh"

a_leak_on_an_error_path_is_found()
{
	stress EUCLEAN 'limits obj=qp settle=1'
	finds memory siw_copy_caps
	holds '.findings[0] | .bytes_per_round == 64 and .allocations_per_round == 1'
}

a_request_that_takes_that_path_finds_it()
{
	stress EUCLEAN 'limits inline=100 settle=1 mem=8m'
	holds '[.findings[] | [.kind, .largest // .function]] ==
		[["limit", 80], ["memory", "siw_copy_caps"]]'
	stress pass 'limits inline=80 mem=8m'
}

a_maximum_that_is_one_too_large_is_found()
{
	stress EUCLEAN 'limits obj=cq'
	holds '.findings | length == 1 and (.[0] | .kind == "limit" and .advertised == .largest + 1)'
}

a_lack_of_host_memory_is_not_a_limit()
{
	stress EUCLEAN 'limits obj=srq recv_wr=2000 mem=8m'
	holds '.findings[0] | [.errno, .cause, .largest] == ["ENOMEM", "host-memory", 1000]'
	stress ENODATA 'limits obj=srq'
	holds '.findings == [] and (.runs[0].reason | test("host memory ran out"))'
}

the_advertised_send_queue_is_found()
{
	stress EUCLEAN 'limits obj=qp'
	holds '.findings | length == 1 and (.[0] | [.kind, .field, .advertised, .largest, .one_more] ==
		["limit", "send_wr", 16384, 5461, "ENOMEM"])'
}

case ${1:?name a driver} in
siw)	run_tests a_leak_on_an_error_path_is_found a_request_that_takes_that_path_finds_it \
		a_maximum_that_is_one_too_large_is_found a_lack_of_host_memory_is_not_a_limit ;;
mlx5)	run_tests the_advertised_send_queue_is_found ;;
esac
