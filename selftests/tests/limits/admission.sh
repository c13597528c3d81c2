#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Usage: admission.sh [TEST]...
#
# What a command may create, given its budget, the device and its other consumers.
# The tests that run by default are for rxe.
#
# row: quick limits-rxe rxe step=3
# row: quick limits-mlx5 mlx5 step=2 -- the_shared_cq_is_budgeted
# row: full admit-rxe rxe -- a_count_yields_to_a_new_consumer
# row: full admit-siw siw -- exhaustion_goes_by_the_measured_cost \
#	the_budget_goes_by_the_measured_cost
# row: full admit-mthca mthca patch=healthy-mthca-contiguous-cq -- \
#	the_default_count_is_a_share_of_what_is_free a_cycle_backs_off_at_a_refusal \
#	a_healthy_shortfall_passes a_contiguous_queue_bounds_the_search
# row: full admit-doorbells mthca patch=mthca-doorbell-slots -- \
#	capacity_that_was_lost_earlier_is_found

# The tests are called by name, and jq expands what is in single quotes.
# shellcheck disable=SC2016,SC2317

# shellcheck source=selftests/common/lib.sh
. "${0%/*}/../../common/lib.sh"
# shellcheck source=selftests/common/hca.sh
. "${0%/*}/../../common/hca.sh"

# prepare_consumer PDS: start a process that allocates so many PDs at start_consumer, and keeps
# them until the test ends.
prepare_consumer()
{
	needs_test_machine
	python3 -B "$selftests/common/alloc-pds.py" "$dev" "$1" >"$tmp/consumer" &
	consumer=$!
	trap 'kill $consumer; wait $consumer || true' EXIT
	await 60 grep -q waiting "$tmp/consumer"
}

start_consumer()
{
	kill -USR1 "$consumer"
	await 120 grep -q holding "$tmp/consumer"
}

a_page_list_that_would_warn_needs_force()
{
	local command

	needs_test_machine
	sysctl -q kernel.panic_on_warn=1
	trap 'sysctl -q kernel.panic_on_warn=0' EXIT
	for command in 'cycle obj=mr' 'cycle obj=all' limits 'limits count=max'; do
		stress EPERM "$command pages=262145"
		holds '.runs == [] and (.errors[0].message | test("force=1"))'
	done
	stress pass 'cycle obj=mr pages=262144 count=1 rounds=1 account=none'
}

a_consumer_ends_the_exemption()
{
	local command

	prepare_consumer 1
	start_consumer
	for command in 'limits obj=ah count=max' 'cycle obj=ah count=20000' overrun \
		'bw tx_depth=300 rx_depth=300 cqe=300'; do
		stress EPERM "$command"
		says "$dev has other consumers; add force=1"
	done
	stress pass 'cycle obj=ah count=20000 rounds=1 account=none force=1'
}

check_leaves_an_rping_loop_alone()
{
	needs_test_machine
	rping -s -P -a 192.0.2.1 -p 7471 >/dev/null 2>&1 &
	server=$!
	trap 'rm -f "$tmp/go-on"; kill $server; wait' EXIT
	await 60 rping -c -a 192.0.2.1 -p 7471 -C 1
	: >"$tmp/go-on"
	while [[ -e $tmp/go-on ]]; do
		rping -c -a 192.0.2.1 -p 7471 -C 1 >/dev/null 2>&1 || exit
	done &
	stress pass 'check only=queries,exhaust account=restrack'
	holds '.runs[1:] | length == 6 and all(.verdict == "skip" and (.reason | test("other consumers")))'
	rm "$tmp/go-on"
	wait $! || fail "a connect of rping failed"
}

a_count_yields_to_a_new_consumer()
{
	prepare_consumer 1
	start 'limits obj=qp count=max account=none'
	# The run's own objects are no reason to ask for force=1.
	stress EBUSY overrun
	start_consumer
	ends EPERM
	holds '.runs[0].reason | test("now has other consumers")'
}

the_budget_goes_by_the_measured_cost()
{
	local count

	needs_test_machine
	stress pass 'limits obj=qp count=max mem=8m'
	holds '.runs[0] | .budget_sample.bytes_per_object / .object_cost.bytes | . > 0.9 and . < 1.1'
	holds '.runs[0] | .count.first * .estimated_bytes > .memory_budget and
		.count.first * .object_cost.bytes < .memory_budget'
	count=$(jq '.runs[0].count.first' "$report")

	stress pass "cycle obj=qp send_wr=1 recv_wr=1 count=$((count * 9 / 10)) mem=8m rounds=1 account=none"
	stress E2BIG 'cycle cqe=32767 count=64 mem=16m account=none'
	holds '.errors[0].message | test("at most [0-9]+ would fit")'
	holds '.runs[0] | .budget_sample.objects < 4 and (has("rounds") | not)'
}

