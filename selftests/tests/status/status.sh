#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# "status" on rxe: each thing that it fails for, and that it is quiet otherwise.
#
# row: quick limits-rxe rxe step=4 -- quick
# row: full status rxe
# row: full status-scale rxe memory=6G timeout=3600 -- scale

# The tests are called by name, and jq expands what is in single quotes.
# shellcheck disable=SC2016,SC2317

# shellcheck source=selftests/common/lib.sh
. "${0%/*}/../../common/lib.sh"
# shellcheck source=selftests/common/holders.sh
. "${0%/*}/../../common/holders.sh"

# add_device NAME: add an rxe device on a new interface of that name, until the test ends.
add_device()
{
	needs_test_machine
	ip link add "$1" up type dummy
	trap 'release; remove_devices' EXIT
	rdma link add "$1" type rxe netdev "$1"
}

remove_devices()
{
	local path

	for path in /sys/class/infiniband/extra*; do
		rdma link delete "${path##*/}"
		ip link delete "${path##*/}"
	done
}

# add_siw: add siw0. "hold" replaces the trap that removes it.
add_siw()
{
	needs_test_machine
	ip link add dummy1 up type dummy
	rdma link add siw0 type siw netdev dummy1
	trap remove_siw EXIT
}

remove_siw()
{
	release
	rdma link delete siw0
	ip link delete dummy1
}

the_port_is_described_as_sysfs_has_it()
{
	local port=/sys/class/infiniband/$dev/ports/1

	stress pass status
	holds --argjson gbps "$(cut -d' ' -f1 "$port/rate")" '.runs[0].ports == [{port: 1,
		state: "ACTIVE", physical: "LinkUp", gbps: $gbps, mtu: 1024, lid: null, sm_lid: null,
		netdev: "dummy0", qp1: "RTS"}]'
	holds '.runs[0].gids | any(.gid == "::ffff:192.0.2.1" and .type == "roce-v2")'
	holds --argjson count "$(grep -c '[1-9a-f]' <(cat "$port"/gids/*))" '.runs[0].gids | length == $count'
}

holders_are_named()
{
	hold $'big\n\e[2J' qp=30 cq=9 mr=4
	stress pass status
	holds --argjson pid "$holder" '.runs[0].holders[0] == {owner: "big\n\u001b[2J", pid: $pid,
		ctx: 1, pd: 1, cq: 10, qp: 30, mr: 4, srq: 0, cm_id: 0, ah: 0}'
	holds '.runs[0].holders | any(.owner == "ib_core" and .pid == null and .qp == 1)'
	holds '.runs[0].objects[] | select(.object == "qp") |
		[.in_use, .free, .holds] == [31, .advertised - 31, 30]'
	holds --argjson bytes $((4 * $(getconf PAGESIZE))) \
		'.runs[0].pinned | map([.pinned_bytes, .limit_bytes]) == [[$bytes, null]]'
	send pass status
	no_match grep $'\e' "$report"
}

a_process_at_its_locked_limit_fails()
{
	local page

	page=$(getconf PAGESIZE)
	holder_prefix=(setpriv --bounding-set -ipc_lock prlimit --memlock=$((32 * page)))
	hold modest mr=16
	stress pass status
	hold greedy mr=100
	stress EUCLEAN status
	holds --argjson pid "$holder" --argjson limit $((32 * page)) '.findings | length == 1 and
		(.[0] | [.kind, .cause, .owner, .pid, .pinned_bytes, .limit_bytes] ==
			["capacity", "locked-memory", "greedy", $pid, $limit, $limit])'
}

a_cq_that_has_overrun_fails()
{
	local input

	coproc consumer { exec "$selftests/common/consumer.py" "$dev"; }
	holders+=($!)
	trap release EXIT
	for input in open 'cq 7' 'qps 2 1 16' 'flush 1 3' status 'flush 1 8'; do
		if [[ $input == status ]]; then
			stress pass status
		else
			echo "$input" >&"${consumer[1]}"
			read -r -u "${consumer[0]}" input
			[[ $input == ok* ]]
		fi
	done
	stress EUCLEAN status
	holds '.findings | length == 1 and (.[0] | .kind == "overrun" and .pid > 0 and .size == 7)'
}

# rxe flushes every QP when its interface goes down, and nothing brings QP 1 back.
qp1_in_error_fails()
{
	add_device extra0
	ip link set extra0 down
	ip link set extra0 up
	await 10 grep -q ACTIVE /sys/class/infiniband/extra0/ports/1/state
	rdma resource show qp link extra0/1 | grep 'GSI state ERR' || skip "this rxe keeps its QP 1"
	send EUCLEAN 'status format=json'
	holds '(.findings | map([.kind, .fault, .port]) == [["port", "qp1-error", 1]]) and
		(.runs | map(.ports[0].qp1) == ["RTS", "ERR"])'
}

every_device_is_looked_at()
{
	add_device extra0
	send pass 'status format=json'
	holds '.runs | map(.device.name) == ["rxe0", "extra0"]'
	ip link set extra0 down
	await 10 grep -q DOWN /sys/class/infiniband/extra0/ports/1/state
	send EUCLEAN 'status format=json'
	holds '(.runs | map(.verdict) == ["pass", "fail"]) and
		(.findings | map([.kind, .fault]) == [["port", "not-active"]])'
	holds '.runs[1] | .recent.port_errors == 1 and any(.error_counters[]; .counter == "link_downed")'
	stress pass status
}

