#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# samples/cluster.py, over ssh to both guests. The second only serves.
#
# row: full cluster rxe patch=made-up-rare-cq-leak peer=tests/docs/cluster.sh

# The tests are called by name, and jq expands what is in single quotes.
# shellcheck disable=SC2016,SC2317

# shellcheck source=selftests/common/lib.sh
. "${0%/*}/../../common/lib.sh"

shared=${RDMASTRESS_SHARED:?needs scripts/vm --peer}
cluster=$checkout/samples/cluster.py
both='192.0.2.[1-2]'

serve_ssh()
{
	install -d -o root /etc/dropbear ~
	printf '%s\n' /bin/{sh,bash} >/etc/shells
	await 60 test -s "$shared/key.pub"
	install -D -m 600 "$shared/key.pub" ~/.ssh/authorized_keys
	dropbear -R -s
}

# runs STATUS NODES TEXT
runs()
{
	local status=0

	printf '%s' "$3" | "$cluster" "$2" - >"$report" 2>"$tmp/summary" || status=$?
	((status == $1)) || fail "exit status $status, expected $1: $(<"$tmp/summary")"
}

reports_are_merged()
{
	runs 0 "$both" $'\xef\xbb\xbfcycle obj=pd count=8 rounds=4 format=ktap # it\'s "$(text)"\r\nLIMITS obj=mr'
	holds '.version == 1 and .verdict == "pass" and .nodes == {"192.0.2.1": "pass", "192.0.2.2": "pass"}'
	holds '[.runs[] | select(.command | startswith("cycle obj=pd")).node] == ["192.0.2.1", "192.0.2.2"]'
	holds '.totals == {pass: 4, fail: 0, inconclusive: 0, skip: 0}'
	grep -qxF "pass: $both" "$tmp/summary"
}

# The first guest has two more names, so that the second is the one that differs from the rest.
the_node_that_differs_is_named()
{
	local nodes='192.0.2.[1-2],127.0.0.[1-2]'

	runs 0 "$nodes" "$(<"$checkout/samples/status.conf")"
	holds '.differences == [] and .totals.pass == 4'
	ssh 192.0.2.2 ip link set eth0 mtu 4200
	trap 'ssh 192.0.2.2 ip link set eth0 mtu 1500' EXIT
	runs 0 "$nodes" status
	holds '.differences | length == 1 and
		(.[0] | .what == "rxe0/1 mtu" and .values[0] == {value: 4096, nodes: ["192.0.2.2"]})'
	grep -q '^differs: rxe0/1 mtu is 4096 on 192.0.2.2, and 1024 on ' "$tmp/summary"
}

bad_input_is_no_pass()
{
	runs 2 "$both" cylce
	holds '.verdict == "error" and (.errors | length == 2 and all(.errno == "EINVAL"))'
	runs 4 "$both" '# nothing'
	holds '.verdict == "skip"'
	runs 2 'node[' 1
	grep -q 'error: nodes' "$tmp/summary"
	runs 2 "$both" "$(head -c 70000 /dev/zero | tr '\0' ' ')"
	grep -q '64 KiB' "$tmp/summary"
}

# 192.0.2.3 is on the guests' own link, where nobody has it.
lost_node_is_no_pass()
{
	runs 2 '192.0.2.[2-3]' 'cycle obj=pd count=8 rounds=4'
	holds '.nodes == {"192.0.2.2": "pass", "192.0.2.3": "error"} and (.errors[0].message | test("ssh"))'
}

other_user_goes_through_sudo()
{
	printf '#!/bin/sh\necho "sudo $1 $2 as $(id -un)" >&2\n' | install /dev/stdin /usr/bin/sudo
	echo 'user:x:1000:1000::/home/user:/bin/sh' >>/etc/passwd
	install -D -m 644 "$shared/key.pub" /home/user/.ssh/authorized_keys
	exits 2 "$cluster" --user user 192.0.2.1 /dev/null
	says 'sudo -n sh as user'
}

interrupt_ends_the_run()
{
	echo 'cycle rounds=1000000' >"$tmp/commands"
	# As Ctrl-C does. The shell would start a background job with that signal ignored.
	env --default-signal=INT "$cluster" 192.0.2.1 "$tmp/commands" &>/dev/null &
	await 60 is_running
	kill -INT $!
	await 60 grep -q 'stopped or interrupted' $node
}

finding_names_its_node()
{
	rmmod rdmastress
	runs 1 "$both" 'cycle settle=1'
	holds '.verdict == "fail" and [.findings[] | .node, .kind] == ["192.0.2.2", "memory"]'
	holds '.errors[0] | .node == "192.0.2.1" and (.message | test("rdmastress not found"))'
}

crashed_node_is_given_up()
{
	(sleep 10; peer freeze) &
	runs 2 192.0.2.2 'watch timeout=600'
	holds '.errors[0].message | test("Timeout|not responding")'
}

if ip -4 address show eth0 | grep 192.0.2.2/ >/dev/null; then
	serve_ssh && : >"$shared/serving"
	exec sleep infinity
fi

mkdir -p ~/.ssh
ssh-keygen -q -t ed25519 -N '' -f ~/.ssh/id_ed25519
echo 'StrictHostKeyChecking no' >~/.ssh/config
cp ~/.ssh/id_ed25519.pub "$shared/key.pub"
serve_ssh
await 60 test -e "$shared/serving"
run_tests reports_are_merged the_node_that_differs_is_named bad_input_is_no_pass \
	lost_node_is_no_pass other_user_goes_through_sudo \
	interrupt_ends_the_run finding_names_its_node crashed_node_is_given_up
