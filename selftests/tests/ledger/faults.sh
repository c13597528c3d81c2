#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Each detector firing and staying quiet, on rxe with bugs/made-up-faults.patch.
#
# row: quick faults rxe patch=made-up-faults timeout=900 minutes=10
# row: quick oops rxe patch=made-up-faults tests=dead_worker expect=crash
# row: full delayed-twice rxe patch=made-up-faults tests=leak_in_a_chain_of_delayed_work
# row: full faults-slow rxe patch=made-up-faults minutes=2 tests=leak_among_late_frees,spinning_destroy
# row: full hung-detach rxe patch=made-up-faults tests=hung_detach_is_inconclusive

# The tests are called by name, and jq expands what is in single quotes.
# shellcheck disable=SC2016,SC2317

# shellcheck source=selftests/common/lib.sh
. "${0%/*}/../../common/lib.sh"

parameters=/sys/module/rdma_rxe/parameters

plant()
{
	[[ -e $parameters/fault ]] || skip "needs bugs/made-up-faults.patch"
	echo "$1" >$parameters/fault
}

# leaks FAULT: require that the fault is found. Nothing here frees late.
leaks()
{
	plant "$1"
	stress EUCLEAN 'cycle settle=1'
}

module_is_pinned()
{
	exits 1 rmmod rdmastress
	says 'in use'
}

no_fault_is_quiet()
{
	plant none
	stress pass cycle
}

untraced_frees_are_seen()
{
	plant frees
	stress pass cycle
	holds '[.runs[0].rounds[1:-1][].kept_allocations] | add == 0'
}

late_frees_are_no_leak()
{
	plant late
	stress pass cycle
}

ring_of_buffers_is_no_leak()
{
	plant ring
	stress pass 'cycle settle=1'
	holds '[.runs[0].rounds[].kept_allocations] | add >= 6000'
	# The ring is full now, and a short run replaces only buffers from before it began.
	stress pass 'cycle count=100 rounds=8 settle=1'
	holds '.runs[0].rounds | all(.kept_allocations >= 100)'
	holds 'any(.runs[0].notes[]; test("fault_healthy_ring.*taken for a ring"))'
}

drained_pool_is_no_ring()
{
	echo 1 >$parameters/fill_pool
	leaks pool
	finds memory fault_drain_pool
}

leak_among_late_frees()
{
	plant late-and-rare
	stress EUCLEAN 'cycle settle=3'
	finds memory fault_late_and_rare
	holds '.findings[0].allocations_per_round | . >= 4 and . < 4.5'
}

vmalloc_leak()
{
	leaks vmalloc
	finds memory fault_create
	# The area is counted once, with a little for its records.
	holds '.findings[0] | .allocator == "vmalloc" and (.bytes_per_object | . >= 256 and . < 260)'
	stress EUCLEAN 'cycle count=512 rounds=12 settle=1'
	holds '.runs[0].rounds | all(.kept_bytes < 260 * 512)'
}

page_leak()
{
	leaks pages
	finds memory fault_create
	holds '.findings[0] | .allocator == "pages" and .bytes_per_object == 128'
}

percpu_leak()
{
	leaks percpu
	finds memory fault_create
	holds '.findings[0] | .allocator == "percpu" and .allocations_per_object == 1'
}

delayed_work_leak()
{
	leaks delayed
	finds memory fault_in_delayed_work
	holds '.findings[0].bytes_per_object | . > 95 and . < 97'
}

# Too slow for the quick tier.
leak_in_a_chain_of_delayed_work()
{
	leaks delayed-twice
	finds memory fault_in_delayed_work
}

lost_events_are_inconclusive()
{
	plant flood
	stress ENODATA 'cycle count=512 rounds=1 settle=4'
	holds '.verdict == "inconclusive" and (.runs[0].reason | test("events were lost"))'
}

reference_leaks()
{
	local counter

	for counter in device kobject module; do
		leaks $counter
		holds --arg counter $counter '[.findings[] | [.kind, .counter, .per_round]] ==
			[["reference", $counter, 64]]'
	done
}

# The initial namespace has no count to leak, so the device gets another.
namespace_reference_leak()
{
	local dev=rxe9

	needs_test_machine
	ip netns add other
	ip -n other link add dummy9 up type dummy
	ip netns exec other rdma link add $dev type rxe netdev dummy9
	trap 'ip netns exec other rdma link delete rxe9' EXIT
	plant none
	stress pass cycle
	leaks namespace
	holds '[.findings[] | [.kind, .counter, .per_round]] == [["reference", "net_namespace", 64]]'
}

restrack_leak()
{
	leaks restrack
	holds 'any(.findings[]; .kind == "reference" and .counter == "pd" and .per_round == 64)'
	holds 'any(.findings[]; .kind == "memory" and any(.stack[]; startswith("fault_create")))'
}

ledger_that_is_off_finds_nothing()
{
	plant module
	stress pass 'cycle account=memory,warnings'
	holds '.runs[0].ledgers | .memory == "on" and (.references | startswith("off"))'
}

