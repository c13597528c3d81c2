#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Usage: blind-spots.sh VERBS
#
# A process creates CQs under "track", and rxe leaks in each context and from each allocator, or
# does something healthy that looks like it. VERBS is what common/workloads/build prints.
#
# row: full track-blind-spots rxe patch=made-up-blind-spots timeout=2400 minutes=6 -- \
#	$(selftests/common/workloads/build)

# The tests are called by name, and jq expands what is in single quotes.
# shellcheck disable=SC2016,SC2317

# shellcheck source=selftests/common/lib.sh
. "${0%/*}/../../common/lib.sh"
# shellcheck source=selftests/common/track.sh
. "${0%/*}/../../common/track.sh"
# shellcheck source=selftests/common/blind-spots.sh
. "${0%/*}/../../common/blind-spots.sh"

verbs=${1:?name the output of workloads/build}

# leaks FUNCTION PLANT [N]
leaks()
{
	plant "${@:2}"
	tracked EUCLEAN settle=2 verbs_loop cq "${cqs:-4096}"
	blames "$1"
}

# passes PLANT [N]
passes()
{
	plant "$@"
	tracked pass '' verbs_loop cq 4096
	passed rdma_rxe
}

leak_in_a_verb()		{ leaks plant_leak leak; }
leak_in_a_tasklet()		{ leaks plant_leak tasklet; }
leak_in_a_thread()		{ leaks plant_leak thread; }
leak_in_an_interrupt()		{ leaks plant_leak interrupt; }
leak_in_late_work()		{ leaks plant_leak late-leak 1; }
leak_beside_an_exchange()	{ leaks plant_leak leak-beside-exchange; }
leak_of_bulk_slab()		{ leaks plant_create bulk-slab; }
leak_of_bulk_pages()		{ leaks plant_create bulk-pages; }
leak_of_split_pages()		{ leaks plant_create split; }
# The patch never frees the buffer, so this works once in a boot.
# With more CQs, its fourth doubling would be past what kmalloc() grants.
buffer_that_grows()		{ cqs=1024 leaks plant_create resize; }

exchange_passes()		{ passes exchange; }
cache_passes()			{ passes cache 256; }
large_cache_passes()		{ passes cache 50000; }
late_frees_pass()		{ passes late-free 3; }
very_late_frees_pass()		{ passes late-free 20; }

reference_to_a_vlan()
{
	needs_test_machine
	ip link add link dummy0 name vl0 type vlan id 7
	plant vlan-reference
	tracked EUCLEAN settle=2 verbs_loop cq 4096
	holds '[.findings[] | [.kind, .counter]] == [["reference", "upper_netdev"]]'
}

run_tests exchange_passes cache_passes large_cache_passes late_frees_pass very_late_frees_pass \
	leak_in_a_verb leak_in_a_tasklet leak_in_a_thread leak_in_an_interrupt leak_in_late_work \
	leak_beside_an_exchange leak_of_bulk_slab leak_of_bulk_pages leak_of_split_pages \
	reference_to_a_vlan buffer_that_grows
