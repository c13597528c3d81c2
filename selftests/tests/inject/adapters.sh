#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Usage: adapters.sh [VERBS]
#
# Injection fails the DMA mappings, the firmware commands and the start-up of an adapter's driver.
# VERBS is what common/workloads/build prints.
#
# row: full inject-mthca mthca tests=each_request_is_failed
# row: full inject-mlx4 mlx4 tests=each_request_is_failed,failed_cq_loses_mtt
# row: full inject-mlx4-mended mlx4 patch=healthy-mlx4-cq-mtt tests=failed_cqs_lose_nothing
# row: full inject-mlx5 mlx5 tests=each_request_is_failed
# row: full real-mlx5-srq-init-fallthrough mlx5 patch=mlx5-srq-init-fallthrough expect=crash \
#	tests=start_up_fault_is_found timeout=3600 minutes=30 -- $(selftests/common/workloads/build)

# The tests are called by name, and jq expands what is in single quotes.
# shellcheck disable=SC2016,SC2317

# shellcheck source=selftests/common/lib.sh
. "${0%/*}/../../common/lib.sh"
# shellcheck source=selftests/common/track.sh
. "${0%/*}/../../common/track.sh"

verbs=${1-}

each_request_is_failed()
{
	local request

	needs_test_machine
	stress pass 'cycle obj=cq cqe=4095 site=all force=1 settle=1 account=warnings'
	for request in allocation 'DMA mapping' 'firmware command'; do
		holds --arg request "$request" \
			'any(.runs[0].injection_sites[]; .request == $request and .failures > 0)'
	done
}

failed_cq_loses_mtt()
{
	stress pass 'cycle obj=cq inject=1 force=1 settle=1'
	holds '.runs[0].injection.spared | length > 0 and all(.known_fault == "failed-cq-loses-mtt")'
	stress EUCLEAN 'cycle obj=cq site=all force=1 settle=1'
	holds '.findings | map([.kind, .known_fault]) == [["icm", "failed-cq-loses-mtt"]]'
}

failed_cqs_lose_nothing()
{
	stress pass 'cycle obj=cq site=all force=1 settle=1'
}

reload_and_create_qp()
{
	modprobe -r mlx5_ib
	modprobe mlx5_ib && test -e "/sys/class/infiniband/$dev" && verbs_loop qp 1
}

# The first QP after a load makes two SRQs. If the second fails, the next QP oopses.
start_up_fault_is_found()
{
	local failed

	[[ $verbs ]] || skip "needs VERBS"
	begin_track 'until=verdict timeout=3400 settle=1 account=warnings inject=1 force=1 module=mlx5_core'
	while :; do
		failed=0
		reload_and_create_qp >/dev/null 2>&1 || failed=1
		send pass "mark failed=$failed format=json"
		[[ $(<"$report") != *'"settled": true'* ]] || break
	done
	observer_ends EUCLEAN
	holds 'any(.findings[]; .kind == "kernel-warning" and
		any(.injected.stack[]; test("^mlx5_ib_dev_res_srq_init")))'
}

run_tests each_request_is_failed start_up_fault_is_found
