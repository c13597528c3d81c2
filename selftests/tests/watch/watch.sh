#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# watch, on any adapter of scripts/vm. It ends by removing and restoring the device.
#
# row: quick cycle-rxe rxe step=2
# row: full watch-mthca mthca
# row: full watch-mlx4 mlx4
# row: full watch-mlx5 mlx5
# row: full cycle-siw siw step=2

# The tests are called by name, and jq expands what is in single quotes.
# shellcheck disable=SC2016,SC2317

# shellcheck source=selftests/common/lib.sh
. "${0%/*}/../../common/lib.sh"
# shellcheck source=selftests/common/watch.sh
. "${0%/*}/../../common/watch.sh"

fill_cq=$selftests/common/fill-cq.py
hcactl=$selftests/hca/hcactl
hca=${RDMASTRESS_HCA-}

# create_user_cq QPS MODE: let a process make its CQ, and wait until fill_user_cq.
create_user_cq()
{
	rm -f "$tmp/made"
	exec 5> >("$fill_cq" "$dev" "$@" >"$tmp/made")
	cq_owner=$!
	await 60 test -s "$tmp/made"
}

fill_user_cq()
{
	echo >&5
	wait "$cq_owner"
}

# describes_user_cq FILTER: require that FILTER is true, with what the process made as $made.
describes_user_cq()
{
	holds --argjson made "$(<"$tmp/made")" "$1"
}

full_cq_is_listed_and_passes()
{
	create_user_cq 2 fill
	begin_watch timeout=6
	fill_user_cq
	kill -0 "$observer" || fail "the watch ended before the CQ was full"
	observer_ends pass
	holds '.findings == [] and .runs[0].watched_ms > 0'
	describes_user_cq '.runs[0] | (.cqs[] | select(.pid == $made.pid)) as $cq |
		$cq.owner == "python3" and $cq.size == $made.size and $cq.qp_count == 2 and
		[.qps[] | select(.cq_id == $cq.cq_id) | {qp, send_wr, recv_wr}] == ($made.qps | sort)'
}

process_that_has_gone_is_named()
{
	begin_watch
	"$fill_cq" "$dev" 20 overrun </dev/null >"$tmp/made"
	await 10 logged "overrun: .* process python3 \(pid $(jq .pid "$tmp/made")\)"
	stop_watch
	finds overrun 'ib_uverbs_ioctl'
	describes_user_cq '.findings[0] | .owner == "python3" and .pid == $made.pid and
		.size == $made.size and .count == 20 and .qp_count == 20 and .other_queues == 0 and
		.requests == ([$made.qps[] | .send_wr + .recv_wr] | add) and
		(.qps | length == 16) and [.qps[] | {qp, send_wr, recv_wr}] - $made.qps == []'
	# siw logs its numbers only for debugging.
	[[ $hca != rxe ]] || logged "$(jq -r '.findings[0].logged_as' "$report") rxe_cq_post: queue full"
}

signal_keeps_a_finding_for_each_cq()
{
	create_user_cq 1 overrun
	begin_watch
	fill_user_cq
	"$fill_cq" "$dev" 1 overrun </dev/null >/dev/null
	kill "$observer"
	wait "$observer" || true
	cat $node >"$report"
	describes_user_cq '.verdict == "fail" and .errors[0].errno == "EINTR" and
		.findings[0].pid == $made.pid and .findings[1].pid != $made.pid and
		[.findings[] | [.count, .creation_seen, .stack != []]] == [[1, false, false], [1, true, true]]'
}

events_are_named()
{
	begin_watch
	ip link set dummy0 down
	await 10 logged 'event: port error on port 1'
	ip link set dummy0 up
	ip address replace 2001:db8::1/64 dev dummy0 nodad
	await 10 logged 'event: port active on port 1'
	stop_watch
	holds '.findings == [] and ["port error", "port active"] - [.runs[0].events[].event] == []'
}

runs_beside_a_cycle()
{
	begin_watch
	stress EBUSY watch
	says 'another watch is active'
	stress pass 'cycle count=256'
	cmp "$report" $node

	start 'cycle rounds=1000000 count=256'
	cat $node >"$report"
	holds '[.runs[] | select(.running) | .command[0:5]] == ["cycle", "watch"]'
	kill "$writer"
	wait "$writer" || true
	start 'cycle rounds=1000000 count=256'
	"$fill_cq" "$dev" 1 overrun </dev/null >"$tmp/made"
	send pass stop
	says 'the watch goes on'
	ends EINTR
	holds '.findings == [] and (.runs[0].command | startswith("cycle"))'

	# The watch's own file must not show another's result as its own.
	cat <&4 >"$report"
	holds '.runs[0].running and (.runs[0].progress | test("CQs overrun: 1,"))'
	holds '.runs[0] | .done < .total and .runs == 1'
	stop_watch
	describes_user_cq '[.findings[].pid] == [$made.pid]'
}

