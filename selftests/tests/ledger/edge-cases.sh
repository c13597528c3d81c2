#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Usage: edge-cases.sh [more]
#
# Healthy things that look like leaks, and faults that look healthy, on rxe with
# bugs/made-up-blind-spots.patch.
#
# row: quick edge-cases rxe patch=made-up-blind-spots timeout=900 minutes=2
# row: full edge-cases-more rxe patch=made-up-blind-spots timeout=1800 -- more

# The tests are called by name, and jq expands what is in single quotes.
# shellcheck disable=SC2016,SC2317

# shellcheck source=selftests/common/lib.sh
. "${0%/*}/../../common/lib.sh"
# shellcheck source=selftests/common/blind-spots.sh
. "${0%/*}/../../common/blind-spots.sh"

tracing=/sys/kernel/tracing

cache_passes_short_intervals()
{
	plant cache 256
	stress pass 'check only=bad-cq settle=1'
	holds '.runs[0].rounds[0].last_round > 30'
	# The cache is full now, so the next run only replaces its entries.
	stress pass 'check only=bad-cq settle=1'
	holds '.runs[0].rounds | length == 4'
}

large_cache_passes()
{
	plant cache 50000
	stress pass 'cycle settle=1'
}

cache_passes_traffic()
{
	plant cache 256
	stress pass 'pingpong qps=4 settle=1'
	plant cache 64
	stress pass 'bw size=64 iters=10 settle=1'
}

leak_is_found_in_short_intervals()
{
	plant leak
	stress EUCLEAN 'check only=bad-cq settle=1'
	finds memory plant_leak
	holds '.findings[0].bytes_lost > 64 * 4096'
}

leak_in_one_trial_with_traffic_is_found()
{
	plant leak
	stress EUCLEAN 'check only=flush settle=1'
	finds memory plant_leak
}

# leaks_in PLANT FUNCTION BYTES: require that leak from a cycle, of about BYTES for each CQ.
leaks_in()
{
	plant "$1"
	stress EUCLEAN 'cycle settle=1'
	finds memory "$2"
	holds --arg function "$2" --argjson bytes "$3" \
		'.findings[0] | .function == $function and (.bytes_per_object / $bytes | . > 0.9 and . < 1.1)'
}

leak_in_an_interrupt_is_found()
{
	leaks_in interrupt plant_leak 64
}

leaks_in_a_tasklet_and_a_thread_are_found()
{
	leaks_in tasklet plant_leak 64
	leaks_in thread plant_leak 64
}

leaks_in_bulk_are_found()
{
	leaks_in bulk-slab plant_create 64
	leaks_in bulk-pages plant_create 1024
}

leak_of_a_split_block_is_found()
{
	leaks_in split plant_create 512
}

# The patch never shrinks its buffer, so this works once in a boot. The buffer doubles, and so
# gains about twice the 64 bytes that each CQ needs.
buffer_that_grows_is_found()
{
	leaks_in resize plant_create 120
	holds '.findings[0].summary | test("reallocated ever larger")'
}

unproved_growth_is_inconclusive()
{
	plant leak
	stress ENODATA 'cycle count=4 rounds=40 settle=1'
	holds '.findings == [] and (.runs[0].reason | test("plant_leak.*cache that is filling"))'
	holds '.runs[0] | has("finds_one_leak_in") | not'
}

late_frees_are_waited_for()
{
	local seconds=${1:-3}

	plant late-free "$seconds"
	stress pass 'cycle settle=1'
	# The last timer has been running since the last round's creates.
	holds --argjson late "$seconds" '.runs[0] | .queued_work_ms + .rounds[-1].ms > 900 * $late'
}

very_late_frees_are_waited_for()
{
	late_frees_are_waited_for 20
}

work_past_the_timeout_is_inconclusive()
{
	plant late-free 40
	stress ENODATA 'cycle count=1024 timeout=60 settle=1'
	holds '.findings == [] and any(.runs[0] | .reason, .notes[]; test("plant_late_fn.*is due only in"))'
}

leak_in_late_work_is_found()
{
	plant late-leak "${1:-1}"
	stress EUCLEAN 'cycle settle=1'
	finds memory plant_leak
}