a_device_that_comes_back_is_noted()
{
	add_device extra0
	send pass 'status dev=extra0 format=json'
	holds '.runs[0].recent.resets == 0'
	rdma link delete extra0
	rdma link add extra0 type rxe netdev extra0
	send pass 'status dev=extra0 format=json'
	holds '.runs[0] | .recent.resets == 1 and any(.notes[]; test("came back"))'
}

error_counters_are_those_of_the_driver()
{
	local counters=/sys/class/infiniband/$dev/ports/1/hw_counters name count

	stress pass 'check only=not-ready account=none'
	stress pass status
	holds '.runs[0].error_counters | any(.counter | test("rnr"))'
	while read -r name count; do
		[[ $(<"$counters/$name") == "$count" ]] || fail "$name is not $count"
	done < <(jq -r '.runs[0].error_counters[] | "\(.counter) \(.count)"' "$report" | grep -v ^carrier)
}

it_answers_beside_a_run_and_a_watch()
{
	local watcher

	launch 'watch timeout=600'
	watcher=$writer
	await 60 grep -q 'still running: watching' "$node"
	start 'cycle obj=pd count=100 rounds=1000000 account=none'
	stress pass status
	send pass stop
	wait "$writer" || true
	send pass stop
	wait "$watcher" || true
}

it_changes_nothing()
{
	local before

	before=$(rdma resource show)
	mark_log
	stress pass status
	[[ $(rdma resource show) == "$before" ]]
	no_probe_is_attached
	(($(new_log | grep -c '^rdmastress: ') == 3))
	not_logged 'WARNING|BUG'
}

objects_that_are_nearly_gone_fail()
{
	local dev=siw0 total

	add_siw
	total=$(ibv_devinfo -v -d $dev | awk '$1 == "max_pd:" { print $2 }')
	hold first pd=$((total * 7 / 8))
	trap remove_siw EXIT
	stress pass status
	hold second pd=$((total / 10))
	trap remove_siw EXIT
	timed "about $total objects" stress EUCLEAN status
	holds --argjson pid "${holders[0]}" '.findings | length == 1 and (.[0] |
		[.kind, .cause, .object, .owner, .pid] == ["capacity", "count-limit", "pd", "first", $pid] and
		.free == .advertised - .in_use and (.summary | test("process first.*process second")))'
}

it_passes_beside_a_busy_workload()
{
	local round

	"$selftests/common/neighbour.py" "$dev" >"$tmp/bursts" &
	holders+=($!)
	trap release EXIT
	ib_send_bw -d "$dev" -x 1 -s 64 -D 600 >/dev/null &
	holders+=($!)
	await 30 eval 'ss -ltn | grep :18515 >/dev/null'
	ib_send_bw -d "$dev" -x 1 -s 64 -D 600 192.0.2.1 >/dev/null &
	holders+=($!)
	await 60 eval '(($(rdma resource show qp | grep -c "RT[RS].*ib_send_bw") == 2))'
	for ((round = 0; round < 20; round++)); do
		stress pass status
	done
	holds '.runs[0].holders | map(select(.owner == "ib_send_bw" and .qp == 1)) | length == 2'
	[[ -s $tmp/bursts ]]
}

# timed WHAT COMMAND...: run the command, and say how long it took.
timed()
{
	local started=${EPOCHREALTIME/./}

	"${@:2}"
	echo "$1 in $(((${EPOCHREALTIME/./} - started) / 1000)) ms"
}

many_devices_are_looked_at()
{
	local count=1 wanted

	for wanted in 10 100; do
		for (( ; count < wanted; count++)); do
			add_device extra$count
		done
		timed "$count devices" send pass 'status format=json'
		holds --argjson count $count '.totals.pass == $count and
			(.runs | map(.device.name) | unique | length == $count)'
	done
}

# A QP of siw has no socket, unlike one of rxe. One process may not map the queues of them all.
# QP 1 is one more.
many_qps_are_counted()
{
	local number

	needs_test_machine
	for ((number = 1; number <= 10; number++)); do
		hold rank$number qp=10000
		((held == 10000))
		((number == 1)) || continue
		timed '10,000 QPs' stress pass status
		holds '.runs[0].objects[] | select(.object == "qp") | .in_use == 10001'
	done
	timed '100,000 QPs' stress pass status
	holds '.runs[0].objects[] | select(.object == "qp") | .in_use == 100001'
	holds '.runs[0].holders | map(.qp) == [range(10) | 10000] + [1]'
}

the_text_fits_a_terminal()
{
	needs rdmastress
	hold a-very-long-name qp=3 mr=1
	python3 -c 'import pty, sys; pty.spawn(sys.argv[1:])' \
		sh -c 'stty cols 80; NO_COLOR=1 rdmastress status' </dev/null | tr -d '\r' >"$report"
	cat "$report"
	no_match grep -E '.{81}' "$report"
	says '^ +port +state +physical +gbps +mtu'
	says '^ +object +advertised +in_use +free'
	says '^ +a-very-long-nam +[0-9]+ +1 +1 +1 +3 +1 '
	says '^verdict: pass'
}

tests=(the_port_is_described_as_sysfs_has_it holders_are_named every_device_is_looked_at)
[[ ${1-} == quick ]] || tests+=(a_process_at_its_locked_limit_fails a_cq_that_has_overrun_fails qp1_in_error_fails
	a_device_that_comes_back_is_noted error_counters_are_those_of_the_driver
	it_answers_beside_a_run_and_a_watch it_changes_nothing objects_that_are_nearly_gone_fail
	it_passes_beside_a_busy_workload the_text_fits_a_terminal)
[[ ${1-} != scale ]] || tests=(many_devices_are_looked_at many_qps_are_counted)
run_tests "${tests[@]}"
