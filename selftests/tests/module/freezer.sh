#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Usage: freezer.sh [TEST]...
#
# Job control, the cgroup freezer and suspend, during a run.
#
# row: quick control rxe step=3
# row: full suspend rxe -- suspended_runs_pass

# The tests are called by name, and jq expands what is in single quotes.
# shellcheck disable=SC2016,SC2317

# shellcheck source=selftests/common/lib.sh
. "${0%/*}/../../common/lib.sh"

# A worker that cycles PDs never sleeps, so it has to check for a pause itself.
long='cycle obj=pd rounds=1000000000 account=none'
cgroup=/sys/fs/cgroup/rdmastress
note='the machine was suspended during the run'
# Longer than a destroy may block.
suspend_seconds=6

is_watching()
{
	grep -q 'still running: watching' $node
}

is_idle()
{
	no_match grep -q '"running": true' $node 2>/dev/null
}

stop_writer()
{
	kill -STOP "$writer"
	await 10 grep -q 'T (stopped)' "/proc/$writer/status"
}

continue_writer()
{
	kill -CONT "$writer"
}

freeze_writer()
{
	[[ -e ${cgroup%/*}/cgroup.procs ]] || mount -t cgroup2 none ${cgroup%/*}
	mkdir -p $cgroup
	echo "$writer" >$cgroup/cgroup.procs
	echo 1 >$cgroup/cgroup.freeze
	await 10 grep -qx 'frozen 1' $cgroup/cgroup.events
}

thaw_writer()
{
	echo 0 >$cgroup/cgroup.freeze
}

# Go as far into a suspend as freezing the tasks, wait, and come back.
suspend_machine()
{
	echo $suspend_seconds >/sys/module/suspend/parameters/pm_test_delay
	echo freezer >/sys/power/pm_test
	echo freeze >/sys/power/state
}

# survives_pause PAUSE RESUME: require that a writer can be paused, and still gets the result of
# one run.
survives_pause()
{
	needs_test_machine
	mark_log
	launch 'watch timeout=3'
	await 60 is_watching
	$1
	await 60 is_idle
	$2
	ends pass
	holds '[.runs[].verdict] == ["pass"]'

	start "$long"
	$1
	$2
	sleep 0.5
	is_running
	send pass stop
	ends EINTR
	(($(new_log | grep -cE '^rdmastress: (watch|cycle) .*seed=') == 2)) || fail "a command ran again"
}

writer_can_be_stopped()
{
	survives_pause stop_writer continue_writer
}

writer_can_be_frozen()
{
	survives_pause freeze_writer thaw_writer
}

# The shell keeps the file open, so its release cannot be what ends the run.
stopped_writer_can_be_killed()
{
	exec 3<>$node
	echo "$long dev=$dev format=json" >&3 &
	writer=$!
	await 60 is_running
	stop_writer
	disown "$writer"
	kill -KILL "$writer"
	await 60 is_idle
	cat <&3 >"$report"
	holds '.errors[0].errno == "EINTR"'
}

writer_can_be_frozen_in_the_close()
{
	needs_test_machine
	printf '%512s' "$long dev=$dev format=json" | dd of=$node iflag=fullblock status=none &
	writer=$!
	await 60 is_running
	freeze_writer
	is_running
	thaw_writer
	wait "$writer"
	send pass stop
	says 'the run has ended'
}

waits_add_no_load()
{
	local pid

	launch watch
	await 60 is_watching
	for pid in "$writer" $(pgrep rdmastress); do
		await 10 grep -qE '^State:.[SI]' "/proc/$pid/status"
		echo "$pid"
	done >"$tmp/sleepers"
	(($(wc -l <"$tmp/sleepers") == 3))
	send pass stop
	ends EINTR
}

# Print the hundredths of a second for which the machine has been up, and the worker has not run.
worker_idle_time()
{
	awk 'NR == 1 { up = $1 * 100 } NR == 2 { printf "%d\n", up - $14 - $15 }' \
		/proc/uptime "/proc/$worker/stat"
}

suspend_pauses_a_run_and_a_watch()
{
	local worker before watcher

	needs_test_machine
	mark_log
	start "$long"
	worker=$(pgrep rdmastress/work)
	exec 3<>$node
	echo "watch timeout=5 dev=$dev format=json" >&3 &
	watcher=$!
	await 60 logged 'watch on .*: watching'

	before=$(worker_idle_time)
	suspend_machine
	(($(worker_idle_time) - before > (suspend_seconds - 1) * 100)) || fail "the worker did not pause"

	wait "$watcher"
	cat <&3 >"$report"
	# The suspend has not used up its timeout.
	holds --argjson ms "${suspend_seconds}000" --arg note "$note" \
		'.runs[0] | .watched_ms > $ms + 1000 and any(.notes[]; . == $note)'
	is_running
	send pass stop
	ends EINTR
	holds --arg note "$note" '.findings == [] and
		(.runs[0] | (.reason | startswith("stopped")) and any(.notes[]; . == $note))'
}

suspended_runs_pass()
{
	local command

	needs_test_machine
	for command in 'cycle obj=qp count=256 threads=2 rounds=12' 'pingpong qps=4 mode=event rounds=200' \
		       'bw size=4k iters=1000' 'check only=flush'; do
		launch "$command"
		await 60 grep -qE 'still running: (round|pass)' $node
		suspend_machine
		ends pass
		holds --arg note "$note" 'any(.runs[0].notes[]; . == $note)'
	done
}

# mlx4 and mlx5 remove their device as they suspend. The guest's 9p mounts would not survive a
# suspend of the devices, so this holds the machine at the start of a hibernation instead.
removal_ends_a_paused_run()
{
	local worker

	needs_test_machine
	start "$long"
	worker=$(pgrep rdmastress/work)
	exec 3</dev/snapshot
	await 10 grep -q 'I (idle)' "/proc/$worker/status"
	timeout 60 rdma link delete "$dev"
	rdma link add "$dev" type "$RDMASTRESS_HCA" netdev dummy0
	ends ENODEV
	holds --arg note "$note" '.findings == [] and any(.runs[0].notes[]; . == $note)'
}

(($#)) || set -- waits_add_no_load writer_can_be_stopped writer_can_be_frozen \
	stopped_writer_can_be_killed writer_can_be_frozen_in_the_close suspend_pauses_a_run_and_a_watch \
	removal_ends_a_paused_run
run_tests "$@"