leak_in_very_late_work_is_found()
{
	leak_in_late_work_is_found 5
}

timewait_is_no_leak()
{
	plant none
	stress pass 'pingpong qps=4 ack_timeout=22 rdma_cm=1'
}

# Another thread allocates what each destroy frees.
leak_is_not_taken_for_a_ring()
{
	local command="${1:-check only=bad-cq} settle=1"

	plant exchange
	stress pass "$command"
	plant leak-beside-exchange
	stress EUCLEAN "$command"
	finds memory plant_leak
}

quick_leak_is_not_taken_for_a_ring()
{
	leak_is_not_taken_for_a_ring cycle
	stress ENODATA 'cycle count=64 rounds=1 settle=1'
}

# At this rate it would take minutes to replace every buffer in the MAD layer's receive queue.
ring_passes_without_a_fill()
{
	plant none
	stress pass 'check only=bad-connects'
	holds '.runs[0] | (.rounds[0] | has("last_round") | not) and any(.notes[]; test("taken for a ring"))'
}

# Both tracers replace the return address of kfree(), which names its caller.
traced_kfree_is_no_leak()
{
	plant none
	trap 'echo nop >$tracing/current_tracer; echo >$tracing/set_ftrace_filter' EXIT
	echo kfree >$tracing/set_ftrace_filter
	echo function_graph >$tracing/current_tracer
	stress pass 'pingpong qps=4 settle=2 rdma_cm=1'
	echo nop >$tracing/current_tracer
	echo >$tracing/set_ftrace_filter

	trap 'echo 0 >$tracing/events/kprobes/enable; echo >$tracing/kprobe_events' EXIT
	echo 'r:freed kfree' >$tracing/kprobe_events
	echo 1 >$tracing/events/kprobes/enable
	stress pass 'pingpong qps=4 settle=2 rdma_cm=1'
}

own_memory_is_not_charged()
{
	plant none
	stress pass 'pingpong qps=2 size=1m passes=1 rounds=1'
}

sensitivity_is_true_or_absent()
{
	local command

	plant none
	stress pass cycle
	holds '.runs[0].finds_one_leak_in == 12288'
	for command in 'cycle account=memory' 'cycle account=none' 'cycle rounds=1' 'check only=bad-cq'; do
		stress pass "$command"
		holds '.runs[0] | has("finds_one_leak_in") | not'
	done
}

reference_to_a_vlan_is_found()
{
	local netdev

	needs_test_machine
	netdev=$(<"/sys/class/infiniband/$dev/parent")
	ip link add link "$netdev" name vl0 type vlan id 7
	plant none
	stress pass cycle
	plant vlan-reference
	stress EUCLEAN 'cycle settle=1'
	holds '[.findings[] | [.kind, .counter, .per_object]] == [["reference", "upper_netdev", 1]]'
	finds reference plant_create
	holds '.findings[0].function == "plant_create"'
}

sleeping_in_atomic_is_found()
{
	plant sleep-in-atomic
	# The second time, the kernel is tainted already.
	for _ in 1 2; do
		stress EUCLEAN cycle
		finds kernel-warning plant_create
	done
}

case ${1-} in
more)	run_tests leaks_in_a_tasklet_and_a_thread_are_found leaks_in_bulk_are_found \
		leak_of_a_split_block_is_found large_cache_passes cache_passes_traffic leak_in_one_trial_with_traffic_is_found \
		very_late_frees_are_waited_for leak_in_very_late_work_is_found timewait_is_no_leak \
		traced_kfree_is_no_leak quick_leak_is_not_taken_for_a_ring work_past_the_timeout_is_inconclusive ;;
*)	run_tests sensitivity_is_true_or_absent own_memory_is_not_charged ring_passes_without_a_fill \
		cache_passes_short_intervals \
		leak_is_found_in_short_intervals unproved_growth_is_inconclusive late_frees_are_waited_for \
		leak_in_late_work_is_found leak_is_not_taken_for_a_ring reference_to_a_vlan_is_found \
		leak_in_an_interrupt_is_found buffer_that_grows_is_found sleeping_in_atomic_is_found ;;
esac
