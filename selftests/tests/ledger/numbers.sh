#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Usage: numbers.sh TEST...
#
# The ledger of object numbers. Tests that name a patch need it from bugs/.
#
# row: quick cycle-rxe rxe step=3 -- every_sort_is_counted
# row: quick mthca-leaks mthca step=2 patch=made-up-mthca-pd-numbers -- lost_pds_are_found
# row: full unknown-layout mthca step=2 patch=healthy-mthca-renamed -- \
#	unknown_allocator_is_not_read
# row: full numbers-mthca mthca timeout=900 patch=made-up-mthca-pd-numbers -- \
#	lost_pds_are_found_by_default
# row: full numbers-sorts-mthca mthca -- every_sort_is_counted neighbours_are_not_accused
# row: full numbers-mlx4 mlx4 -- every_sort_is_counted neighbours_are_not_accused
# row: full numbers-mlx5 mlx5 -- every_sort_is_counted neighbours_are_not_accused
# row: full numbers-mlx5-lost mlx5 patch=made-up-mlx5-pd-numbers -- \
#	lost_pds_are_found_by_default
# row: full icm-mlx5-vf mlx5 vf=1 -- every_sort_is_counted
# row: full numbers-siw siw -- every_sort_is_counted
# row: full numbers-rxe rxe patch=made-up-rxe-numbers -- unchecked_numbers_are_not_promised \
#	neighbours_are_not_accused every_lost_sort_is_found the_last_numbers_are_spared \
#	lost_indexes_are_found number_lost_by_a_refused_create_is_found

# The tests are called by name, and jq expands what is in single quotes.
# shellcheck disable=SC2016,SC2317

# shellcheck source=selftests/common/lib.sh
. "${0%/*}/../../common/lib.sh"
# shellcheck source=selftests/common/hca.sh
. "${0%/*}/../../common/hca.sh"

# A run says so if the allocator was not seen to count its objects.
every_sort_is_counted()
{
	local sort

	for sort in pd cq qp srq mr ah; do
		case $RDMASTRESS_HCA/$sort in mthca/mr | siw/ah) continue ;; esac
		stress pass "cycle obj=$sort count=50 rounds=4 account=numbers"
		holds '.runs[0] | .ledgers.numbers == "on" and
		       .rounds[-1].numbers == .rounds[0].numbers and
		       (.notes // [] | map(select(test("not checked"))) == [])'
	done
}

neighbours_are_not_accused()
{
	local mode consumer

	for mode in keep drop; do
		rm -f "$tmp/consumer-qps"
		python3 -B "$selftests/common/create-qps.py" "$dev" $mode 50 >"$tmp/consumer-qps" &
		consumer=$!
		trap 'kill $consumer' EXIT
		await 60 test -s "$tmp/consumer-qps"
		# A reading may fall inside the other consumer's create, and a run with a fixed number of
		# rounds cannot add a round to make up for it.
		stress pass 'cycle obj=qp count=100 rounds=8 account=numbers settle=1' 2>/dev/null ||
			holds '.verdict == "inconclusive"'
		holds '.findings == [] and .runs[0].rounds[-1].numbers <= 1'
		trap - EXIT
		kill $consumer
		wait $consumer || true
	done
}

# With made-up-mthca-pd-numbers.patch or made-up-mlx5-pd-numbers.patch.
lost_pds_are_found()
{
	stress EUCLEAN 'cycle obj=pd count=2100 rounds=3 settle=1 account=numbers'
	holds '.findings | length == 1 and (.[0] | .counter == "pd_numbers" and .lost == 6300)'
}

lost_pds_are_found_by_default()
{
	stress EUCLEAN 'cycle obj=pd'
	holds '[.findings[] | select(.kind == "numbers")] | length == 1 and (.[0] |
	       .counter == "pd_numbers" and .per_object == 1 and .lost == 12288 and
	       .lost <= .free_before / 2)'
}

lose()
{
	set_switch /sys/module/rdma_rxe/parameters/lose made-up-rxe-numbers "$1" 0
}

every_lost_sort_is_found()
{
	local sort
	local -A types=([pd]=1 [ah]=2 [srq]=3 [qp]=4 [mr]=6)

	for sort in "${!types[@]}"; do
		lose "${types[$sort]}"
		stress EUCLEAN "cycle obj=$sort count=400 rounds=12 settle=1 account=numbers"
		holds --arg key "${sort}_numbers" \
			'.findings | length == 1 and (.[0] | .counter == $key and .per_object == 1)'
	done
}

# rxe hands out its indexes cyclically, so they climb whether or not they are lost.
lost_indexes_are_found()
{
	lose 101
	stress EUCLEAN 'cycle obj=pd settle=1 account=numbers'
	holds '.findings | length == 1 and (.[0] | .counter == "pd_numbers" and .lost == 12288)'
}

# rxe has 32,767 AHs, and the core's counts do not show what the runs before have lost.
the_last_numbers_are_spared()
{
	local keys

	lose 2
	for keys in '' count=1; do
		stress EUCLEAN "cycle obj=ah settle=1 account=numbers $keys"
		holds '.findings | length == 1 and (.[0] | .lost <= .free_before / 2)'
	done
	stress ENODATA 'cycle obj=ah count=2500 rounds=100 settle=1 account=numbers'
	holds '.runs[0] | (.rounds | length == 1) and any(.reason, .notes[]; test("smaller count="))'
}

# irdma does this when it refuses an SRQ for its depth.
number_lost_by_a_refused_create_is_found()
{
	stress pass 'check only=bad-srq'
	lose 200
	stress EUCLEAN 'check only=bad-srq settle=1'
	holds '.findings | length == 1 and (.[0] | .kind == "numbers" and .counter == "srq_numbers")'
}

unchecked_numbers_are_not_promised()
{
	lose 0
	stress pass 'cycle obj=cq count=50 rounds=4'
	holds '.runs[0] | (has("finds_one_leak_in") | not) and any(.notes[]; test("^CQ numbers were not checked"))'
	stress pass 'cycle obj=pd count=50 rounds=4'
	holds '.runs[0].finds_one_leak_in == 150'
}

# With healthy-mthca-renamed.patch.
unknown_allocator_is_not_read()
{
	stress pass 'cycle obj=srq count=10 rounds=4 account=memory,numbers'
	holds '.runs[0] | any(.notes[]; test("^SRQ numbers were not checked: the BTF of ib_mthca has no"))'
}

run_tests "$@"
