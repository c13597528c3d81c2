#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# What watch says of other consumers' refused verbs, of their queues' events and of their requests
# that fail.
#
# row: quick cycle-rxe rxe step=5 tests=locked_memory_fails_unless_the_process_goes_on
# row: full refused-verbs-rxe rxe
# row: full refused-verbs-siw siw
# row: full refused-verbs-mthca mthca
# row: full refused-verbs-decayed mthca patch=mthca-doorbell-slots -- decayed
# row: full refused-verbs-mlx4 mlx4
# row: full refused-verbs-mlx5 mlx5

# The tests are called by name, and jq expands what is in single quotes.
# shellcheck disable=SC2016,SC2317

# shellcheck source=selftests/common/lib.sh
. "${0%/*}/../../common/lib.sh"
# shellcheck source=selftests/common/hca.sh
. "${0%/*}/../../common/hca.sh"
# shellcheck source=selftests/common/watch.sh
. "${0%/*}/../../common/watch.sh"

hca=${RDMASTRESS_HCA-}
cgroup=/sys/fs/cgroup/rdmastress

# finds_refusal FILTER: require just one finding, which is the consumer's and meets FILTER.
finds_refusal()
{
	holds --argjson pid "$consumer" '.verdict == "fail" and (.findings | length == 1) and
		(.findings[0] | .kind == "limit" and .pid == $pid and (.granted_later | not) and '"$1)"
}

# refuse COMMAND: let the firmware refuse each such command until the test ends.
refuse()
{
	trap '"$hcactl" fault none; [[ -z ${consumer-} ]] || end_consumer' EXIT
	"$hcactl" fault refuse "$1" 1
}

locked_memory_fails_unless_the_process_goes_on()
{
	start_consumer
	begin_watch
	consume open 'memlock 256' 'mr 64'
	answers ENOMEM 'mr 1024'
	consume 'mr 16'
	end_consumer
	start_consumer
	consume open rename 'memlock 128' 'mr 64'
	answers ENOMEM 'mr 512'
	answers ENOMEM 'mr 512'
	await 10 logged 'refused: process "\\nok 9 .* ENOMEM from reg_mr with length=524288: .*ulimit -l'
	stop_watch
	finds_refusal '.verb == "reg_mr" and .errno == "ENOMEM" and .cause == "locked-memory" and
		.count == 2 and .sizes.length == 524288 and .locked_limit == 131072 and
		.pinned_bytes >= 65536 and .needed_bytes == 524288 and (.owner | startswith("\"\nok 9"))'
	holds '[.runs[0].refusals[] | select(.cause == "locked-memory") | .granted_later] == [true, false]'
}

# UCX #8229: a CQ of 4,096 gets ENOMEM under "ulimit -l 64".
cq_is_refused_for_locked_memory()
{
	start_consumer
	begin_watch
	consume open 'memlock 64'
	answers ENOMEM 'cq 4096'
	stop_watch
	finds_refusal '.verb == "create_cq" and .cause == "locked-memory" and .sizes.cqe >= 4096 and
		.locked_limit == 65536 and .pinned_bytes < 65536 and .needed_bytes >= 4096 * 32 and
		(.summary | test("the limit is 64.0 KiB, it has pinned"))'
}

same_cq_under_a_higher_limit_passes()
{
	start_consumer
	begin_watch
	consume open 'memlock 4096' 'cq 4096' 'qps 2 16 16'
	stop_watch
	holds '.findings == [] and [.runs[0].refusals[] | select(.cause == "locked-memory")] == []'
}

# UCX #8336: creates fail with many ranks on a node.
ranks_use_up_the_doorbell_pages()
{
	start_consumer
	consume open open open
	begin_watch
	refuse ALLOC_UAR
	for _ in 1 2; do
		printf '%s\n' open 'cq 16' | "$selftests/common/consumer.py" "$dev" | grep ^E
	done
	await 10 logged 'refused: .*doorbell pages'
	stop_watch
	holds --argjson pid "$consumer" '.findings | length == 1 and (.[0] | .kind == "limit" and
		.cause == "doorbell-pages" and .errno == "ENOMEM" and .owners == 2 and .held >= 3 and
		.firmware == "0x802: status 0x8" and .holders[0].pid == $pid and .holders[0].ctx == 3)'
}

# These drivers hand the pages out themselves.
contexts_use_up_the_doorbell_pages()
{
	ulimit -n 16384
	start_consumer
	begin_watch
	consume open
	answers ENOMEM open_all
	await 30 logged 'refused: .*doorbell pages'
	stop_watch
	finds_refusal '.verb == "open_device" and .cause == "doorbell-pages" and
		.holders[0].pid == $pid and .holders[0].ctx == .held and .held > 8'
}

