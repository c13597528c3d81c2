#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Usage: planted.sh VERBS
#
# Leaks that only another consumer's work shows. VERBS is what common/workloads/build prints.
#
# row: full track-planted rxe patch=made-up-user-umem-leak patch=made-up-nvme-ring-leak \
#	timeout=1200 minutes=3 -- $(selftests/common/workloads/build)

# The tests are called by name, and jq expands what is in single quotes.
# shellcheck disable=SC2016,SC2317

# shellcheck source=selftests/common/lib.sh
. "${0%/*}/../../common/lib.sh"
# shellcheck source=selftests/common/memory.sh
. "${0%/*}/../../common/memory.sh"
# shellcheck source=selftests/common/track.sh
. "${0%/*}/../../common/track.sh"

verbs=${1:?name the output of workloads/build}

other_objects_pass()
{
	tracked pass settle=2 verbs_loop cq,qp 64
	passed rdma_rxe
}

user_mr_keeps_its_pages()
{
	tracked EUCLEAN settle=2 verbs_loop mr 256
	holds 'any(.findings[]; .allocator == "pinned")'
	holds 'all(.findings[]; .kind == "memory" and (.function | test("ib_umem_get")) and
		any(.stack[]; test("^rxe_mr_init_user[+.]")))'
}

# Another tracer's return probe replaces the address by which a pin is known to be the core's.
pins_are_seen_under_another_probe()
{
	begin_track "until=verdict timeout=$track_timeout settle=2"
	echo 'r:other pin_user_pages_fast' >$tracing/kprobe_events
	echo 1 >$tracing/events/kprobes/other/enable
	repeat verbs_loop mr 256
	echo 0 >$tracing/events/kprobes/other/enable
	: >$tracing/kprobe_events
	observer_ends EUCLEAN
	holds 'any(.findings[]; .allocator == "pinned")'
}

# nvme_rdma_alloc_ring is inlined into the handler of the CM's events.
nvme_keeps_its_rings()
{
	start_nvme_target
	tracked EUCLEAN settle=2 nvme_reconnect
	stop_nvme_target
	holds 'all(.findings[]; [.kind, .allocator, .function] == ["memory", "slab", "nvme_rdma_cm_handler"])'
}

run_tests other_objects_pass user_mr_keeps_its_pages pins_are_seen_under_another_probe \
	nvme_keeps_its_rings
