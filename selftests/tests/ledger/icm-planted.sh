#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Usage: icm-planted.sh TEST..., on a firmware model, with the matching patch
# from bugs/.
#
# row: quick doorbells mthca patch=mthca-doorbell-slots minutes=3 -- one_at_a_time \
#	doorbells_run_out a_decayed_driver_is_diagnosed
# row: quick mthca-leaks mthca patch=made-up-mthca-leaks minutes=1 -- dma_leak table_leak
# row: full doorbells-more mthca patch=mthca-doorbell-slots -- one_at_a_time_by_default \
#	doorbells_stay_short drift_alone_is_inconclusive drift_shows_in_an_unfinished_run
# row: full mlx4-leaks mlx4 patch=made-up-mlx4-leaks -- round_robin_hides_no_lost_number \
#	table_leak_by_default
# row: full unknown-layout mthca patch=healthy-mthca-renamed -- unknown_layout_is_not_read
# row: full numbers-mthca mthca step=2 patch=made-up-mthca-srq-entries -- lost_entries_are_found

# The tests are called by name, and jq expands what is in single quotes.
# shellcheck disable=SC2016,SC2317

# shellcheck source=selftests/common/lib.sh
. "${0%/*}/../../common/lib.sh"
# shellcheck source=selftests/common/hca.sh
. "${0%/*}/../../common/hca.sh"

one_at_a_time()
{
	stress pass 'cycle count=1 rounds=500'
}

one_at_a_time_by_default()
{
	stress pass 'cycle count=1'
}

doorbells_run_out()
{
	"$hcactl" mark
	send EUCLEAN '1 format=json'
	agrees
	holds '.runs[0].rounds | map([.created, .icm_mapped, .icm_unmapped, .icm_held, .new_addresses]) ==
	       [[4096, 208, 201, 7, 19]] + [range(4) | [4096, 201, 201, 7, 9]] + [[4090, 200, 200, 7, 8]]'
	holds '.findings | length == 1 and (.[0] | .kind == "capacity" and
	       [.from, .to, .round, .ran_out] == [4096, 4090, 6, "icm-address-space"] and
	       (.summary | test("address space ran out, and not memory.* 9 new addresses a round.* net of 0")))'
}

# This follows doorbells_run_out, and sees none of the rounds that led up to it.
a_decayed_driver_is_diagnosed()
{
	local command

	for command in cycle 'limits obj=cq count=max force=1 mem=64m'; do
		stress EUCLEAN "$command"
		holds '.findings | length == 1 and (.[0] | .kind == "capacity" and .now < 512 and
		       .ran_out == "icm-address-space" and .unused_doorbell_pages > 40)'
	done
}

doorbells_stay_short()
{
	rebind
	stress EUCLEAN 'cycle rounds=10'
	holds '.findings | length == 1 and
	       (.[0] | [.from, .to, .now, .ran_out] == [4096, 4090, 506, "icm-address-space"])'
}

drift_alone_is_inconclusive()
{
	rebind
	stress ENODATA 'cycle count=1100 rounds=3'
	holds '.findings == [] and (.runs[0].reason | test("still moving to new ICM addresses"))'
}

drift_shows_in_an_unfinished_run()
{
	rebind
	start 'cycle count=1100 rounds=12'
	await 60 grep -qE 'running: round ([4-9]|1[0-2])' "$node"
	echo stop >"$node"
	ends EINTR
	holds '.findings == [] and any(.runs[0].notes[]; test("ICM addresses drifted"))'
}

dma_leak()
{
	stress EUCLEAN 'cycle obj=srq count=600 rounds=8 settle=1'
	finds dma mthca_alloc_srq
	holds '.findings[0] | .allocations_per_object == 1 and .bytes_per_object == 8'
	stress pass 'cycle obj=qp count=100 rounds=4'
}

table_leak()
{
	"$hcactl" mark
	stress EUCLEAN 'cycle obj=qp type=uc count=1024 rounds=5 settle=1'
	agrees
	holds '[.findings[] | select(.kind == "icm")] | length == 1 and
	       (.[0] | .counter == "icm_held" and .per_round >= 64)'
}

table_leak_by_default()
{
	stress EUCLEAN 'cycle obj=qp type=uc settle=1'
	holds 'any(.findings[]; .kind == "icm" and .counter == "icm_held")'
}

# The same numbers are used in every round, so the pages do not grow.
lost_entries_are_found()
{
	stress EUCLEAN 'cycle obj=srq count=600 rounds=8 settle=1'
	holds '.findings | length == 1 and (.[0] | .counter == "icm_entries" and .per_object == 1)'
	holds '.runs[0].rounds | first.icm_held == last.icm_held'
}

round_robin_hides_no_lost_number()
{
	stress EUCLEAN 'cycle obj=qp type=ud count=600 rounds=8 settle=1'
	holds '.findings | length == 1 and (.[0] | .counter == "qp_numbers" and .per_object == 1)'
}

unknown_layout_is_not_read()
{
	stress ENODATA 'cycle count=10 rounds=2'
	holds '.runs[0] | .ledgers.icm == "off: the BTF of ib_mthca has no mthca_icm_chunk.nsg" and
	       (has("icm") | not)'
}

run_tests "$@"
