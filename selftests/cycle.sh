#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# What "cycle" does on a healthy driver.
#
# row: quick cycle-rxe rxe timeout=900 minutes=2
# row: full cycle-siw siw timeout=900

# The tests are called by name, and jq expands what is in single quotes.
# shellcheck disable=SC2016,SC2317

# shellcheck source=selftests/common/lib.sh
. "${0%/*}/common/lib.sh"

plain_cycle_passes()
{
	stress pass 1
	holds '.version == 1 and .verdict == "pass" and .findings == [] and (.runs | length == 1)'
	holds '.runs[0] | (.command | startswith("cycle obj=cq count=4096 ")) and
		.ledgers.memory == "on" and (.rounds | length >= 4 and all(.created == 4096))'
	holds '.runs[0].latency_ns | [.create, .destroy] |
		all(0 < .min and .min <= .median and .median <= .p99 and .p99 <= .max)'
}

every_object_passes()
{
	stress pass 'cycle obj=all count=64 rounds=8'
	holds '[.runs[].command | capture("obj=(?<it>\\w+)").it] | unique ==
		["ah", "cmid", "conn", "cq", "mr", "pd", "qp", "srq"]'
	holds '.runs | all(.verdict == "pass" and ([.rounds[].created] | add == 8 * 64) or
		.verdict == "skip" and (.reason | length > 0))'
	case ${RDMASTRESS_HCA-} in
	rxe)	holds 'all(.runs[]; .verdict == "pass")' ;;
	siw)	holds '[.runs[] | select(.verdict == "pass").name | capture("obj=(?<it>\\w+)").it] ==
			["cq", "qp", "pd", "mr", "srq", "cmid", "conn"]' ;;
	esac
}

what_is_unsupported_is_skipped()
{
	if [[ ${RDMASTRESS_HCA-} == siw ]]; then
		stress EOPNOTSUPP 'cycle obj=qp type=ud'
		holds '.verdict == "skip"'
		stress EOPNOTSUPP 'cycle obj=ah'
	else
		stress pass 'cycle obj=qp type=ud state=init count=64 rounds=4'
	fi
}

threads_share_the_count()
{
	local order

	for order in fifo lifo random; do
		stress pass "cycle obj=qp count=100 threads=7 order=$order rounds=4"
		holds '.runs[0].rounds | length == 4 and all(.created == 100)'
	done
}

connections_on_threads_and_ipv6()
{
	needs_test_machine
	stress pass 'cycle obj=conn count=16 threads=4 rounds=8 addr=2001:db8::1 tcp_port=7000'
	holds '.runs[0].address == "2001:db8::1"'
	stress ENODATA 'cycle obj=conn addr=192.0.2.99'
	says 'not an address of this port'
}

one_at_a_time_is_condensed()
{
	stress pass 'cycle count=1 rounds=100000'
	holds '.runs[0].rounds | length < 130 and .[-1].last_round == 100000 and
		([.[].objects] | add == 100000)'
}

cost_follows_the_size()
{
	local small

	stress pass 'cycle count=64 rounds=4 cqe=16'
	small=$(jq '.runs[0].object_cost.bytes' "$report")
	stress pass 'cycle count=64 rounds=4 cqe=8000'
	# 8,192 entries of 32 to 128 bytes.
	holds --argjson small "$small" '$small > 100 and
		(.runs[0].object_cost.bytes - $small | . > 250000 and . < 1060000)'
}

size_past_the_limit_is_no_pass()
{
	stress ENODATA 'cycle obj=qp send_sge=1000 count=4'
	holds '.runs[0].refusal.ran_out == "size-limit"'
}

timeout_is_inconclusive()
{
	stress ENODATA 'cycle rounds=100000 timeout=1'
	holds '.verdict == "inconclusive" and (.runs[0].reason | test("timeout=1"))'
}

run_tests plain_cycle_passes every_object_passes what_is_unsupported_is_skipped \
	threads_share_the_count connections_on_threads_and_ipv6 one_at_a_time_is_condensed \
	cost_follows_the_size size_past_the_limit_is_no_pass timeout_is_inconclusive