cgroup_is_named()
{
	[[ -e ${cgroup%/*}/cgroup.procs ]] || mount -t cgroup2 none ${cgroup%/*}
	echo +rdma >${cgroup%/*}/cgroup.subtree_control
	mkdir -p $cgroup
	echo "$dev hca_object=3" >$cgroup/rdma.max
	start_consumer
	echo "$consumer" >$cgroup/cgroup.procs
	begin_watch
	consume open 'cq 4' 'qps 1 1 1'
	answers EAGAIN 'qps 1 1 1'
	stop_watch
	finds_refusal '.verb == "create_qp" and .errno == "EAGAIN" and .cause == "cgroup"'
}

probing_for_a_size_passes()
{
	start_consumer
	begin_watch
	consume open 'cq 4'
	answers EINVAL 'qps 1 4000000 7'
	answers EINVAL 'cq 40000000'
	stop_watch
	holds --argjson pid "$consumer" '.findings == [] and
		[.runs[0].refusals[] | select(.pid == $pid) | [.verb, .errno, .cause, .asked]] == [
		["create_qp", "EINVAL", "size-limit", "send_wr=4000000 recv_wr=7 send_sge=1 recv_sge=1 inline=0"],
		["create_cq", "EINVAL", "size-limit", "cqe=40000000"]]'
}

run_beside_is_not_listed()
{
	begin_watch
	stress EUCLEAN 'limits send_sge=64 account=memory'
	stop_watch
	holds '.findings == [] and .runs[0].refusals == []'
}

count_names_its_holder()
{
	start_consumer
	begin_watch
	consume open
	answers ENOMEM all_pds
	await 60 logged 'refused: .*as many as it advertises'
	stop_watch
	finds_refusal '.verb == "alloc_pd" and .cause == "count-limit" and .holders[0].pid == $pid and
		.holders[0].pd > 32000'
}

module_is_refused_by_the_firmware()
{
	needs_test_machine
	modprobe --remove ib_ipoib
	begin_watch
	refuse SW2HW_CQ
	modprobe ib_ipoib
	await 10 logged 'refused: module ib_ipoib got ENOMEM from create_cq'
	stop_watch
	modprobe --remove ib_ipoib
	holds '.findings | length == 1 and (.[0] | .owner == "ib_ipoib" and .pid == null and
		.cause == "firmware" and .firmware == "0x16: ENOMEM" and .sizes.cqe > 0)'
}

# The driver runs out of MTT entries, which no hook sees.
unexplained_shortage_does_not_pass()
{
	start_consumer
	consume open
	begin_watch timeout=90
	answers ENOMEM 'all_mrs 32772'
	observer_ends ENODATA
	holds '.findings == [] and
		(.runs[0].reason | test("got ENOMEM from reg_mr .* nothing was seen to run out"))'
}

# With bugs/mthca-doorbell-slots.patch. Each child interface takes a few doorbell records.
lost_doorbell_pages_are_named()
{
	local parent number

	needs_test_machine
	stress EUCLEAN 'cycle rounds=10'
	stress pass status
	holds 'any(.runs[0].notes[]; test("window of doorbell records has been full"))'
	# With the default queues, the interfaces would use up the memory first.
	modprobe ib_ipoib send_queue_size=2 recv_queue_size=2
	trap 'modprobe --remove ib_ipoib' EXIT
	parent=("/sys/class/infiniband/$dev/device/net/"*)
	begin_watch timeout=900
	for ((number = 0; number < 300; number++)); do
		ip link add link "${parent[0]##*/}" name child$number type ipoib || break
	done
	await 10 logged 'refused: module ib_ipoib got ENOMEM .*address space ran out'
	stop_watch
	holds '.findings | length > 0 and all(.owner == "ib_ipoib" and .cause == "icm-address-space" and
		.unused_doorbell_pages > 40)'
}

events_and_errors_of_a_process_are_listed()
{
	local qp

	start_consumer
	begin_watch
	consume open 'cq 16' "srq_qp $([[ $hca == rxe ]] && echo 1 || echo 0)"
	qp=$answer
	consume send
	await 10 logged 'event: SRQ limit reached on an SRQ of process python3'
	# The last finds no receive, and is not retried.
	consume send send
	await 10 logged "event: last WQE reached on QP $qp of process python3"
	stop_watch
	holds --argjson pid "$consumer" --argjson qp "$qp" '.findings == [] and
		[["SRQ limit reached", null], ["last WQE reached", $qp]] -
		[.runs[0].queue_events[] | select(.pid == $pid) | [.event, .qp]] == []'
	case $hca in
	rxe)	holds --argjson pid "$consumer" --argjson qp "$qp" \
			'[.runs[0].error_completions[] | [.pid, .qp, .status[0:4], .count]] == [[$pid, $qp, "RNR_", 1]]' ;;
	*)	holds '.runs[0].error_completions == null' ;;
	esac
}

errors_of_a_module_are_listed()
{
	begin_watch
	launch 'check only=bad-keys force=1 account=none'
	wait "$writer" || true
	stop_watch
	holds '.findings == [] and any(.runs[0].error_completions[]; .owner == "rdmastress" and
		.pid == null and .qp > 1 and .status == "LOC_PROT_ERR")'
}

tests=(locked_memory_fails_unless_the_process_goes_on same_cq_under_a_higher_limit_passes)
case $hca in
rxe)
	tests+=(cgroup_is_named probing_for_a_size_passes run_beside_is_not_listed
		events_and_errors_of_a_process_are_listed errors_of_a_module_are_listed) ;;
siw)
	tests+=(probing_for_a_size_passes errors_of_a_module_are_listed) ;;
mthca)
	tests+=(contexts_use_up_the_doorbell_pages count_names_its_holder
		unexplained_shortage_does_not_pass module_is_refused_by_the_firmware) ;;
mlx4)
	tests+=(cq_is_refused_for_locked_memory module_is_refused_by_the_firmware) ;;
mlx5)
	tests+=(cq_is_refused_for_locked_memory ranks_use_up_the_doorbell_pages
		events_and_errors_of_a_process_are_listed) ;;
esac
[[ ${1-} != decayed ]] || tests=(lost_doorbell_pages_are_named)
run_tests "${tests[@]}"
