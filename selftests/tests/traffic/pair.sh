#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Usage: pair.sh [more | paths | late | QPS [KEY=VALUE]]
#
# "pingpong" and "bw" against "serve" in another guest. With QPS, just one "pingpong"
# of that many.
#
# row: quick pair-rxe rxe peer=common/pair-peer.sh minutes=2
# row: full pair-faults rxe patch=made-up-data-faults peer=common/pair-peer.sh -- more
# row: full pair-paths rxe peer=common/pair-peer.sh -- paths
# row: full pair-siw siw patch=healthy-siw-accept peer=common/pair-peer.sh
# row: full pair-siw siw step=2 patch=healthy-siw-accept peer=common/pair-peer.sh -- 1000 \
#	account=none
# row: full accept-late siw patch=siw-slow-accept append=siw.accept_pause_ms=5500 \
#	peer=common/pair-peer.sh -- late
# row: full many-pair-rxe rxe timeout=1900 peer=common/pair-peer.sh -- 4000 account=none
# row: debug debug-pair rxe timeout=3600 peer=common/pair-peer.sh \
#	tests=server_outlives_a_bad_peer

# The tests are called by name, and jq expands what is in single quotes.
# shellcheck disable=SC2016,SC2317

# shellcheck source=selftests/common/lib.sh
. "${0%/*}/../../common/lib.sh"
# shellcheck source=selftests/common/remote.sh
. "${0%/*}/../../common/remote.sh"

qps=${1-} keys=${2-}

many_qps_pass()
{
	serve "addr=192.0.2.2 clients=1 $keys"
	stress pass "pingpong peer=192.0.2.2 qps=$qps $keys"
	jq -c '.runs[0].traffic' "$report"
	remote_ends
	holds --argjson qps "$qps" '.verdict == "pass" and (.runs[0].clients[0] |
		.verdict == "pass" and .traffic.completions == .traffic.passes * $qps * 8)'
}

both_sides_report()
{
	serve 'addr=192.0.2.2 clients=1'
	mark_log
	# The server rejects the client while it reads its ledgers, which must flush nothing.
	stress pass 'pingpong peer=192.0.2.2 qps=8 mode=event srq=1'
	not_logged 'queue full' || fail "a CQ overran"
	remote_ends
	holds '.verdict == "pass" and .runs[0].ledgers.memory == "on" and (.runs[0].clients[0] |
		.address == "192.0.2.1" and .verdict == "pass" and (.command | test("qps=8 .*srq=1")) and
		.traffic.completions == .traffic.passes * 64 and (.audit.rounds | length >= 4))'
}

bandwidth_over_ipv6()
{
	local op figure

	serve 'addr=2001:db8::2 allow=2001:db8::/64 clients=3 tcp_port=7000 account=none'
	for op in send write read; do
		stress pass "bw peer=2001:db8::2 tcp_port=7000 op=$op size=8k iters=100 bidir=1 account=none"
	done
	figure=$(jq '.runs[0].bandwidth[0].average_mib_s' "$report")
	remote_ends
	holds --argjson figure "$figure" '.verdict == "pass" and
		.runs[0].clients[2].bandwidth[0].average_mib_s == $figure'
}

refusals_carry_their_reason()
{
	serve 'addr=192.0.2.2 allow=192.0.2.1 mem=8M clients=1 account=none'
	stress ENODATA 'pingpong peer=192.0.2.2 qps=1000 account=none'
	says 'the server refused: .*over the memory budget'
	ip address add 192.0.2.7/24 dev eth0
	trap 'ip address delete 192.0.2.7/24 dev eth0' EXIT
	sleep 1
	stress ENODATA 'bw peer=192.0.2.2 addr=192.0.2.7 account=none'
	says '192.0.2.7 is not in allow='
	stress ENODATA 'bw peer=192.0.2.2 addr=192.0.2.1 tcp_port=7001 account=none'
	says 'is serve running there'
	stress pass 'pingpong peer=192.0.2.2 addr=192.0.2.1 qps=2 account=none'
	remote_ends
	holds '.verdict == "pass" and .runs[0].refused == {not_allowed: 1, malformed: 0, excessive: 1}'
}

