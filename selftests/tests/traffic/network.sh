#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Usage: network.sh [more | fabric | siw]
#
# The driver is not blamed for the network, and "check" does not pass without its
# traffic. For rxe in scripts/vm; "fabric" needs bugs/healthy-rxe-fabric.patch.
#
# row: quick data-rxe rxe step=3
# row: full network-rxe rxe -- more
# row: full network-fabric rxe patch=healthy-rxe-fabric -- fabric
# row: full network-siw siw -- siw

# The tests are called by name, and jq expands what is in single quotes.
# shellcheck disable=SC2016,SC2317

# shellcheck source=selftests/common/lib.sh
. "${0%/*}/../../common/lib.sh"

parameters=/sys/module/rdma_rxe/parameters

has_state()
{
	grep -q "$2" "/sys/class/infiniband/$1/ports/1/state"
}

has_gid()
{
	grep -qs "$2" "/sys/class/infiniband/$1/ports/1/gids/"[0-7]
}

remove_devices()
{
	local device

	echo stop >$node
	for device in first second; do
		[[ ! -e /sys/class/infiniband/$device ]] || rdma link delete $device
	done
	ip link delete near
}

# Make the device "first" the one under test, until the test ends. Its interface "near" has
# no address, is down, and is wired to "far".
add_device()
{
	needs_test_machine
	ip link add near mtu 9000 type veth peer name far mtu 9000
	trap remove_devices EXIT
	ip link set near addrgenmode none
	ip link set far addrgenmode none up
	rdma link add first type "$RDMASTRESS_HCA" netdev near
	dev=first
}

bring_up()
{
	ip link set near up
	await 30 has_state first ACTIVE
}

add_working_device()
{
	add_device
	bring_up
	ip address add 198.51.100.1/24 dev near
	await 30 has_gid first c633:6401
}

# Put the device "second" at the other end of the wire.
add_two_devices()
{
	add_working_device
	ip address add 198.51.100.2/24 dev far
	rdma link add second type "$RDMASTRESS_HCA" netdev far
	await 30 has_gid second c633:6402
}

accept_local()
{
	sysctl -q net.ipv4.conf.{near,far}.accept_local=1
}

# Have "far" drop each IPv4 packet whose length is 4,096 to 8,191 bytes.
drop_large_frames()
{
	add_two_devices
	accept_local
	tc qdisc add dev far ingress
	tc filter add dev far ingress protocol ip u32 match u16 0x1000 0xf000 at 2 action drop
}

# is_inconclusive PATTERN: require that of every run, with PATTERN in its reason.
is_inconclusive()
{
	holds --arg pattern "$1" '.findings == [] and
		all(.runs[]; .verdict == "inconclusive" and (.reason | test($pattern)))'
}

down_port_is_inconclusive()
{
	add_device
	stress ENODATA 'check only=traffic'
	is_inconclusive 'port 1 of first is not active: its state is DOWN; skip=traffic'
	stress pass 'check only=queries,opcodes,cycle-conn skip=traffic account=none'
	holds '.runs | length == 1'
}

roce_needs_no_address()
{
	add_device
	bring_up
	stress ENODATA 'check only=cycle-conn,opcodes,bad-connects'
	is_inconclusive 'port 1 of first has no IP address'
	ip -6 route add fe80::/64 dev near
	stress pass 'check only=arming account=none'
	holds '.runs[0] | .trials.run > 0 and .gid.index == 0 and (.gid.value | startswith("fe80::"))'
	stress pass 'pingpong qps=2 account=none'
	holds '.runs[0] | .gid.index == 0 and (has("address") | not)'
}

iwarp_needs_an_address()
{
	add_device
	bring_up
	stress ENODATA 'check only=traffic'
	is_inconclusive 'port 1 of first has no IP address'
}

mtu_change_is_inconclusive()
{
	add_working_device
	start 'check only=opcodes'
	ip link set near mtu 1500
	ends ENODATA
	is_inconclusive '^the MTU changed during the run, which can explain'
}

start_pingpong()
{
	launch "pingpong qps=2 rounds=1000000000 account=none $1"
	await 60 grep -q 'still running: pass' $node
}

# The sender's packets become too long for the receiver.
mtu_change_at_a_local_peer_is_inconclusive()
{
	add_two_devices
	accept_local
	start_pingpong 'peer=second size=4096 ack_timeout=17'
	ip link set far mtu 1500
	ends ENODATA
	is_inconclusive '^the MTU changed during the run, which can explain'
}

# notices CHANGE COMMAND...: require that a run notes CHANGE after COMMAND, and blames nothing.
notices()
{
	start_pingpong ''
	"${@:2}"
	# The core updates the GID table in the background.
	sleep 1
	echo stop >$node
	wait "$writer" || true
	cat $node >"$report"
	holds --arg note "$1 during the run" '.findings == [] and any(.runs[0].notes[]; . == $note)'
}

each_change_is_named()
{
	add_working_device
	notices 'the MTU changed' ip -batch <(printf 'link set near mtu %s\n' 8000 9000)
	notices 'the GID table changed' ip address add 198.51.100.9/24 dev near
	notices 'the route changed' ip route change table local local 198.51.100.1 dev near mtu 8000 \
		proto kernel scope host
	notices 'the MAC address changed' ip link set near address 02:00:00:00:00:09
	notices 'the port went down' ip link set far down
}