falling_capacity()
{
	leaks capacity
	holds '.findings | length == 1'
	holds '.findings[0] | .kind == "capacity" and .from == 4096 and .round == 3 and .now < .to'
	holds '.findings[0].summary | test("ENOMEM.*not host memory")'
}

steady_shortage_is_inconclusive()
{
	plant scarce
	stress ENODATA cycle
	holds '.runs[0].reason | test("only [0-9]{2,3} of 4096")'
}

warning_elsewhere_is_inconclusive()
{
	plant none
	start 'cycle rounds=40'
	echo 1 >$parameters/warn_elsewhere
	ends ENODATA
	holds '.runs[0].reason | test("warned at (vunmap|remove_vm_area)")'
}

warning_in_the_driver()
{
	leaks warn
	finds kernel-warning fault_create
}

# With a budget this small, the objects' cost is measured first. No ledger is on, so only that
# measurement can see the warning.
warning_in_a_sample()
{
	plant warn
	stress EUCLEAN 'cycle mem=1m rounds=1 account=none'
	finds kernel-warning fault_create
	holds '.runs[0].budget_sample.objects > 1'
}

bug_that_is_only_logged()
{
	leaks message
	finds kernel-warning fault_create
}

taint_without_a_message()
{
	leaks taint
	holds '[.findings[] | [.kind, .taint]] == [["kernel-warning", "TAINT_BAD_PAGE"]]'
	# The kernel already has this taint, so a second run does not report it.
	stress pass cycle
}

slow_destroy()
{
	leaks slow
	finds stall fault_destroy
	holds '.findings[0] | .destroy and .seconds >= 5'
	stress pass cycle
}

# A create is refused after 6 s, and the next destroy takes half a second.
slow_create_is_no_slow_destroy()
{
	plant slow-refusal
	stress ENODATA 'cycle count=16 settle=1'
	holds '.findings == [] and (.runs[0].reason | test("only 7 of 16"))'
}

# The stall comes after the run was stopped, so its errno does not show it.
torture_notices_a_finding()
{
	plant slow
	exits 1 env RDMASTRESS_TESTS=stopped "$selftests/tests/module/torture.sh" stopped
	says 'obj=qp .*: Interrupted|obj=qp .*canceled'
	says 'a healthy driver was blamed'
}

spinning_destroy()
{
	leaks spin
	holds '[.findings[] | [.kind, .destroy, .seconds >= 20]] == [["stall", true, true]]'
}

# Detaching a probe waits for every task on the machine to sleep once.
spin_elsewhere()
{
	plant none
	timeout "$1" sh -c "echo 1 >$parameters/spin_elsewhere" &
}

slow_detach_is_no_stall()
{
	local began=$SECONDS

	spin_elsewhere 16
	stress pass 'watch timeout=5'
	((SECONDS - began >= 15)) || fail "the watch did not have to wait"
}

# Too slow for the quick tier.
hung_detach_is_inconclusive()
{
	spin_elsewhere 200
	stress ENODATA 'watch timeout=5'
	kill $!
	holds '.findings == [] and (.runs[0].reason | test("outside any verb, in .*rcu"))'
	await 30 can_run
}

can_run()
{
	stress pass 'cycle count=16 rounds=4' 2>/dev/null
}

hung_verb_releases_the_writer()
{
	plant hang
	stress EUCLEAN 'cycle timeout=1'
	finds stall fault_create
	holds 'any(.runs[0].notes[]; test("reboot"))'
	no_probe_is_attached

	stress EBUSY cycle
	says 'until it returns'
	send pass devices
	module_is_pinned

	plant none
	await 30 can_run
	rmmod rdmastress
	insmod "$RDMASTRESS_KO"
}

# This pins the module until a reboot, like restrack_leak, so they come last.
failed_destroy()
{
	leaks busy
	holds 'any(.findings[]; .kind == "conformance" and .errno == "EBUSY" and .failed == 4096)'
	module_is_pinned
}

# This kills the worker and taints the guest, so it has a row of its own.
dead_worker()
{
	leaks oops
	holds 'any(.findings[]; .kind == "stall" and (.summary | test("died")))'
	holds 'any(.findings[]; .kind == "kernel-warning" and .oops and
		(.stack[0] | startswith("fault_create")))'
	stress EBUSY cycle
	says 'a reboot is needed'
	module_is_pinned
}

run_tests no_fault_is_quiet untraced_frees_are_seen late_frees_are_no_leak \
	ring_of_buffers_is_no_leak drained_pool_is_no_ring vmalloc_leak page_leak percpu_leak \
	delayed_work_leak lost_events_are_inconclusive reference_leaks namespace_reference_leak \
	ledger_that_is_off_finds_nothing falling_capacity steady_shortage_is_inconclusive \
	warning_elsewhere_is_inconclusive warning_in_the_driver warning_in_a_sample \
	bug_that_is_only_logged taint_without_a_message slow_destroy \
	slow_create_is_no_slow_destroy torture_notices_a_finding \
	slow_detach_is_no_stall hung_verb_releases_the_writer failed_destroy restrack_leak