server_outlives_a_bad_peer()
{
	serve 'addr=192.0.2.2 clients=2 account=none'
	"$selftests/common/bad-peer.py" 192.0.2.2 18616
	stress pass 'pingpong peer=192.0.2.2 qps=2 account=none'
	remote_ends
	holds '.verdict == "pass" and (.runs[0] | .refused.malformed == 10 and .refused.excessive == 2 and
		[.clients[].verdict] == ["inconclusive", "pass"] and
		(.clients[0].reason | test("closed the connection|nothing came|control connection failed")))'
}

# faulty_client FAULT EXPECTED: require that a fault of this guest's driver does not fail the server.
faulty_client()
{
	local switch=/sys/module/rdma_rxe/parameters/data_fault

	set_switch $switch made-up-data-faults "$1"
	serve 'addr=192.0.2.2 clients=1 account=none'
	stress EUCLEAN 'pingpong peer=192.0.2.2 qps=8 size=100 account=none'
	echo >$switch
	remote_ends
	holds --arg fault "$2" '.verdict == "inconclusive" and .findings == [] and
		.runs[0].clients[0].unproven.fault == $fault'
}

client_cannot_fail_the_server()
{
	faulty_client corrupt corrupt
	faulty_client deaf stall
}

# drop_large_frames: have this guest drop each IPv4 packet of 1,024 bytes or more that comes in.
drop_large_frames()
{
	tc qdisc add dev eth0 ingress
	trap 'tc qdisc delete dev eth0 ingress' EXIT
	tc filter add dev eth0 ingress protocol ip prio 1 u32 match u16 0 0xfc00 at 2 action pass
	tc filter add dev eth0 ingress protocol ip prio 2 matchall action drop
}

# serve_remote COMMAND [KEYS]: serve that command of the second guest, and examine its report.
serve_remote()
{
	launch "serve addr=192.0.2.1 clients=1 account=none ${2-}"
	await 60 is_listening
	remote "$1 peer=192.0.2.1 account=none"
	remote_ends
}

dropped_frames_exceed_the_retries()
{
	local command

	drop_large_frames
	for command in 'bw op=write ack_timeout=18' 'pingpong qps=2 size=4096'; do
		serve_remote "$command"
		holds '[.findings[] | [.kind, .status]] == [["data", "RETRY_EXC_ERR"]]'
		wait "$writer" || true
		cat $node >"$report"
		holds '.findings == []'
	done
}

dropped_replies_exceed_the_retries()
{
	drop_large_frames
	serve 'addr=192.0.2.2 clients=1 account=none'
	stress EUCLEAN 'pingpong peer=192.0.2.2 qps=2 size=4096 ack_timeout=17 account=none'
	holds '[.findings[] | .kind == "data" and (.summary | test("RETRY_EXC_ERR"))] == [true]'
	remote_ends
}

# gid_index PATTERN: print the index of this guest's first GID that matches.
gid_index()
{
	grep -l "$1" "/sys/class/infiniband/$dev/ports/1/gids/"[0-7] | sed -n '1s,.*/,,p'
}

# drop_roce PROTOCOL MATCH...: have this guest drop the RoCE packets that come in over ip or ipv6.
drop_roce()
{
	tc qdisc add dev eth0 ingress
	trap 'tc qdisc delete dev eth0 ingress' EXIT
	tc filter add dev eth0 ingress protocol "$1" u32 match "${1/v/}" dport 4791 0xffff "${@:2}" action drop
}