switched_off_probes_do_not_pass()
{
	local switch=/sys/kernel/debug/kprobes/enabled

	[[ -e $switch ]] || mount -t debugfs none /sys/kernel/debug
	begin_watch timeout=4
	echo 0 >$switch
	sleep 0.5
	echo 1 >$switch
	observer_ends ENODATA
	says 'could have gone unseen: kprobes'
}

# load_rxe FILE: replace the driver.
load_rxe()
{
	rdma link delete "$dev"
	rmmod rdma_rxe 2>/dev/null || rmmod rdma_rxx
	insmod "$1"
	rdma link add "$dev" type rxe netdev dummy0
}

unverified_driver_does_not_pass()
{
	local file

	needs_test_machine
	file=$(modinfo -n rdma_rxe)
	xz -dcf "$file" >"$tmp/stock.ko"
	objcopy --remove-section .BTF "$tmp/stock.ko" "$tmp/bare.ko"
	load_rxe "$tmp/bare.ko"
	stress ENODATA 'watch timeout=2'
	says 'overruns, .* cannot be seen: rdma_rxe has no BTF'
	holds '.runs[0].cqs[0] | .role == "MAD layer" and .size > 0 and .cq == null'

	sed 's/rdma_rxe/rdma_rxx/g' "$tmp/bare.ko" >"$tmp/other.ko"
	load_rxe "$tmp/other.ko"
	stress ENODATA 'watch timeout=2'
	says 'cannot be seen: rdma_rxx is not one of mlx4_ib, mlx5_ib, ib_mthca, rdma_rxe, siw'
	load_rxe "$tmp/stock.ko"
}

quiet_adapter_passes()
{
	stress pass 'watch timeout=4'
	holds --argjson cqs "$(rdma -j resource show cq dev "$dev")" '.findings == [] and
		[.runs[0].cqs[] | [.cq_id, .size, .owner]] == [$cqs[] | [.cqn, .cqe, (.comm | gsub("[][]"; ""))]]'
	[[ $hca != mlx5 ]] || says 'enhanced IPoIB.* neither listed nor watched'
}

# The cycle's ICM ledger has probes of its own in the driver.
mad_cq_is_named_beside_a_cycle()
{
	local cqn

	stress pass 'watch timeout=4'
	holds '.runs[0].cqs | map(select(.role == "MAD layer")) | length > 0 and
		all(.producer != null and .producer == .consumer and .pending == 0 and .armed == "yes")'
	begin_watch
	start 'cycle rounds=1000000 count=64'
	cqn=$("$hcactl" fault overrun)
	await 10 logged 'overrun: .* module ib_core \(MAD layer\)'
	"$hcactl" fault overrun "$cqn" >/dev/null
	send pass stop
	ends EINTR
	holds '.findings == []'
	stop_watch
	holds --argjson cqn $((cqn)) '.findings | length == 1 and (.[0] | .kind == "overrun" and
		.cq == $cqn and .count == 2 and .owner == "ib_core" and .role == "MAD layer" and
		.pid == null and .size >= 1280 and
		any(.qps[]; .qp == 1 and .type == "gsi" and .send_wr >= 128 and .recv_wr >= 512))'
	logged "CQ (overrun|error) on $(jq -r '.findings[0].logged_as' "$report")\b"
}

removal_ends_a_watch()
{
	local address driver

	begin_watch
	case $hca in
	rxe | siw)
		"$fill_cq" "$dev" 1 overrun </dev/null >/dev/null
		timeout 60 rdma link delete "$dev"
		rdma link add "$dev" type "$hca" netdev dummy0 ;;
	*)
		"$hcactl" fault overrun >/dev/null
		await 10 logged 'overrun: '
		address=$("$hcactl" device)
		driver=$(realpath "/sys/bus/pci/devices/$address/driver")
		echo "$address" >"$driver/unbind"
		echo "$address" >"$driver/bind"
		await 30 test -e "/sys/class/infiniband/$dev" ;;
	esac
	observer_ends ENODEV
	holds '.errors[0].errno == "ENODEV" and [.findings[].kind] == ["overrun"]'
	holds '.verdict == "fail"'
	logged '^rdmastress: verdict: fail: the device was removed'
	not_logged 'WARNING|BUG'
	no_match grep -E 'restrack|cq_(post|event)' /sys/kernel/tracing/enabled_functions || fail "a hook is left"
}

case $hca in
rxe)
	run_tests full_cq_is_listed_and_passes process_that_has_gone_is_named \
		signal_keeps_a_finding_for_each_cq runs_beside_a_cycle events_are_named \
		switched_off_probes_do_not_pass removal_ends_a_watch unverified_driver_does_not_pass ;;
siw)
	run_tests full_cq_is_listed_and_passes process_that_has_gone_is_named removal_ends_a_watch ;;
'')
	run_tests quiet_adapter_passes ;;
*)
	run_tests quiet_adapter_passes mad_cq_is_named_beside_a_cycle removal_ends_a_watch ;;
esac
