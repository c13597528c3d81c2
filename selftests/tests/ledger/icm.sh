#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Usage: icm.sh [TEST]...
#
# The ICM and DMA ledgers on an unpatched driver, against the record and the
# faults of its firmware model. By default, the quick tests for the adapter.
#
# row: quick icm-mthca mthca step=2
# row: full icm-mlx4 mlx4 step=2
# row: full icm-mlx5 mlx5 step=2
# row: full cycle-siw siw step=3
# row: full all-mthca mthca timeout=3600 -- all_types_pass_by_default any_order_passes
# row: full all-mlx4 mlx4 timeout=3600 -- all_types_pass_by_default \
#	round_robin_passes_by_default any_order_passes slow_neighbour_is_no_finding
# row: full all-mlx5 mlx5 timeout=3600 -- all_types_pass_by_default \
#	lost_pages_are_found_without_the_figure
# row: full icm-mlx5-vf mlx5 step=2 vf=1 -- refusals_are_seen_on_a_virtual_function

# The tests are called by name, and jq expands what is in single quotes.
# shellcheck disable=SC2016,SC2317

# shellcheck source=selftests/common/lib.sh
. "${0%/*}/../../common/lib.sh"
# shellcheck source=selftests/common/hca.sh
. "${0%/*}/../../common/hca.sh"

# start_consumer keep|drop RATE: start another consumer, which ends with the test.
start_consumer()
{
	python3 -B "$selftests/common/create-qps.py" "$dev" "$@" >"$tmp/consumer-qps" &
	consumer=$!
	trap 'kill $consumer; wait $consumer || true; "$hcactl" fault none' EXIT
	await 60 test -s "$tmp/consumer-qps"
}

software_has_neither_ledger()
{
	stress pass 'cycle count=1 rounds=2'
	holds '.runs[0].ledgers | (.icm | test("^off: a software")) and (.dma | test("^off: .*no DMA"))'
	holds '.runs[0] | has("icm") or (.rounds[0] | has("icm_held")) | not'
	send pass 'devices format=json'
	holds '.runs[0].devices[0].ledgers | [.icm, .dma] | all(test("^no: "))'
}

no_driver_is_needed_to_load()
{
	modinfo -F depends "$RDMASTRESS_KO" >"$report"
	says ib_core
	no_match grep -E 'mthca|mlx' "$report"
}

# The counts are enough to need more ICM, if objects of the type need any.
every_type_agrees_with_the_firmware()
{
	local work

	for work in 'cq count=2100' 'qp count=1100' 'qp count=100 state=error' 'pd count=500' \
		    'srq count=500' 'ah count=100' 'mr count=600 pages=256'; do
		[[ $RDMASTRESS_HCA/$work != mthca/mr* ]] || continue
		"$hcactl" mark
		stress pass "cycle obj=$work rounds=2"
		holds '.runs[0].ledgers | all(. == "on")'
		agrees
		[[ $work != *' count=1100' ]] ||
			holds '.runs[0] | .icm.mapped >= 64 and .object_cost.icm_bytes > 200 and
			       .object_cost.dma_bytes > 200 and .icm.refused_commands == 0'
	done
}

# all_pass COMMAND: the models' ports have no IP address.
all_pass()
{
	local skipped='cmid conn'

	[[ $RDMASTRESS_HCA != mthca ]] || skipped="mr $skipped"
	stress pass "$1"
	holds --arg skipped "$skipped" \
		'[.runs[] | select(.verdict != "pass") | .command | capture("obj=(?<it>\\w+)").it] |
		 join(" ") == $skipped'
}

all_types_pass()
{
	all_pass 'cycle obj=all count=32 rounds=4'
}

all_types_pass_by_default()
{
	"$hcactl" mark
	all_pass 'cycle obj=all'
	holds --argjson model "$("$hcactl" stat)" '[.runs[] | select(.verdict == "pass").icm.mapped] | add == $model.mapped'
}