each_way_of_connecting_works()
{
	serve 'addr=192.0.2.2 clients=4 account=none'
	stress pass 'pingpong peer=192.0.2.2 qps=500 rounds=1 account=none'
	holds '.runs[0] | .traffic.completions == 1000 and .gid.value == "::ffff:192.0.2.1"'
	stress pass 'pingpong peer=192.0.2.2 qps=4 rdma_cm=1 account=none'
	stress pass 'bw peer=192.0.2.2 op=write qps=2 size=2k duration=1 bidir=1 verify=1 mtu=512 account=none'
	stress pass "bw peer=192.0.2.2 op=read size=2k iters=20 gid=$(gid_index ^2001) account=none"
	remote_ends
	holds '.verdict == "pass" and (.runs[0].clients | .[2].mtu == 512 and .[3].gid.value == "2001:db8::2")'
}

server_limits_its_burst()
{
	serve 'addr=192.0.2.2 clients=1 account=none'
	stress pass 'bw peer=192.0.2.2 bidir=1 qps=200 size=4k iters=16 account=none'
	remote_ends
	holds '.verdict == "pass" and .runs[0].clients[0].verdict == "pass"'
}

server_uses_its_indices()
{
	local index

	index=$(gid_index c000:0201)
	serve_remote 'bw iters=4' "gid=$index pkey=0"
	ends pass
	holds --argjson index "$index" '.runs[0].clients[0] |
		.verdict == "pass" and .gid.index == $index and .pkey.index == 0'
	# Left to itself, the server would answer from its IPv4 address.
	serve_remote 'bw iters=4' "gid=$(gid_index ^2001)"
	holds '.verdict == "inconclusive" and (.runs[0].reason | test("GID .* cannot reach"))'
	wait "$writer" || true
	# rxe has one P_Key.
	serve_remote 'bw iters=4' pkey=5
	holds '.verdict == "inconclusive" and (.runs[0].reason | test("the server reports: .*(P_Key|pkey)"))'
	wait "$writer" || true
}

allow_applies_to_the_gid()
{
	serve 'addr=192.0.2.2 allow=192.0.2.1 clients=1 account=none'
	stress ENODATA "bw peer=192.0.2.2 gid=$(gid_index ^2001) account=none"
	says 'GID 2001:db8::1 is not in allow='
	remote_ends
}

# As reported of perftest: status 12, although ping works.
small_mtu_on_the_way_is_named()
{
	drop_large_frames
	serve 'addr=192.0.2.2 clients=2 account=none'
	stress EUCLEAN 'bw peer=192.0.2.2 op=read account=none'
	holds '.runs[0].diagnosis == {cause: "mtu", largest_bytes: 976, working_mtu: 512}'
	stress pass 'bw peer=192.0.2.2 op=read iters=4 mtu=512 account=none'
	remote_ends
}

# The same symptom, with another cause.
blocked_udp_port_is_named()
{
	serve 'addr=192.0.2.2 account=none'
	drop_roce ip
	stress ENODATA 'bw peer=192.0.2.2 account=none'
	holds '.runs[0].diagnosis.cause == "filter"'
	says 'UDP port 4791 is blocked'
}

# As reported of NCCL: status 12 from the default GID, and none from another.
working_gid_is_named()
{
	serve 'addr=192.0.2.2 clients=1 account=none'
	drop_roce ipv6
	stress EUCLEAN 'bw peer=192.0.2.2 gid=0 account=none'
	holds --argjson index "$(gid_index c000:0201)" '.runs[0].diagnosis | .cause == "gid" and
		[.gids[] | select(.result == "arrives").index] == [$index] and .gids[0].result == "lost"'
	says "these do: gid=$(gid_index c000:0201) "
	remote_ends
}

working_address_is_named()
{
	serve 'addr=192.0.2.2 account=none'
	drop_roce ip match ip dst 192.0.2.1/32
	ip address add 192.0.2.7/24 dev eth0
	trap 'ip address delete 192.0.2.7/24 dev eth0; tc qdisc delete dev eth0 ingress' EXIT
	sleep 1
	stress ENODATA 'bw peer=192.0.2.2 addr=192.0.2.1 account=none'
	holds '.runs[0].diagnosis.cause == "gid"'
	says 'that of addr=192.0.2.7 does'
}

