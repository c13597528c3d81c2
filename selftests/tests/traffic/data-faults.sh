#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Usage: selftests/tests/traffic/data-faults.sh [more | missed_event]
#
# The detectors of the data path, on rxe with bugs/made-up-data-faults.patch, or for
# missed_event with bugs/rxe-missed-event.patch.
#
# row: quick data-faults rxe patch=made-up-data-faults minutes=1
# row: full data-faults-more rxe step=2 patch=made-up-data-faults -- more
# row: full missed-event rxe patch=rxe-missed-event -- missed_event

# The tests are called by name, and jq expands what is in single quotes.
# shellcheck disable=SC2016,SC2317

# shellcheck source=selftests/common/lib.sh
. "${0%/*}/../../common/lib.sh"

# breaks FAULT COMMAND: require a finding. The faults affect only messages of 100 bytes.
breaks()
{
	set_switch /sys/module/rdma_rxe/parameters/data_fault made-up-data-faults "$1"
	mark_log
	stress EUCLEAN "$2 size=100"
	jq -r '.findings[].summary' "$report"
}

no_fault_is_quiet()
{
	stress pass 'pingpong qps=8 size=100 mode=event account=none'
	stress pass 'bw size=100 verify=1 iters=100 account=none'
}

# names_the_ignored ROUNDS: require just the QPs that the driver says it ignored, within 10 s.
names_the_ignored()
{
	local ignored

	breaks doorbell "pingpong qps=40 rounds=$1 account=none"
	ignored=$(new_log | sed -n 's/.*ignored the doorbell of QP //p' | jq -sc unique)
	holds --argjson ignored "$ignored" '([.findings[].stuck[].qp] | sort) == $ignored and
		all(.findings[]; .kind == "lost-completion" and .lost == "completion") and
		all(.findings[].stuck[]; .step == "send" and .state == "rts" and .round == 1)'
	dmesg | sed -n "/$mark\$/,\$p" | tr -d '[]' | awk '
		/ignored the doorbell/ && !stalled { stalled = $1 }
		/lost-completion/ && !reported { reported = $1 }
		END {
			print "stalled at", stalled, "s, reported at", reported, "s"
			exit !(stalled && reported >= stalled && reported - stalled <= 10)
		}'
}

ignored_doorbells_are_named()
{
	names_the_ignored 1
	(($(new_log | grep -cE 'pass 1: [0-9]+/40 completions') >= 5))
}

stuck_qps_are_named_while_others_work()
{
	names_the_ignored 1000000000
}

lost_completion_is_told_from_a_lost_message()
{
	breaks drop 'pingpong qps=8 mode=event account=none'
	holds '[.findings[].stuck[] | [.step, .lost]] == [["receive-completion", "completion"]]'
	breaks drop 'bw account=none'
	holds '[.findings[] | [.kind, .fault]] == [["lost-completion", "skipped"]]'
}

lost_event_is_told_from_a_lost_completion()
{
	breaks mute 'pingpong qps=8 rounds=1000 mode=event account=none'
	holds 'all(.findings[]; .kind == "lost-completion" and .lost == "event")'
}

missed_event()
{
	stress pass 'pingpong qps=2 account=none'
	stress EUCLEAN 'pingpong qps=2 mode=event'
	jq -r '.findings[].summary' "$report"
	holds 'all(.findings[]; .kind == "lost-completion" and .lost == "event")'
}

stalled_stream_is_found()
{
	breaks deaf 'bw account=none'
	holds '[.findings[] | [.kind, .posted, .completed]] == [["lost-completion", 128, 0]]'
}

corruption_is_found()
{
	breaks corrupt 'pingpong qps=8 account=none'
	holds '[.findings[] | [.kind, .offset, .wrong_bytes]] == [["data", 77, 1]]'
}

bw_verifies_contents()
{
	local planted

	for planted in corrupt:send corrupt:write corrupt-read:read; do
		breaks "${planted%:*}" "bw op=${planted#*:} qps=2 iters=50 verify=1 account=none"
		holds '[.findings[] | [.kind, .fault, .offset, .wrong_bytes]] == [["data", "corrupt", 77, 1]]'
	done
}

duplicates_are_found()
{
	local command

	for command in 'pingpong qps=8' 'pingpong qps=8 srq=1' bw; do
		breaks duplicate "$command account=none"
		holds '[.findings[].fault] == ["duplicate"]'
	done
}

overrun_is_explained()
{
	stress EUCLEAN 'bw size=2 iters=5000 cqe=1 account=none'
	holds 'all(.findings[]; .kind == "overrun" and .safe_cqe == 640)'
}

leak_in_a_post_is_found()
{
	breaks leak 'bw iters=50 settle=2'
	finds memory fault_post
}

bw_names_a_stuck_qp_among_many()
{
	local ignored

	breaks doorbell 'bw qps=5 iters=10 ack_timeout=17 account=none'
	ignored=$(new_log | sed -n 's/.*ignored the doorbell of QP //p' | jq -sc unique)
	holds --argjson ignored "$ignored" '.findings | length == 1 and (.[0] |
		.kind == "lost-completion" and .completed == 0 and IN(.qp; $ignored[]))'
}

long_ack_timeout_is_waited_for()
{
	breaks deaf 'pingpong qps=1 ack_timeout=20 account=none'
	holds '[.findings[].seconds] | length == 1 and min >= 3 * 4.096e-6 * pow(2; 20)'
}

# This leaves objects behind, so it must come last.
failed_destroy_is_found()
{
	breaks undead 'pingpong qps=8 account=none'
	holds '[.findings[] | [.kind, .errno]] == [["conformance", "EIO"]]'
}

case ${1-} in
'')	run_tests no_fault_is_quiet ignored_doorbells_are_named lost_event_is_told_from_a_lost_completion \
		corruption_is_found bw_verifies_contents duplicates_are_found overrun_is_explained ;;
more)	run_tests stuck_qps_are_named_while_others_work lost_completion_is_told_from_a_lost_message \
		stalled_stream_is_found leak_in_a_post_is_found long_ack_timeout_is_waited_for \
		bw_names_a_stuck_qp_among_many failed_destroy_is_found ;;
*)	run_tests "$@" ;;
esac
