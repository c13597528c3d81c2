#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Usage: selftests/tests/traffic/data.sh [more | sample | QPS [KEY=VALUE]]
#
# What "pingpong" and "bw" do on a healthy driver, within one host. With QPS, just
# one "pingpong" of that many.
#
# row: quick data-rxe rxe minutes=2
# row: full data-siw siw patch=healthy-siw-accept
# row: full data-siw siw step=3 patch=healthy-siw-accept -- more
# row: full data-siw siw step=4 patch=healthy-siw-accept -- 1000 account=none
# row: full data-rxe-more rxe -- more
# row: full data-faults-more rxe patch=made-up-data-faults -- sample
# row: full many-qps-rxe rxe timeout=1900 -- 4000 account=none

# The tests are called by name, and jq expands what is in single quotes.
# shellcheck disable=SC2016,SC2317

# shellcheck source=selftests/common/lib.sh
. "${0%/*}/../../common/lib.sh"

qps=${1-} keys=${2-}

many_qps_pass()
{
	stress pass "pingpong qps=$qps $keys"
	holds --argjson qps "$qps" '.runs[0].traffic | .completions == .passes * $qps * 8'
	jq -c '.runs[0].traffic' "$report"
}

pingpong_passes_under_the_ledgers()
{
	mark_log
	stress pass 'pingpong qps=8 rounds=3'
	holds '.runs[0] | .ledgers.memory == "on" and .latency_ns.round_trip.median > 0 and
		(.traffic | .passes >= 4 and .completions == .passes * 8 * 3 * 2 and .events == 0)'
	logged 'pass 1: 8/8 completions in round 3 of 3'
}

every_layout_passes()
{
	local layout

	for layout in 'cqs=all size=1' 'cqs=3 split=1 size=70000' 'srq=1 burst=2'; do
		stress pass "pingpong qps=6 account=none $layout"
		stress pass "pingpong qps=6 account=none mode=event $layout"
		holds '.runs[0].traffic | .completions == 48 and .events > 0'
	done
}

bw_passes_under_the_ledgers()
{
	stress pass 'bw op=write size=4k iters=200 bidir=1'
	holds '.runs[0] | .ledgers.memory == "on" and (.bandwidth | length == 1) and (.bandwidth[0] |
		.bytes == 4096 and .iterations == 200 and .peak_mib_s >= .average_mib_s and
		(.average_mib_s / (.mpps * 4096e6 / 1048576) | . > 0.98 and . < 1.02) and
		0 < .median_us and .median_us <= .p99_us and .p99_us <= .max_us)'
}

rdma_cm_is_a_choice()
{
	stress pass 'pingpong qps=3 rdma_cm=1 account=none'
	holds '.runs[0] | .traffic.completions == 24 and (has("mtu") | not)'
	stress pass 'bw op=read qps=2 size=64 iters=10 rdma_cm=1 account=none'
}

# More QPs than the sides create before they connect the first.
many_qps_are_connected()
{
	stress pass 'pingpong qps=500 rounds=1 account=none'
	holds '.runs[0].traffic.completions == 1000'
}