# A change that excused everything would hide the faults of drivers on a busy host.
other_interfaces_excuse_nothing()
{
	add_working_device
	start_pingpong ''
	ip link set far mtu 8000 address 02:00:00:00:00:09
	ip address add 203.0.113.1/24 dev far
	ip route add 198.18.0.0/24 via 203.0.113.2
	echo stop >$node
	ends EINTR
	holds 'all(.runs[0].notes[]; test("during the run") | not)'
}

exceeds_its_retries()
{
	stress EUCLEAN "$1 peer=second account=none"
	holds '[.findings[] | [.kind, .status]] == [["data", "RETRY_EXC_ERR"]]'
}

# Seven tries take 7.5 s, which is longer than the shortest stall.
dropped_writes_exceed_the_retries()
{
	drop_large_frames
	exceeds_its_retries 'bw op=write ack_timeout=18'
	# The IP, UDP and transport headers and the CRC take 44 bytes.
	holds '.runs[0] | .mtu == 4096 and .diagnosis == {cause: "mtu", largest_bytes: 4048, working_mtu: 2048}'
	says 'narrowed down: a link on the way has a smaller MTU.*mtu=2048 works'
	stress pass 'bw op=write iters=4 mtu=2048 peer=second account=none'
	holds '.runs[0] | has("diagnosis") | not'
}

dropped_pings_exceed_the_retries()
{
	drop_large_frames
	exceeds_its_retries 'pingpong qps=2 size=4096'
	exceeds_its_retries 'pingpong qps=2 size=4096 ack_timeout=19'
}

endless_retries_are_inconclusive()
{
	drop_large_frames
	stress ENODATA 'pingpong qps=2 size=4096 retry=7 peer=second account=none'
	is_inconclusive 'may still be retransmitting'
}

ports_agree_on_the_smaller_mtu()
{
	add_two_devices
	accept_local
	ip link set far mtu 1500
	stress pass 'bw size=8k iters=4 verify=1 bidir=1 peer=second account=none'
	holds '.runs[0].mtu == 1024'
}

blocked_roce_is_a_filter()
{
	local command

	add_two_devices
	accept_local
	tc qdisc add dev far ingress
	tc filter add dev far ingress protocol ip u32 match ip dport 4791 0xffff action drop
	for command in 'pingpong qps=1' 'bw iters=4'; do
		stress ENODATA "$command ack_timeout=16 peer=second account=none"
		is_inconclusive 'do not reach each other.*RETRY_EXC_ERR.*narrowed down: a filter fits'
		holds '.runs[0].diagnosis | .cause == "filter" and .gids[0].result == "lost"'
	done
}

local_peer_names_the_sysctl()
{
	local entry

	add_two_devices
	stress ENODATA 'pingpong qps=1 peer=second account=none'
	is_inconclusive 'sysctl net.ipv4.conf.all.accept_local=1'
	entry=$(grep -ls c633:6401 /sys/class/infiniband/first/ports/1/gids/[0-7] || true)
	stress ENODATA "pingpong qps=1 peer=second gid=${entry##*/} account=none"
	is_inconclusive 'sysctl net.ipv4.conf.all.accept_local=1'
	trap 'sysctl -q net.ipv4.conf.all.accept_local=0; remove_devices' EXIT
	sysctl -q net.ipv4.conf.all.accept_local=1
	stress pass 'pingpong qps=1 peer=second account=none'
}

needs_fabric()
{
	[[ -e $parameters/no_full_member ]] || skip "needs bugs/healthy-rxe-fabric.patch"
}

roce_v2_and_a_full_member_are_chosen()
{
	needs_fabric
	grep -q v1 "/sys/class/infiniband/$dev/ports/1/gid_attrs/types/0"
	stress pass 'check only=arming account=none'
	holds '.runs[0] | .gid.type == "roce-v2" and .gid.value == "::ffff:192.0.2.1" and
		.pkey == {index: 1, value: "0xffff"}'
	stress pass 'pingpong qps=2 account=none'
	holds '.runs[0] | .gid.type == "roce-v2" and .pkey.index == 1'
	stress ENODATA 'pingpong qps=2 pkey=0'
	says 'limited member with pkey=0'
}

lost_partition_is_inconclusive()
{
	needs_fabric
	start 'check only=opcodes'
	set_switch $parameters/no_full_member healthy-rxe-fabric 1 0
	ends ENODATA
	is_inconclusive '^the P_Key table changed during the run'
	stress ENODATA 'check only=opcodes'
	is_inconclusive 'full member of no partition'
}

# The first message takes 4.3 s.
overrun_waits_for_retries()
{
	set_switch $parameters/drop_requests healthy-rxe-fabric 4 0
	stress pass 'overrun side=send ack_timeout=18 rounds=1 account=none'
	(($(<$parameters/drop_requests) == 0))
}

case ${1-} in
'')	run_tests down_port_is_inconclusive roce_needs_no_address mtu_change_is_inconclusive \
		dropped_writes_exceed_the_retries ;;
more)	run_tests mtu_change_at_a_local_peer_is_inconclusive each_change_is_named \
		other_interfaces_excuse_nothing dropped_pings_exceed_the_retries \
		endless_retries_are_inconclusive local_peer_names_the_sysctl \
		ports_agree_on_the_smaller_mtu blocked_roce_is_a_filter ;;
fabric)	run_tests roce_v2_and_a_full_member_are_chosen lost_partition_is_inconclusive \
		overrun_waits_for_retries ;;
siw)	run_tests down_port_is_inconclusive iwarp_needs_an_address ;;
esac