one_passes()
{
	send pass 1
	says '^# +round .* icm_held '
}

one_at_a_time_passes()
{
	stress pass 'cycle count=1 rounds=500'
}

page_limit_is_blamed_on_the_firmware()
{
	fault limit "$("$hcactl" stat | jq '.held + 64')"
	stress ENODATA 'cycle obj=qp rounds=1 settle=1'
	holds '.runs[0] | .refusal.ran_out == "firmware" and .icm.refused_commands > 0'
	holds '.findings == []'
}

disarmed_probes_are_no_pass()
{
	local switch=/sys/kernel/debug/kprobes/enabled

	[[ -e $switch ]] || mount -t debugfs none /sys/kernel/debug
	trap 'echo 1 >/sys/kernel/debug/kprobes/enabled' EXIT
	echo 0 >"$switch"
	stress ENODATA 'cycle count=1 rounds=2 account=icm'
	holds '.runs[0] | (.ledgers.icm | test("^off: kprobes")) and (has("icm") | not)'

	echo 1 >"$switch"
	start 'cycle count=10 rounds=2400 account=icm'
	echo 0 >"$switch"
	ends ENODATA
	holds '.runs[0].reason | test("events were lost")'
}

round_robin_is_explained()
{
	stress pass 'cycle obj=qp count=1024 rounds=6'
	holds '.runs[0] | all(.rounds[]; .new_addresses > 0 and .qp_numbers == 0)'
	holds 'any(.runs[0].notes[]; test("round-robin"))'
}

# On a slow machine the run ends before the numbers wrap.
round_robin_passes_by_default()
{
	stress pass 'cycle obj=qp'
	holds '.runs[0] | (.rounds | last.new_addresses == 0) == any(.notes[]; test("until those wrapped"))'
}

any_order_passes()
{
	stress pass 'cycle threads=4 order=random'
	stress pass 'cycle obj=qp threads=4 order=random'
}

# The other consumer's QPs lie between those of the run, and each keeps ICM chunks of five
# tables mapped.
growing_neighbour_is_no_finding()
{
	start_consumer keep 20
	stress ENODATA 'cycle obj=qp count=512 rounds=10 settle=1'
	holds '.findings == [] and (.runs[0].rounds | last.icm_held > first.icm_held)'
	holds '.runs[0] | any(.reason, .notes[]; test("ICM pages rose .* other consumers"))'

	# Its queues are mapped for the same device, as Ethernet buffers would be.
	stress pass 'cycle obj=pd count=200 rounds=4 account=dma'
	holds '.runs[0].rounds | all(.kept_dma == 0)'
}

# The worst case: at about one QP a round, each QP keeps ICM chunks of its own mapped.
slow_neighbour_is_no_finding()
{
	start_consumer keep 3
	stress ENODATA 'cycle obj=qp settle=2'
	holds '.findings == []'
}

# A kernel PD is two objects to the firmware, since it comes with a key.
lost_pages_are_found()
{
	fault lose 2048
	stress EUCLEAN 'cycle obj=pd count=128 rounds=36 settle=1'
	holds '.findings | length == 1 and (.[0] | .kind == "icm" and .counter == "icm_held" and
	       .per_object == 1)'
}

# This is too little for the firmware to ask for pages in every round.
slowly_lost_pages_are_found()
{
	fault lose 16
	stress EUCLEAN 'cycle obj=pd count=128 rounds=36 settle=1'
	holds '.findings | length == 1 and
	       (.[0] | .kind == "icm" and .counter == "icm_in_use" and .per_round == 1)'
}

lost_pages_are_found_without_the_figure()
{
	fault lose 2048
	"$hcactl" figure off
	stress EUCLEAN 'cycle obj=pd count=128 rounds=36 settle=1'
	holds '.findings | length == 1 and .[0].counter == "icm_held"'
	holds '.runs[0] | (.rounds[0] | has("icm_in_use") | not) and any(.notes[]; test("does not tell"))'
}

