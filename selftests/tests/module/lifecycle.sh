#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Loading and unloading, and devices that come and go. For rxe in scripts/vm.
#
# row: quick control rxe step=4
# row: full many-devices rxe tests=many_devices_can_be_checked
# row: debug debug-control rxe step=2
# row: bench idle rxe \
#	tests=probes_last_only_as_long_as_a_run,tracepoints_last_only_as_long_as_a_run,module_holds_little_and_leaks_nothing

# The tests are called by name, and jq expands what is in single quotes.
# shellcheck disable=SC2016,SC2317

# shellcheck source=selftests/common/lib.sh
. "${0%/*}/../../common/lib.sh"
# shellcheck source=selftests/common/memory.sh
. "${0%/*}/../../common/memory.sh"

add_device()
{
	rdma link add "$1" type rxe netdev "$2"
}

loading_runs_nothing()
{
	needs_test_machine
	rmmod rdmastress
	mark_log
	insmod "$RDMASTRESS_KO"
	cat $node >"$report"
	says '^  cycle  *create and destroy'
	no_probe_is_attached
	not_logged 'rdmastress: cycle'
	grep -q N /sys/module/rdmastress/taint
}

probes_last_only_as_long_as_a_run()
{
	local command

	needs_test_machine
	for command in 'cycle rounds=1000000' watch; do
		launch "$command"
		await 60 is_probing
		[[ $command == watch ]] || await 60 is_running
		send pass stop
		ends EINTR
		no_probe_is_attached || fail "$command left a probe attached"
	done
}

# Print, for the last tracepoint of each set to be detached, whether it is enabled. The
# kernel lists that nowhere, so a kprobe reads the static keys.
tracepoints_on()
{
	local keys=(@__tracepoint_{kfree,workqueue_execute_end,error_report_end}+8:s32)

	echo "p:peek __x64_sys_newuname ${keys[*]}" >$tracing/kprobe_events
	: >$tracing/trace
	echo 1 >$tracing/events/kprobes/peek/enable
	uname >/dev/null
	echo 0 >$tracing/events/kprobes/peek/enable
	tail -n 1 $tracing/trace | grep -oP 'arg\d=\K\S+' | xargs
	echo -:peek >>$tracing/kprobe_events
}

tracepoints_last_only_as_long_as_a_run()
{
	needs_test_machine
	start 'cycle rounds=1000000'
	[[ $(tracepoints_on) == '1 1 1' ]]
	send pass stop
	ends EINTR
	[[ $(tracepoints_on) == '0 0 0' ]] || fail "a tracepoint is still enabled"
}

# Cycling PDs never sleeps, and detaching a hook waits for every task that does not reschedule.
run_holds_up_no_other_probe()
{
	local seconds=4

	needs_test_machine
	# The debug kernel takes longer than that to attach them.
	[[ ! -e $kmemleak ]] || seconds=20
	start 'cycle obj=pd rounds=1000000000 account=none'
	timeout $((12 + 2 * seconds)) sh -c "echo watch timeout=$seconds >$node" ||
		fail "the watch did not pass, or could not detach its probes"
	cat $node >"$report"
	says '^ok 1 watch on '
	says '^not ok 2 cycle .*still running'
	send pass stop
	ends EINTR
}

several_devices_need_a_name()
{
	needs_test_machine
	ip link add second up type dummy
	add_device other second
	send EINVAL 1
	says 'several devices.*other'
	send pass 'cycle dev=ALL count=8 rounds=4 format=json'
	holds --arg dev "$dev" '[.runs[].device.name] == [$dev, "other"]'
	ip link delete second
	await 10 test ! -e /sys/class/infiniband/other
}

# Too slow for the quick tier.
many_devices_can_be_checked()
{
	local i

	needs_test_machine
	trap 'ip link delete group 29' EXIT
	for i in {2..29}; do
		ip link add "many$i" group 29 up type dummy
		add_device "many$i" "many$i"
	done
	dev=all start check
	send pass stop
	ends EINTR
	holds '[.errors[].errno] == ["EINTR"] and (.runs[0].command | startswith("check "))'

	# As many runs as those checks have, but short ones.
	for _ in {1..45}; do
		echo 'cycle dev=all obj=pd count=1 rounds=1 account=none format=json'
	done >"$tmp/script"
	cat "$tmp/script" >$node
	cat $node >"$report"
	holds '.totals.pass == 29 * 45 and ([.runs[].device.name] | unique | length == 29)'
	holds '(.runs[:1024] | all(has("rounds"))) and (.runs[1024:] | all(has("rounds") | not))'

	cat "$tmp"/{script,script,script} >"$tmp/more"
	exits 1 dd if="$tmp/more" of=$node bs=64k
	says 'list too long'
}

open_file_keeps_the_module()
{
	needs_test_machine
	exec 3<$node
	exits 1 rmmod rdmastress
	says 'in use'
}

removal_ends_a_run_cleanly()
{
	local work

	needs_test_machine
	mark_log
	for work in 'obj=qp threads=2' 'obj=conn threads=2'; do
		start "cycle $work rounds=1000000"
		timeout 60 rdma link delete "$dev"
		ends ENODEV
		holds '.errors[0].errno == "ENODEV" and .findings == [] and (.runs | length == 1)'
		send ENODEV 1
		says 'no RDMA device'
		add_device "$dev" dummy0
	done
	stress pass 'cycle count=8 rounds=4'
	not_logged 'WARNING|BUG'
}

module_holds_little_and_leaks_nothing()
{
	local before idle

	needs_test_machine
	rmmod rdmastress
	trace_rust_memory 8192
	before=$(rust_bytes)

	insmod "$RDMASTRESS_KO"
	stress pass 'cycle obj=all count=4 threads=2 rounds=4'
	idle=$(($(rust_bytes) - before))
	echo "idle: $idle bytes, beside $(</sys/module/rdmastress/coresize) of code, data and symbols"
	((idle > 0)) || fail "the latest report is held, but the trace does not show it"
	((idle < 1 << 20))
	send EINVAL nonsense
	send pass $'help\ndevices'
	rmmod rdmastress

	end_trace
	no_match grep -E '^dropped events: [1-9]' $tracing/per_cpu/*/stats || fail "the trace lost events"
	(($(rust_bytes) == before)) || fail "$(($(rust_bytes) - before)) bytes were not freed"
	no_match pgrep rdmastress || fail "a thread is left"
	insmod "$RDMASTRESS_KO"
	stress pass 'cycle count=8 rounds=4'
}

tests=(loading_runs_nothing probes_last_only_as_long_as_a_run run_holds_up_no_other_probe
       several_devices_need_a_name open_file_keeps_the_module removal_ends_a_run_cleanly
       module_holds_little_and_leaks_nothing)
# The debug kernel has no kprobe events.
[[ -e $kmemleak ]] || tests+=(tracepoints_last_only_as_long_as_a_run)
run_tests "${tests[@]}"
