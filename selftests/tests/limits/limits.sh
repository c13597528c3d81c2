#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# What "limits" does on any healthy driver.
#
# row: quick limits-rxe rxe memory=1G minutes=2
# row: full limits-siw siw
# row: full limits-all-mlx5 mlx5
# row: full limits-mlx4 mlx4
# row: full limits-mthca mthca

# The tests are called by name, and jq expands what is in single quotes.
# shellcheck disable=SC2016,SC2317

# shellcheck source=selftests/common/lib.sh
. "${0%/*}/../../common/lib.sh"

survey=$tmp/survey
# Hardware needs force=1 to go past the advertised sizes.
force=
[[ ${RDMASTRESS_HCA-} =~ rxe|siw ]] || force=force=1

oom_kills()
{
	sed -n 's/^oom_kill //p' /proc/vmstat
}

# Leave the report of a survey in $survey, unless an earlier test has.
needs_survey()
{
	[[ ! -s $survey ]] || return 0
	stress pass "limits $force"
	cp "$report" "$survey"
}

the_survey_passes_quietly()
{
	local kills started=$SECONDS elapsed lines

	kills=$(oom_kills)
	mark_log
	stress pass "limits $force"
	elapsed=$((SECONDS - started)) lines=$(new_log | wc -l)
	cp "$report" "$survey"
	echo "$elapsed s, $(jq .runs[0].tries.all "$report") creates, $lines lines of log"

	(($(oom_kills) == kills))
	((lines < 150))
	[[ ${RDMASTRESS_HCA-} != rxe ]] || ((elapsed <= 30))
	holds '.runs[0] | .tries.all < 200 and (.repeated_refusals | length >= 6)'
	holds '.runs[0].limits | [.[] | select(.with == "" and .object != "mr") | .field] ==
		["cqe", "send_wr", "recv_wr", "send_sge", "recv_sge", "inline", "recv_wr", "recv_sge"]'
	holds '.runs[0].limits | map(select(.advertised != null)) | length >= 7 and
		all(.with != "" or .bound == "budget" or .largest >= .advertised)'
	# Only rxe's MRs have no limit that is safe to look for.
	holds '.runs[0] | .device.driver as $driver | .limits |
		all(.bound == "refused" or .bound == "budget" or [$driver, .field] == ["rdma_rxe", "pages"])'
}

the_default_survey_of_hardware_passes_quietly()
{
	local kills

	kills=$(oom_kills)
	mark_log
	stress pass limits
	(($(oom_kills) == kills))
	(($(new_log | wc -l) < 150))
	not_logged WARNING
	holds '.runs[0].limits | map(select(.advertised != null and .with == "")) | length >= 7 and
		all(.bound == "budget" or .bound == "contiguous" or
		    .bound == "advertised" and .largest == .advertised)'
}

# create EXPECTED OBJECT KEY...: make one object with "cycle", which shares no search with "limits".
create()
{
	local key least=() given="${*:3}"

	case $2 in
	qp)	least=(send_wr recv_wr) ;;
	srq)	least=(recv_wr) ;;
	esac
	for key in "${least[@]}"; do
		[[ $given == *$key=* ]] || given+=" $key=1"
	done
	stress "$1" "cycle obj=$2 $given count=1 rounds=1 account=none $force"
}