late_pages_are_no_finding()
{
	fault late 3000
	stress pass 'cycle obj=mr count=300 pages=1024 rounds=5'
	holds '.runs[0].rounds | all(.icm_held > 0)'
}

refused_destroy_is_found()
{
	fault refuse DESTROY_QP 100
	stress EUCLEAN 'cycle obj=qp count=100 rounds=3 settle=1'
	finds icm ib_destroy_qp_user
	holds '.findings[0] | .firmware_command == "DESTROY_QP" and .refused == 3 and
	       (.summary | test("returned 0"))'
}

without_icm=account=memory,dma,numbers,references,restrack,warnings

# refused_commands_are_seen KEYS
refused_commands_are_seen()
{
	stress pass "cycle obj=qp count=50 rounds=4 $1"
	holds '.runs[0] | (.ledgers.icm | test("^off")) and .icm == {refused_commands: 0} and
	       (.rounds[0] | has("icm_held") | not)'

	case $RDMASTRESS_HCA in
	mlx5)	set -- "$1" DESTROY_QP qp ;;
	mlx4)	set -- "$1" HW2SW_MPT mr ;;
	mthca)	set -- "$1" HW2SW_CQ cq ;;
	esac
	fault refuse "$2" 1
	stress EUCLEAN "cycle obj=$3 count=10 rounds=1 settle=1 $1"
	holds --arg command "$2" '.findings | map(select(.kind == "icm")) | length == 1 and
				  (.[0] | .firmware_command == $command and .refused == 10)'
	"$hcactl" fault none

	fault limit "$("$hcactl" stat | jq '.held + 64')"
	stress ENODATA "cycle obj=qp rounds=1 settle=1 $1"
	holds '.runs[0] | .refusal.ran_out == "firmware" and .icm.refused_commands > 0'
}

refusals_are_seen_without_the_ledger()
{
	refused_commands_are_seen $without_icm
}

# With RDMASTRESS_VF=1.
refusals_are_seen_on_a_virtual_function()
{
	refused_commands_are_seen account=all
	holds '.runs[0].ledgers.icm | test("virtual function")'
}

refused_cq_release_is_found()
{
	fault refuse HW2SW_CQ 10
	stress EUCLEAN 'cycle count=10 rounds=1 settle=1'
	finds icm mthca_free_cq
	holds '.findings[0] | .firmware_command == "HW2SW_CQ" and .refused == 1'
}

neighbours_refusal_is_no_finding()
{
	start_consumer drop 20
	"$hcactl" mark
	"$hcactl" fault refuse DESTROY_QP 2
	# What the neighbour loses to the refusals may leave the run inconclusive.
	stress pass 'cycle obj=pd count=200 rounds=4 account=icm settle=1' 2>/dev/null ||
		holds '.verdict == "inconclusive"'
	"$hcactl" stat | jq -e '.refused > 0' >/dev/null
	holds '.findings == [] and .runs[0].icm.refused_commands == 0'
}

common=(every_type_agrees_with_the_firmware all_types_pass page_limit_is_blamed_on_the_firmware)
(($#)) || case ${RDMASTRESS_HCA-} in
mthca)	set -- one_passes one_at_a_time_passes "${common[@]}" disarmed_probes_are_no_pass \
		refused_cq_release_is_found refusals_are_seen_without_the_ledger ;;
mlx4)	set -- "${common[@]}" round_robin_is_explained growing_neighbour_is_no_finding \
		refusals_are_seen_without_the_ledger ;;
mlx5)	set -- "${common[@]}" late_pages_are_no_finding slowly_lost_pages_are_found \
		lost_pages_are_found refused_destroy_is_found neighbours_refusal_is_no_finding \
		refusals_are_seen_without_the_ledger ;;
*)	set -- software_has_neither_ledger no_driver_is_needed_to_load ;;
esac
run_tests "$@"