absent_host_is_a_dead_peer()
{
	stress ENODATA 'pingpong peer=192.0.2.9 account=none'
	holds '.runs[0].diagnosis.cause == "dead-peer"'
}

# TCP goes on retransmitting for many minutes.
dropped_frames_are_inconclusive_on_iwarp()
{
	drop_large_frames
	serve 'addr=192.0.2.2 clients=1 account=none'
	stress ENODATA 'pingpong peer=192.0.2.2 qps=2 size=4096 account=none'
	says 'may still be retransmitting'
	remote_ends
	holds '.findings == []'
}

# The server cannot tell this fault of its own from a client that posts no receives.
stuck_send_does_not_fail_the_server()
{
	set_switch /sys/module/rdma_rxe/parameters/data_fault made-up-data-faults doorbell
	serve_remote 'pingpong qps=40 rounds=1 size=100 ack_timeout=17'
	holds '[.findings[].kind] == ["lost-completion"]'
	ends ENODATA
	holds '.runs[0].clients[0].unproven.stuck | length > 0 and all(.step == "send")'
}

# freeze_in_a_sweep KEYS: require that the server's silence is reported as exceeded retries.
freeze_in_a_sweep()
{
	serve 'addr=192.0.2.2 account=none'
	trap 'peer thaw' EXIT
	{
		await 90 grep -qE 'pass 1: ([48]|[0-9]{2,}) bytes' $node
		peer freeze
	} &
	stress EUCLEAN "bw peer=192.0.2.2 size=all iters=1500 tx_depth=255 rx_depth=255 account=none $1"
	jq -r '.findings[].summary' "$report"
	holds '.runs[0].bandwidth[0].bytes == 2 and (.findings[0] | .status == "RETRY_EXC_ERR" and
		.completed >= 1500 and .posted > .completed and .posted <= .completed + 255)'
}

frozen_peer_exceeds_the_retries()
{
	freeze_in_a_sweep ''
	holds '.findings | length == 1'
}

frozen_peer_overruns_a_small_cq()
{
	# The smallest CQ that holds either queue. rxe grants one less than a power of two.
	freeze_in_a_sweep cqe=255
	holds '.runs[0].diagnosis.cause == "dead-peer"'
	holds '.findings[1] | .kind == "overrun" and .after_error and .safe_cqe == 510 and
		.sends + .receives > .entries'
}

# The server resumes too late to confirm the stall.
unconfirmed_stall_is_described()
{
	grep -qs 5500 /sys/module/siw/parameters/accept_pause_ms ||
		skip "needs bugs/siw-slow-accept.patch, and siw.accept_pause_ms=5500"
	serve 'addr=192.0.2.2 clients=1 account=none'
	stress ENODATA 'pingpong peer=192.0.2.2 qps=1 account=none'
	says 'the server reports: its peer gave up; before that, 1 of 1 QPs of the client wait'
}

case $qps,$RDMASTRESS_HCA in
late,*)	run_tests unconfirmed_stall_is_described ;;
paths,*) run_tests each_way_of_connecting_works allow_applies_to_the_gid \
		server_limits_its_burst server_uses_its_indices \
		small_mtu_on_the_way_is_named working_gid_is_named absent_host_is_a_dead_peer \
		blocked_udp_port_is_named working_address_is_named ;;
more,*)	run_tests bandwidth_over_ipv6 refusals_carry_their_reason client_cannot_fail_the_server \
		dropped_frames_exceed_the_retries dropped_replies_exceed_the_retries \
		stuck_send_does_not_fail_the_server frozen_peer_exceeds_the_retries ;;
,rxe)	run_tests both_sides_report server_outlives_a_bad_peer frozen_peer_overruns_a_small_cq ;;
,*)	run_tests both_sides_report bandwidth_over_ipv6 refusals_carry_their_reason \
		dropped_frames_are_inconclusive_on_iwarp ;;
*)	run_tests many_qps_pass ;;
esac
