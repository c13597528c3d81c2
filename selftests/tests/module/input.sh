#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Commands as people type them, where the result depends on the machine's devices.
#
# row: quick control rxe step=5
# row: full input-ipoib mthca -- ipoib_interface_selects_its_port

# The tests are called by name, and jq expands what is in single quotes.
# shellcheck disable=SC2016,SC2317

# shellcheck source=selftests/common/lib.sh
. "${0%/*}/../../common/lib.sh"

quick='cycle count=2 rounds=1 account=none format=json'

# selects NAME DEVICE: require that dev=NAME runs on port 1 of DEVICE, and on nothing else.
selects()
{
	send pass "$quick dev=$1"
	holds --arg dev "$2" '[.runs[].device | [.name, .port]] == [[$dev, 1]]'
}

a_port_can_follow_its_device()
{
	selects "$dev/1" "$dev"
	selects "$dev:1 port=1" "$dev"
	send EINVAL "$quick dev=$dev/9"
	says 'no such port'
	send EINVAL "$quick dev=$dev/1 port=2"
	says 'is port 1, but port=2'
}

an_interface_selects_its_device_unless_it_has_two()
{
	needs_test_machine
	selects dummy0 "$dev"
	send ENODEV "$quick dev=lo"
	rdma link add second type siw netdev dummy0
	trap 'rdma link delete second' EXIT
	send EINVAL "$quick dev=dummy0"
	says "ambiguous: both $dev/1 and second/1"
	# The name of a device comes before any other reading of it.
	rdma dev set second name dummy0
	trap 'rdma link delete dummy0' EXIT
	selects dummy0 dummy0
}

ipoib_interface_selects_its_port()
{
	local interface

	needs_test_machine
	modprobe ib_ipoib
	interface=$(ip -json link show type ipoib | jq -r '.[0].ifname')
	selects "$interface" "$dev"
}

a_misspelt_device_gets_a_suggestion()
{
	send ENODEV "$quick dev=${dev}x/1"
	says "no such device \(did you mean $dev\?\)"
}

one_line_can_hold_several_runs()
{
	send pass "version; $quick cq, pd dev = $dev timeout=1m;"
	holds '[.runs[].name | split(" on ")[0]] == ["version", "cycle obj=cq", "cycle obj=pd"]'
	holds '.runs[1].command | test(" timeout=60 ")'
	holds '.runs[0].version | test("^[0-9]+[.][0-9]+[.][0-9]+$")'
}

help_explains_one_command()
{
	send pass 'help bw'
	says ' tx_depth '
	no_match grep ' send_sge ' "$report"
	no_match grep '.\{81\}' "$report"
}

if (($#)); then
	run_tests "$@"
else
	run_tests a_port_can_follow_its_device an_interface_selects_its_device_unless_it_has_two \
		a_misspelt_device_gets_a_suggestion one_line_can_hold_several_runs help_explains_one_command
fi
