#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Usage: torture.sh DISTURBANCE...
#
# Disturb every command at a random moment. The run has to end, blame the driver
# for nothing and leave nothing behind, and the next one has to work.
# RDMASTRESS_SEED picks other moments.

# The tests are called by name, and jq expands what is in single quotes.
# shellcheck disable=SC2016,SC2317

# shellcheck source=selftests/lib.sh
. "${0%/*}/lib.sh"
# shellcheck source=selftests/hca/lib.sh
. "${0%/*}/hca/lib.sh"

seed=${RDMASTRESS_SEED:-1}
latest_ms=3000
patience=120
# The commands for which the disturbance is itself a finding.
may_fail=none

commands=(
	'cycle obj=qp count=256 threads=2 rounds=1000000'
	'limits'
	'check only=queries,transitions'
	'watch'
)
case ${RDMASTRESS_HCA-} in
rxe) driver=rdma_rxe ;;&
siw) driver=siw ;;&
rxe | siw)
	commands+=(
		'cycle obj=conn count=16 rounds=1000000'
		'check only=opcodes,srq,regions'
		'pingpong qps=16 mode=event rounds=1000000'
		'bw size=all bidir=1'
		'overrun'
		'serve addr=192.0.2.1'
	) ;;
esac

has_device()
{
	[[ -e /sys/class/infiniband/$dev ]]
}

has_ended()
{
	echo stop >$node
	[[ ! -e /proc/$writer ]] && ! pgrep rdmastress >/dev/null
}

resources()
{
	rdma resource show "$dev" 2>/dev/null
}

is_as_before()
{
	[[ $(resources | cut -d: -f2-) == "$before" ]]
}

# disturb HOW [UNDO]: do that to each command in turn.
disturb()
{
	local command delay before

	needs_test_machine
	RANDOM=$((seed + $(cksum <<<"$1" | cut -d' ' -f1)))
	before=$(resources | cut -d: -f2-)
	for command in "${commands[@]}"; do
		delay=$((RANDOM % latest_ms))
		mark_log
		launch "$command"
		sleep "${delay}e-3"
		$1
		await $patience has_ended
		wait "$writer" 2>/dev/null || true
		cat $node >"$report"
		echo "$command, after $delay ms: $(sed 's/.*: //' "$tmp/result" | grep . || echo no error)"
		${2-}
		[[ $(errno_of <"$tmp/result") != EUCLEAN || $command =~ ^($may_fail) ]] ||
			fail "a healthy driver was blamed"
		[[ $(errno_of <"$tmp/result") != EOPNOTSUPP || $1 == take_link_down ]] || fail "nothing ran"
		await $patience is_as_before
		stress pass 'cycle obj=qp count=2 rounds=2 account=none'
		! new_log | grep -A 40 -E 'WARNING|BUG|INFO: task' || fail "the kernel complained"
	done
}

kill_writer()
{
	disown "$writer"
	kill -KILL "$writer" 2>/dev/null || true
}

killed()
{
	disturb kill_writer
}

# Every trial ends with "stop".
stopped()
{
	disturb true
}

remove_device()
{
	timeout $patience rdma link delete "$dev"
}

restore_device()
{
	modprobe "$driver"
	has_device || rdma link add "$dev" type "$RDMASTRESS_HCA" netdev dummy0
}

device_removed()
{
	disturb remove_device restore_device
}

# The kernel refuses to unload a module that is in use, and either outcome will do.
try_unload()
{
	timeout $patience rmmod "$1" 2>&1 | grep -v 'in use\|temporarily unavailable' || true
}

unload_driver()
{
	try_unload "$driver"
}

driver_unloaded()
{
	disturb unload_driver restore_device
}

unload_module()
{
	try_unload rdmastress
	until [[ -c $node ]]; do
		# The writer came too late, and may have made a plain file.
		wait "$writer" || true
		rm -f $node
		insmod "$RDMASTRESS_KO"
	done
}

reload_module()
{
	await $patience rmmod rdmastress
	insmod "$RDMASTRESS_KO"
}

module_unloaded()
{
	disturb unload_module reload_module
}

take_link_down()
{
	ip link set dummy0 down
	sleep 3
}

bring_link_up()
{
	ip link set dummy0 up
	await $patience grep -q ACTIVE "/sys/class/infiniband/$dev/ports/1/state"
}

link_down()
{
	may_fail='pingpong|bw' disturb take_link_down bring_link_up
}

crowd_in()
{
	local text others=()

	for text in devices help nonsense 'cycle count=2 rounds=2 account=none' 'watch timeout=1'; do
		bash -c 'for _ in 1 2 3; do echo "$1" >"$2"; cat "$2"; done; true' - "$text" $node &>/dev/null &
		others+=($!)
	done
	wait "${others[@]}"
}

crowded()
{
	disturb crowd_in
}

replug_cpu()
{
	echo 0 >/sys/devices/system/cpu/cpu1/online
	sleep 0.5
	echo 1 >/sys/devices/system/cpu/cpu1/online
}

cpu_unplugged()
{
	disturb replug_cpu
}

# The OOM killer ends this, once it has all the memory.
take_all_memory()
{
	(choom -n 1000 -- tail /dev/zero || true) &>/dev/null
}

memory_taken()
{
	disturb take_all_memory
}

break_adapter()
{
	local index

	index=$(resources | cut -d: -f1)
	"$hcactl" fault fatal
	await $patience is_replaced "$index"
}

is_replaced()
{
	resources | grep -v "^$1:" >/dev/null
}

adapter_failed()
{
	may_fail=watch disturb break_adapter
}

run_tests "${@:?name a disturbance}"