every_maximum_is_confirmed()
{
	local object field largest one_more with rows=0

	needs_survey
	while IFS=, read -r object field largest one_more with; do
		create pass "$object" "$field=$largest" "$with"
		if [[ $one_more == grants* ]]; then
			stress EUCLEAN "limits obj=$object $field=$((largest + 1)) $with account=none $force"
			holds --argjson most "$largest" '.findings[0] | .errno == null and .largest == $most'
		else
			create ENODATA "$object" "$field=$((largest + 1))" "$with"
			holds --arg errno "$one_more" '.runs[0].refusal.errno == $errno'
		fi
		rows=$((rows + 1))
	done < <(jq -r '.runs[0].limits[] | select(.bound == "refused") |
		[.object, .field, .largest, .one_more, .with] | join(",")' "$survey")
	echo "$rows of $(jq '.runs[0].limits | length' "$survey") rows ended in a refusal"
	((rows >= 7))
}

a_granted_request_shows_its_cost()
{
	stress pass 'limits send_wr=4000 send_sge=3 recv_wr=1000 recv_sge=4 cqe=5000 mem=32m'
	holds '.runs[0].sizes | all(.granted >= .asked and .works == .asked)'
	holds '.runs[0] | .object_cost.bytes > 4000 * 64 and .object_cost.bytes <= .estimated_bytes'
	holds '.runs[0] | .cqe_that_cannot_overrun.shared ==
		([.sizes[] | select(.field | endswith("_wr")).granted] | add)'
}

a_cq_that_can_overrun_is_a_finding()
{
	stress EUCLEAN 'limits send_wr=300 recv_wr=300 cqe=300 account=none'
	holds '.findings | length == 1 and (.[0] | [.kind, .field, .needed] == ["limit", "cqe", 600])'
	stress pass 'limits send_wr=300 recv_wr=300 cqe=600 account=none'
	# rxe rounds the queues up further than the CQ.
	[[ ${RDMASTRESS_HCA-} == rxe ]] || return 0
	stress pass 'limits send_wr=600 recv_wr=300 cqe=900 account=none'
	says 'can overrun, if both queues share it'
}

rdma_contexts_add_requests_and_mrs()
{
	stress pass 'limits send_wr=10 rdma_ctxs=100 mem=8m'
	holds '.runs[0] | .sizes[1].granted >= .with_rdma_ctxs.send_wr and
		.object_cost.bytes <= .estimated_bytes'
	case ${RDMASTRESS_HCA-} in
	rxe)	holds '.runs[0].with_rdma_ctxs == {send_wr: 110, mrs: 0}' ;;
	siw)	holds '.runs[0].with_rdma_ctxs == {send_wr: 310, mrs: 100}' ;;
	esac
}

what_is_unsupported_is_skipped()
{
	case ${RDMASTRESS_HCA-} in
	siw)	stress EOPNOTSUPP 'limits type=ud send_wr=8' ;;
	mthca)	stress EOPNOTSUPP 'limits obj=mr' ;;
	*)	stress pass 'limits type=ud send_wr=8 account=none' ;;
	esac
}

the_estimate_covers_each_object()
{
	local keys

	for keys in cqe=30000 'obj=srq recv_wr=4095 recv_sge=4' send_wr=1 pages=1; do
		[[ $keys != pages=* || ${RDMASTRESS_HCA-} != mthca ]] || continue
		stress pass "limits $keys mem=8m account=memory"
		holds '.runs[0] | .object_cost.bytes > 0 and .object_cost.bytes <= .estimated_bytes'
	done
}

the_field_at_fault_is_named()
{
	local most

	needs_survey
	most=$(jq '.runs[0].limits[] | select(.object == "qp" and .field == "recv_sge").largest' "$survey")
	stress EUCLEAN 'limits send_wr=64 recv_wr=64 recv_sge=200 mem=8m'
	holds --argjson most "$most" '.findings | length == 1 and (.[0] | .kind == "limit" and
		.cause == "size-limit" and .field == "recv_sge" and .largest == $most)'
	stress pass "$(jq -r '.findings[0].works' "$report") account=none"
}

a_count_stops_at_the_budget()
{
	needs_test_machine
	stress pass 'limits obj=qp count=max force=1 mem=16m'
	holds '.runs[0].count | .bound == "budget" and .first == .again and .errno == null'
	holds '.runs[0] | .count.first * .object_cost.bytes < .memory_budget'
}

a_count_ends_at_the_same_place_twice()
{
	stress pass "limits obj=$scarce count=max force=1"
	jq -c '.runs[0].count' "$report"
	holds '.runs[0].count | .bound == "refused" and .ran_out == "count-limit" and
		.first == .advertised and .again == .advertised'
}

# An object that can be used up in seconds. The emulated adapters have none.
case ${RDMASTRESS_HCA-} in
rxe)	scarce=ah ;;
siw)	scarce=pd ;;
esac

run_tests the_survey_passes_quietly every_maximum_is_confirmed a_granted_request_shows_its_cost \
	a_cq_that_can_overrun_is_a_finding rdma_contexts_add_requests_and_mrs what_is_unsupported_is_skipped \
	the_estimate_covers_each_object the_field_at_fault_is_named a_count_stops_at_the_budget \
	${force:+the_default_survey_of_hardware_passes_quietly} ${scarce:+a_count_ends_at_the_same_place_twice}
