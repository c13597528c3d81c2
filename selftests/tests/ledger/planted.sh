#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Usage: planted.sh TEST, on a kernel with the matching patch from bugs/.
#
# row: full work-leak rxe patch=made-up-work-item-leak -- work_item_leak
# row: full socket-leak rxe patch=rxe-qp-socket-leak -- qp_socket_leak
# row: full rare-leak rxe patch=made-up-rare-cq-leak -- rare_cq_leak
# row: full netdev-ref rxe patch=made-up-netdev-ref -- netdev_reference
# row: full takers rxe patch=made-up-reference-takers -- takers_are_named_only_if_they_fit
# row: full bounded-cache rxe patch=healthy-bounded-cache -- bounded_cache

# The tests are called by name, and jq expands what is in single quotes.
# shellcheck disable=SC2016,SC2317

# shellcheck source=selftests/common/lib.sh
. "${0%/*}/../../common/lib.sh"

qp_socket_leak()
{
	stress EUCLEAN 'cycle obj=qp'
	finds memory rxe_qp_from_init
	holds '.findings[0] | .allocations_per_object == 5 and .allocations_per_round == 20480'
	holds '.findings[0].parts | length == 5'
	stress pass 'cycle obj=cq'
}

rare_cq_leak()
{
	stress EUCLEAN 1
	finds memory rxe_cq_init_stamp
	holds '.findings[0] | .bytes_per_object > 0.007 and .bytes_per_object < 0.009'
	holds '.findings[0] | .bytes_per_round >= 32 and .bytes_per_round < 36'

	# The finding's own command repeats it.
	send EUCLEAN "$(jq -r '.findings[0].command | sub("settle=10"; "settle=1")' "$report")"
	says '^# FINDING \(memory\): memory leak in rxe_cq_init_stamp: '
	says '^not ok 1 cycle obj=cq on [^#]*$'

	stress EUCLEAN 'cycle count=1 rounds=30000 settle=1'
	finds memory rxe_cq_init_stamp
	stress EUCLEAN 'cycle threads=3 order=random settle=1'
	finds memory rxe_cq_init_stamp
	stress ENODATA 'cycle rounds=2 settle=1'
	holds '.runs[0].reason | test("more rounds")'
	stress pass 'cycle account=none'
	holds 'any(.runs[0].notes[]; test("leaks were not checked"))'
}

work_item_leak()
{
	stress EUCLEAN 'cycle obj=qp'
	finds memory rxe_qp_init_counters
	holds '.findings[0] | .bytes_per_object == 64 and .bytes_per_round == 64 * 4096'
}

netdev_reference()
{
	stress EUCLEAN 'cycle obj=ah'
	holds '.findings | length == 1'
	holds '.findings[0] | .kind == "reference" and .counter == "netdev" and .per_object == 1'
	finds reference rxe_ah_check_link
}

takers_are_named_only_if_they_fit()
{
	stress EUCLEAN 'cycle obj=srq settle=1'
	holds '[.findings[] | [.counter, .function // "none"]] ==
		[["netdev", "none"], ["gid", "rxe_srq_keep_gid"], ["module", "rxe_srq_keep_module"]]'
	# The innocent taker is called once for each reference that is lost.
	holds '.findings[0] | .stack == [] and .candidates[0].calls == .lost_while_counted and
		(.candidates[0].site | test("^rxe_srq_check_link[+.]"))'
	no_probe_is_attached
}

bounded_cache()
{
	local order

	for order in fifo lifo random; do
		stress pass "cycle order=$order"
		holds '[.runs[0].rounds[].kept_allocations] | add > 0'
		stress pass "cycle order=$order count=150 threads=2"
		stress pass "cycle order=$order rounds=10"
	done
}

run_tests "${1:?name a test}"