keys_choose_the_path()
{
	local gids=/sys/class/infiniband/$dev/ports/1/gids index

	needs_test_machine
	if [[ $RDMASTRESS_HCA == siw ]]; then
		stress EINVAL 'bw gid=0'
		says 'is iWARP'
		return
	fi
	index=$(grep -l ^2001:0db8 "$gids/"[0-3])
	index=${index##*/}
	stress pass 'bw size=64 iters=1 account=none'
	holds '.runs[0] | .gid.value == "::ffff:192.0.2.1" and .pkey.value == "0xffff" and .mtu == 1024'
	stress pass "bw size=4k iters=4 verify=1 gid=$index pkey=0 mtu=256 account=none"
	holds '.runs[0] | .gid.value == "2001:db8::1" and .mtu == 256'
	stress pass "check only=arming gid=$index account=none"
	holds '.runs[0].gid.value == "2001:db8::1"'
	stress ENODATA 'pingpong gid=200'
	says 'has no GID of index 200'
	stress ENODATA 'check only=arming pkey=9'
	says 'has no P_Key of index 9'
	stress ENODATA 'bw mtu=4096 account=none'
	says 'mtu=4096 is more than the 1024'
}

bw_takes_the_options_of_perftest()
{
	local op

	for op in send write read; do
		stress pass "bw op=$op size=3000 qps=3 iters=40 tx_depth=4 rx_depth=3 bidir=1 verify=1 account=none"
		holds '.runs[0].bandwidth[0].iterations == 40'
	done
	stress pass 'bw size=32 inline=32 iters=50 verify=1 account=none'
	stress pass 'bw size=1k qps=2 duration=1 account=none'
	holds '.runs[0] | .traffic.work_ms >= 1000 and (.traffic.completions / 2 | floor) == .bandwidth[0].iterations and
		(.bandwidth[0] | .average_gbit_s / (.average_mib_s * 8.388608e-3) | . > 0.98 and . < 1.02)'
}

large_messages_are_verified()
{
	local op

	for op in send write read; do
		stress pass "bw op=$op size=all iters=2 verify=1 account=none"
		holds '.runs[0].bandwidth | length == 23'
	done
}

default_depths_fit_many_qps()
{
	stress pass 'bw qps=200 size=1k iters=20 account=none'
	holds '.runs[0].traffic.completions == 4000'
}

every_operation_passes()
{
	local op

	for op in send write read; do
		stress pass "bw op=$op size=100 iters=300 tx_depth=20 rx_depth=3 bidir=1 account=none"
	done
	stress pass 'bw size=all iters=1 account=none'
	holds '[.runs[0].bandwidth[].bytes] == [range(1; 24) | pow(2; .)]'
	stress pass 'bw op=read size=5M iters=1 account=none'
}

# An MR of siw has room for 1 MiB in pages of the size that it advertises.
quirk_is_listed_only_where_it_applies()
{
	local expected=null

	[[ ${RDMASTRESS_HCA-} != siw ]] || expected='["unadvertised-page-sizes"]'
	stress pass 'bw op=write size=2M iters=1 account=none'
	holds --argjson expected "$expected" '.runs[0].quirks? == $expected'
	stress pass 'bw op=write size=100 iters=1 account=none'
	holds '.runs[0] | has("quirks") | not'
}

minimum_fails_the_run()
{
	stress EUCLEAN 'bw size=2 iters=100 min_bw=100000 account=none'
	holds '[.findings[].kind] == ["limit"]'
	stress pass 'bw size=256k iters=4 min_bw=1 account=none'
}

excess_is_refused()
{
	stress E2BIG 'pingpong qps=4000 size=1M mem=64M'
	stress ENODEV 'bw peer=nonesuch'
	stress EINVAL serve
	stress ENODATA 'bw addr=192.0.2.99'
	says 'not an address'
}

small_cq_needs_consent()
{
	needs_test_machine
	echo 1 >/proc/sys/kernel/panic_on_oops
	trap 'echo 0 >/proc/sys/kernel/panic_on_oops' EXIT
	stress EPERM 'bw tx_depth=300 rx_depth=300 cqe=300'
	says 'cqe=600 cannot'
}

idle_server_passes_at_its_timeout()
{
	needs_test_machine
	stress pass 'serve addr=192.0.2.1 timeout=1'
	holds '.runs[0].served == 0'
}

stop_ends_the_traffic()
{
	launch 'pingpong qps=4 rounds=1000000000 account=none'
	await 60 grep -q completions $node
	echo stop >$node
	ends EINTR
}

# Whatever the test machine sends through dummy0 is dropped.
dead_peer_is_not_blamed_on_the_driver()
{
	needs_test_machine
	stress ENODATA 'bw peer=192.0.2.9 timeout=1 account=none'
	holds '.findings == [] and (.runs[0].reason | test("timeout=1"))'
}

# siw gets as far as a TCP connection, and then waits for an answer.
silent_peer_is_not_blamed_on_the_driver()
{
	needs_test_machine
	exec 5< <(python3 -c 'import socket, time
listener = socket.create_server(("192.0.2.1", 7002))
print(flush=True)
time.sleep(30)')
	read -r -u 5
	stress ENODATA 'bw peer=192.0.2.1 tcp_port=7002 timeout=1 account=none'
	holds '.findings == [] and (.runs[0].reason | test("timeout=1"))'
}

sample_passes()
{
	needs_test_machine
	send pass "$(<"$checkout/samples/data-path.conf")"
}

ipv6_and_a_second_device()
{
	needs_test_machine
	stress pass 'pingpong qps=2 addr=2001:db8::1 account=none'
	ip link add near type veth peer name far
	trap 'rdma link delete first; rdma link delete second; ip link delete near' EXIT
	# RoCE packets cross the wire even within one host.
	echo 1 | tee /proc/sys/net/ipv4/conf/{near,far}/accept_local >/dev/null
	rdma link add first type "$RDMASTRESS_HCA" netdev near
	rdma link add second type "$RDMASTRESS_HCA" netdev far
	stress EOPNOTSUPP 'pingpong peer=second'
	says 'second is not active'
	ip link set near up
	ip link set far up
	ip address add 198.51.100.1/24 dev near
	sleep 2
	dev=first stress EOPNOTSUPP 'pingpong peer=second'
	says 'second has no IPv4 address'
	ip address add 198.51.100.2/24 dev far
	sleep 1
	dev=first stress pass 'pingpong qps=4 peer=second timeout=40'
	holds '.runs[0] | .peer_device.name == "second" and .peer_address == "198.51.100.2"'
}

case $qps in
'')	run_tests pingpong_passes_under_the_ledgers every_layout_passes bw_passes_under_the_ledgers \
		every_operation_passes minimum_fails_the_run excess_is_refused small_cq_needs_consent \
		idle_server_passes_at_its_timeout stop_ends_the_traffic \
		quirk_is_listed_only_where_it_applies rdma_cm_is_a_choice \
		bw_takes_the_options_of_perftest ;;
more)	run_tests ipv6_and_a_second_device dead_peer_is_not_blamed_on_the_driver \
		silent_peer_is_not_blamed_on_the_driver many_qps_are_connected \
		large_messages_are_verified default_depths_fit_many_qps keys_choose_the_path ;;
sample)	run_tests sample_passes ;;
*)	run_tests many_qps_pass ;;
esac
