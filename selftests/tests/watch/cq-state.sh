#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# What watch reads of a CQ: its indices, whether it is armed, and whether it is already full or
# has overrun.
#
# row: quick cycle-rxe rxe step=4 tests=full_cq_fails_until_it_is_polled
# row: full cq-state-rxe rxe
# row: full cq-state-siw siw
# row: full cq-state-mlx5 mlx5
# row: full cq-state-mlx4 mlx4

# The tests are called by name, and jq expands what is in single quotes.
# shellcheck disable=SC2016,SC2317

# shellcheck source=selftests/common/lib.sh
. "${0%/*}/../../common/lib.sh"
# shellcheck source=selftests/common/watch.sh
. "${0%/*}/../../common/watch.sh"

hca=${RDMASTRESS_HCA-}

# look EXPECTED: watch for a moment.
look()
{
	stress "$1" 'watch timeout=3'
}

# find_cq: let $cq be the number of the consumer's CQ, as the driver logs it.
find_cq()
{
	look "$1"
	cq=$(jq -r --argjson pid "$consumer" '.runs[0].cqs[] | select(.pid == $pid) |
		.logged_as | capture("(?<number>[0-9][0-9a-fx]*)").number' "$report")
}

# cq_is EXPECTED FILTER: look $cq up, and require FILTER of it.
cq_is()
{
	stress "$1" "watch cq=$cq"
	holds --argjson pid "$consumer" ".runs[0].cqs | length == 1 and (.[0] | .pid == \$pid and $2)"
}

# perftest #137: a program sleeps with completions unpolled.
sleeper_has_indices_and_is_not_armed()
{
	start_consumer
	consume open 'cq 100' 'qps 2 16 64' 'arm 0' 'flush 1 5' 'poll 2'
	find_cq pass
	cq_is pass '[.producer, .consumer, .pending, .armed, .overran] == [5, 2, 3, "no", false]'
	says 'belongs to process python3 .* producer index 5, consumer index 2, 3 unpolled, not armed'
}

arming_is_shown()
{
	start_consumer
	consume open 'cq 100' 'qps 1 16 64' 'flush 1 1' 'poll 1'
	find_cq pass
	cq_is pass '.pending == 0 and .armed == "no"'
	consume 'arm 1'
	cq_is pass '.armed == "solicited"'
	consume 'arm 0'
	cq_is pass '.armed == "yes"'
}

indices_are_right_in_a_later_lap()
{
	local size

	start_consumer
	consume open 'cq 200'
	size=$answer
	consume 'qps 2 1 256' 'flush 1 200' 'poll 200' 'flush 1 150' 'poll 7'
	find_cq pass
	# Only rxe wraps its indices with the ring.
	cq_is pass ".size == $size and .pending == 143 and .consumer == 207 and
		.producer == $([[ $hca == rxe ]] && echo $((350 - size - 1)) || echo 350)"
}

full_cq_fails_until_it_is_polled()
{
	local size

	start_consumer
	consume open 'cq 4'
	size=$answer
	consume 'qps 1 16 64' "flush 1 $size"
	find_cq EUCLEAN
	holds --argjson pid "$consumer" '.findings | length == 1 and (.[0] | .kind == "overrun" and
		.pid == $pid and .pending == .size and .overran == false and .requests > .size and
		(.summary | test("is full and is not being polled")))'
	consume 'poll 1'
	cq_is pass ".pending == $size - 1"
}

busy_cq_passes()
{
	start_consumer
	consume open 'cq 4'
	consume 'qps 1 16 64' "flush 1 $answer" 'poll_slowly 60'
	find_cq pass
	cq_is pass '.pending >= .size - 1'
	cq_is pass '.pending >= .size - 1'
}

# Its one queue cannot overrun it.
cq_that_fits_its_qp_may_be_full()
{
	start_consumer
	consume open 'cq 7'
	consume "qps 1 0 $answer" "flush 1 $answer"
	find_cq pass
	cq_is pass '.pending == .size and .requests == .size'
}

# TransferBench PR #239: 2,048 QPs share a CQ of 100, and the poll waits for what was dropped.
earlier_overrun_is_found_after_the_cq_is_emptied()
{
	start_consumer
	consume open 'cq 100' 'qps 2048 1 1' 'flush 200 1' 'poll 200'
	find_cq EUCLEAN
	holds --argjson pid "$consumer" '.findings | length == 1 and (.[0] | .kind == "overrun" and
		.pid == $pid and .overran and .qp_count == 2048 and .requests >= 4096 and
		(.summary | test("has overrun: .* and 2045 more, which can have [0-9]+ requests")))'
	holds '.findings[0].pending == 0'
	[[ $hca != rxe ]] || holds '.findings[0].requests == 4096'
}

overrun_is_found_after_its_event_was_read()
{
	start_consumer
	consume open 'cq 4'
	consume 'qps 1 16 64' "flush 1 $((answer + 1 + $([[ $hca == rxe || $hca == siw ]]; echo $?)))"
	consume read_overrun 'poll 64'
	find_cq EUCLEAN
	cq_is EUCLEAN .overran
}

full_cq_that_then_overruns_has_one_finding()
{
	start_consumer
	consume open 'cq 4'
	consume 'qps 2 16 64' "flush 1 $answer"
	begin_watch timeout=300
	logged 'overrun: .* is full'
	consume 'flush 1 2'
	await 10 logged 'overrun: .* overran'
	stop_watch
	holds '.findings | length == 1 and (.[0] | .overran and .count > 0 and .pending >= .size)'
}

# The hook gives up before it has seen them all.
many_qps_are_counted_after_an_overrun()
{
	start_consumer
	consume open 'cq 4' 'qps 5000 1 1'
	begin_watch timeout=300
	consume 'flush 20 1'
	await 30 logged 'overrun: .* overran.* and 4997 more'
	stop_watch
	holds '.findings | length == 1 and (.[0] | .overran and .qp_count == 5000 and
		.other_queues == 0 and (.qps | length == 16))'
}

too_many_full_cqs_do_not_pass()
{
	ulimit -n 4096
	start_consumer
	consume open 'full_cqs 1024'
	stress pass status
	consume 'full_cqs 1'
	stress ENODATA status
	says 'too many CQs, or full ones'
	look ENODATA
}

unknown_number_does_not_pass()
{
	stress ENODATA 'watch cq=0xabcdef'
	says 'no other consumer has .* now'
	holds '.runs[0].cqs == []'
}

tests=(sleeper_has_indices_and_is_not_armed arming_is_shown indices_are_right_in_a_later_lap
	full_cq_fails_until_it_is_polled busy_cq_passes full_cq_that_then_overruns_has_one_finding
	overrun_is_found_after_its_event_was_read earlier_overrun_is_found_after_the_cq_is_emptied
	unknown_number_does_not_pass)
[[ $hca != rxe ]] || tests+=(cq_that_fits_its_qp_may_be_full too_many_full_cqs_do_not_pass
	many_qps_are_counted_after_an_overrun)
run_tests "${tests[@]}"
