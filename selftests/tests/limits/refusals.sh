#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Every command names the cause of a refused create, and the largest holders.
#
# row: full refusals mlx5
# row: full refusals-mthca mthca tests=a_healthy_driver_runs_out_of_doorbells

# The tests are called by name, and jq expands what is in single quotes.
# shellcheck disable=SC2016,SC2317

# shellcheck source=selftests/common/lib.sh
. "${0%/*}/../../common/lib.sh"
# shellcheck source=selftests/common/hca.sh
. "${0%/*}/../../common/hca.sh"
# shellcheck source=selftests/common/holders.sh
. "${0%/*}/../../common/holders.sh"

# exhaust SORT=COUNT...: have one process use up the firmware's memory, mostly with QPs.
exhaust()
{
	fault limit $(($("$hcactl" stat | jq .icm) + 64))
	hold hoarder "$@"
	qps=${held%% *}
	((qps > 200))
}

# names_holder: require that the first run has that process as its largest holder.
names_holder()
{
	holds --argjson pid "$holder" --argjson qps "$qps" \
		'.runs[0].holders[0] | [.owner, .pid, .qp] == ["hoarder", $pid, $qps]'
	says "the largest holders are process hoarder \(pid $holder\) with $qps QPs, module "
}

# Not even the PD is granted, on which each of these commands would create its objects.
a_full_device_is_explained()
{
	local command

	exhaust qp=1000 cq=100 pd=100
	for command in 'cycle obj=qp' 'limits obj=qp count=max force=1 mem=16m' \
		'check only=cycle-mr'; do
		stress ENODATA "$command"
		holds '.runs[0] | [.refusal.errno, .refusal.cause] == ["ENOMEM", "firmware"] and
			(.reason | test("ENOMEM.*the firmware is out of resources"))'
		names_holder
	done
	stress EUCLEAN 'limits send_wr=128'
	holds '.findings[0].cause == "firmware"'
	names_holder
	stress ENODATA 'limits obj=cq'
	names_holder
}

a_short_round_is_explained()
{
	hold hoarder qp=100
	qps=$held
	"$hcactl" fault limit $(($("$hcactl" stat | jq .icm) + 16))
	stress ENODATA 'cycle obj=qp count=500'
	holds '.runs[0] | .refusal.cause == "firmware" and .rounds[0].created > 0'
	names_holder
}

a_size_limit_blames_no_holder()
{
	hold hoarder qp=10
	stress ENODATA 'cycle obj=qp send_wr=16384 count=1'
	holds '.runs[0] | .refusal.cause == "size-limit" and (has("holders") | not)'
}

a_healthy_driver_runs_out_of_doorbells()
{
	stress pass 'limits obj=cq count=max force=1 cqe=1'
	holds '.runs[0].count | .ran_out == "doorbell-pages" and .first == .again and .first > 16000'
}

a_refused_srq_is_not_put_down_to_its_qp()
{
	fault refuse CREATE_RMP 1
	stress EUCLEAN 'limits srq=1'
	holds '.findings[0] | .cause == "firmware" and (.summary | test("ENOMEM for its SRQ"))'
}

# A kernel consumer's PD has a key.
a_refused_pd_is_not_put_down_to_its_qp()
{
	fault refuse CREATE_MKEY 1
	stress EUCLEAN 'limits mrs=8'
	holds '.findings[0] | .cause == "firmware" and (.summary | test("for its PD"))'
}

run_tests a_full_device_is_explained a_short_round_is_explained a_size_limit_blames_no_holder \
	a_refused_srq_is_not_put_down_to_its_qp a_refused_pd_is_not_put_down_to_its_qp
