#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Usage: other-drivers.sh [TEST]..., on rxe with bugs/mock-other-drivers.patch and
# bugs/healthy-rxe-uc-length.patch.
#
# The results on drivers that the test machine has no adapter for.
#
# row: full other-drivers rxe timeout=900 patch=mock-other-drivers patch=healthy-rxe-uc-length

# The tests are called by name, and jq expands what is in single quotes.
# shellcheck disable=SC2016,SC2317

# shellcheck source=selftests/common/lib.sh
. "${0%/*}/../../common/lib.sh"

parameters=/sys/module/rdma_rxe/parameters
# From enum rdma_driver_id.
declare -A driver_ids=([unknown]=0 [bnxt_re]=6 [irdma]=9 [qedr]=11 [rxe]=14 [erdma]=19)

# mock_driver BEHAVIOUR [DRIVER]: recreate the device, with that behaviour and the id of that driver.
mock_driver()
{
	[[ -e $parameters/like ]] || skip "needs bugs/mock-other-drivers.patch"
	rdma link delete "$dev"
	echo "$1" >$parameters/like
	echo "${driver_ids[${2-rxe}]}" >$parameters/driver_id
	rdma link add "$dev" type rxe netdev dummy0
}

# skips PATTERN COMMAND...: require that each command is skipped, for a reason that matches.
skips()
{
	local command

	for command in "${@:2}"; do
		stress EOPNOTSUPP "$command account=none"
		holds --arg pattern "$1" 'all(.runs[]; .verdict == "skip" and (.reason | test($pattern)))'
	done
}

# is_known NAME COMMAND: require that COMMAND fails, and that each finding names that known fault.
is_known()
{
	stress EUCLEAN "$2 account=none"
	holds --arg name "$1" 'all(.findings[]; .known_fault == $name and (.known_cause | length > 0))'
}

is_not_known()
{
	stress EUCLEAN "$1 account=none"
	holds 'all(.findings[]; has("known_fault") | not)'
}

mlx4_runs_qps_on_an_srq()
{
	mock_driver mlx4
	stress pass 'check only=srq account=none'
	holds '.runs[0].trials | .run > 10 and .unsupported == 0'
	stress pass 'pingpong srq=1 qps=2 rounds=2 account=none'
}

mana_skips_rc_and_runs_ud()
{
	mock_driver mana
	# With the memory ledger on, a refusal of the first object looks like a size limit.
	stress EOPNOTSUPP 'cycle obj=qp'
	skips 'not support|cannot' 'cycle obj=qp type=uc' 'cycle obj=conn' \
		'limits obj=qp' 'limits send_wr=64' 'limits obj=qp count=max force=1' \
		'pingpong qps=2' bw 'overrun force=1' 'serve addr=192.0.2.1 timeout=20'
	stress pass 'cycle obj=qp type=ud count=8 rounds=2 account=none'
	stress pass 'check only=limits,queries,transitions,opcodes,srq,bad-qp account=none force=1'
	holds 'all(.runs[]; .verdict == "pass") and all(.runs[1:][].trials; .run > 0 and .unsupported > 0)'
	skips 'not support|supports nothing' 'check only=cycle-qp,cycle-conn,regions,bad-connects force=1'
}

cxgb4_skips_srqs()
{
	mock_driver cxgb4
	skips 'not support|cannot|supports nothing' 'cycle obj=srq' 'limits obj=srq' \
		'limits obj=srq recv_wr=8' 'limits obj=srq count=max force=1' 'pingpong srq=1 qps=2' \
		'check only=cycle-srq,srq,bad-srq,bad-resizes force=1'
	stress pass 'check only=queries,bad-modifies account=none force=1'
}

# rxe gives EINVAL for both, as mana does for a type that it lacks.
full_device_or_large_size_is_not_skipped()
{
	mock_driver exhausted
	stress ENODATA 'cycle obj=qp count=1 account=none'
	stress ENODATA 'check only=queries account=none'
	mock_driver rxe
	stress EUCLEAN 'limits send_sge=1000 account=none force=1'
}

efa_has_no_kernel_verbs()
{
	local choice

	mock_driver efa
	for choice in '' dev=all "dev=$dev"; do
		send ENODEV "cycle $choice"
		says "$dev \\(rdma_rxe\\) has no kernel verbs"
	done
	send pass 'devices format=json'
	holds --arg dev "$dev" '.runs[0] | .devices == [] and [.without_kernel_verbs[].name] == [$dev]'
	mock_driver rxe
	send pass 'devices format=json'
	holds '.runs[0] | (.devices | length == 1) and .without_kernel_verbs == []'
}

port_without_roce_is_ethernet()
{
	mock_driver roce-off
	send pass 'devices format=json'
	holds '.runs[0].devices[0].ports[0].transport == "ethernet"'
	skips 'plain Ethernet' 'cycle obj=qp' 'cycle obj=ah' 'cycle obj=cmid' 'cycle obj=conn' \
		'pingpong qps=2' 'overrun force=1' 'check only=transitions,opcodes,bad-binds,bad-connects force=1'
	stress pass 'cycle obj=cq count=8 rounds=2 account=none'
	stress pass 'check only=limits,queries account=none'
}

known_faults_fail_and_are_named()
{
	mock_driver bnxt_re bnxt_re
	is_known srq-depth-off-by-one 'limits obj=srq force=1'
	mock_driver irdma irdma
	is_known init-refused-after-reset 'check only=transitions'
	mock_driver qedr qedr
	is_known reset-returns-error 'check only=transitions'
	mock_driver qedr irdma
	is_not_known 'check only=transitions'
	mock_driver bnxt_re
	is_not_known 'limits obj=srq'
}

quirk_is_reported_and_only_for_its_driver()
{
	mock_driver erdma erdma
	stress pass 'check only=opcodes account=none'
	holds '.runs[0] | .quirks == ["read-needs-sge"] and any(.notes[]; test("^quirk read-needs-sge"))'
	is_known empty-read-refused 'check only=strict trial=6 force=1'
	mock_driver erdma
	is_not_known 'check only=opcodes'
	holds '.runs[0].quirks == []'
}

reset_is_excused_only_on_rxe()
{
	mock_driver clean-reset unknown
	stress pass 'check only=oversize,not-ready,random seed=1 account=none force=1'
	holds 'all(.runs[]; .quirks == [])'
	mock_driver rxe unknown
	# This sequence resets a QP with sends outstanding, and uses it again.
	is_not_known 'check only=random seed=1 trial=33 force=1'
}

faults_of_rxe_are_named()
{
	mock_driver rxe
	stress EUCLEAN 'check only=strict account=none force=1'
	holds '[.findings | sort_by(.trial)[].known_fault] == ["flush-is-unsolicited", "stall-after-sqd",
		"no-sq-drained-event", "stall-after-reset", "fence-stalls-retry"]'
	stress pass 'check only=not-ready account=none force=1'
	holds '.runs[0].quirks == ["reset-breaks-send-queue"]'
}

(($# > 0)) || set -- mlx4_runs_qps_on_an_srq mana_skips_rc_and_runs_ud cxgb4_skips_srqs \
	full_device_or_large_size_is_not_skipped efa_has_no_kernel_verbs port_without_roce_is_ethernet \
	known_faults_fail_and_are_named quirk_is_reported_and_only_for_its_driver \
	reset_is_excused_only_on_rxe faults_of_rxe_are_named
run_tests "$@"