a_small_round_takes_no_sample()
{
	stress pass 'cycle rounds=1 account=none'
	holds '.runs[0] | .rounds[0].created == 4096 and (has("budget_sample") | not)'
}

the_default_qps_fit_the_measured_cost()
{
	needs_test_machine
	stress pass 'pingpong mem=4m rounds=1 account=none'
	holds '.runs[0] | .budget_sample.bytes_per_object as $qp |
		.command | capture("qps=(?<qps>[0-9]+)").qps | tonumber | . > 8 and . * 2 * $qp < 4194304'
}

connections_are_counted_with_their_sizes()
{
	stress pass 'limits obj=conn send_wr=1024 count=max mem=8m account=memory'
	holds '.runs[0] | .count.first > 1 and .count.first == .count.again and
		.object_cost.bytes > 2 * 1024 * 64'
}

the_shared_cq_is_budgeted()
{
	local object

	for object in qp conn; do
		stress E2BIG "cycle obj=$object cqe=4194303 count=1 mem=2m"
		holds '.runs == []'
	done
}

# On siw. By their estimate, its QPs would take over 2.5 GiB, where they take about 1 GiB.
exhaustion_goes_by_the_measured_cost()
{
	stress EOPNOTSUPP 'check only=exhaust-qp mem=900m'
	holds '.runs[0].reason | test("over the memory budget")'
	# A slow machine skips it for the time that it would take.
	stress pass 'check only=queries,exhaust-qp mem=1450m'
	holds '.runs[1] | .budget_sample.objects == 64 and
		(.verdict == "pass" or (.reason | test("would take over")))'
}

# The rest are for mthca.
the_default_count_is_a_share_of_what_is_free()
{
	prepare_consumer 30000
	start_consumer
	stress pass 'cycle obj=pd rounds=4 account=none'
	holds '.runs[0].rounds | all(.created > 400 and .created < 1382)'
	stress EPERM 'cycle obj=pd count=2000'
	says 'over half of the 27[0-9]{2} that are free'
	kill -0 "$consumer" || fail "a create of the other consumer failed"
}

a_cycle_backs_off_at_a_refusal()
{
	fault limit "$("$hcactl" stat | jq '.held + 64')"
	stress ENODATA 'cycle obj=qp'
	holds '.runs[0] | (.rounds | length == 1) and .refusal.ran_out == "firmware" and
		(.reason | test("so as not to starve"))'
	stress ENODATA 'cycle obj=qp rounds=3 force=1 account=none'
	holds '.runs[0].rounds | length == 3'
}

# With bugs/healthy-mthca-contiguous-cq.patch.
a_contiguous_queue_bounds_the_search()
{
	mark_log
	stress pass 'check only=limits'
	holds '.runs[0].limits[0] | [.field, .largest, .bound] == ["cqe", 32767, "contiguous"]'
	holds '.runs[0].limits | all(.advertised == null or .largest <= .advertised) and
		any(.bound == "advertised")'
	stress pass 'check only=limits force=1'
	stress EPERM 'cycle cqe=60000 count=1'
	stress EPERM 'limits cqe=60000'
	not_logged WARNING
	stress EUCLEAN 'limits cqe=60000 force=1'
	holds 'any(.findings[]; .kind == "kernel-warning")'
}

# Its doorbell records end at a quarter of the CQs that it advertises.
a_healthy_shortfall_passes()
{
	stress pass 'limits obj=cq count=max force=1'
	holds '.runs[0].count | .bound == "refused" and .first < .advertised / 2'
}

# With bugs/mthca-doorbell-slots.patch.
capacity_that_was_lost_earlier_is_found()
{
	rebind
	stress EUCLEAN 'cycle rounds=10'
	stress EUCLEAN 'limits obj=cq count=max force=1'
	holds '.findings | length == 1 and (.[0] | [.kind, .now, .advertised, .held_by_others] ==
		["capacity", 506, 65280, 2])'
	stress ENODATA 'limits obj=cq count=max force=1 account=none'
	holds '.runs[0].reason | test("only 506 of the 65280.*cannot be told")'
}

(($# > 0)) || set -- a_page_list_that_would_warn_needs_force a_consumer_ends_the_exemption \
	check_leaves_an_rping_loop_alone the_budget_goes_by_the_measured_cost \
	a_small_round_takes_no_sample the_default_qps_fit_the_measured_cost \
	connections_are_counted_with_their_sizes
run_tests "$@"
