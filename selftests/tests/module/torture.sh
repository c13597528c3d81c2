#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Usage: torture.sh DISTURBANCE...
#
# Disturb every command at a random moment. The run has to end, blame the driver
# for nothing and leave nothing behind, and the next one has to work.
# RDMASTRESS_SEED picks other moments, and RDMASTRESS_TRIALS only so many of the commands.
# With pair-peer.sh in a second guest, the commands are the two ends of traffic with it.
#
# row: full torture-rxe rxe timeout=1800 -- killed stopped device_removed driver_unloaded \
#	module_unloaded
# row: full torture-link rxe timeout=1800 -- address_removed link_down
# row: full torture-load rxe memory=768M timeout=1800 -- concurrent_writers cpu_unplugged \
#	memory_taken
# row: full torture-siw siw timeout=1800 -- killed device_removed address_removed link_down
# row: full torture-pair rxe timeout=3600 peer=common/pair-peer.sh -- killed stopped \
#	device_removed link_down module_unloaded
# row: full torture-pair-siw siw timeout=3600 patch=healthy-siw-accept peer=common/pair-peer.sh \
#	-- stopped device_removed
# row: full torture-mlx4 mlx4 timeout=1800 -- killed stopped module_unloaded adapter_failed
# row: debug debug-pair rxe step=2 peer=common/pair-peer.sh RDMASTRESS_TRIALS=3 -- killed \
#	device_removed
# row: debug debug-torture-faults rxe timeout=3600 -- allocations_failed
# row: debug debug-torture-ends rxe timeout=3600 -- killed stopped module_unloaded
# row: debug debug-torture-device rxe timeout=3600 -- device_removed link_down
# row: debug debug-torture-load rxe memory=1G timeout=7200 -- concurrent_writers cpu_unplugged \
#	memory_taken
# row: debug debug-torture-mthca mthca timeout=3600 -- driver_unloaded adapter_failed

# The tests are called by name, and jq expands what is in single quotes.
# shellcheck disable=SC2016,SC2317

# shellcheck source=selftests/common/lib.sh
. "${0%/*}/../../common/lib.sh"
# shellcheck source=selftests/common/hca.sh
. "${0%/*}/../../common/hca.sh"

seed=${RDMASTRESS_SEED:-1}
failslab=/sys/kernel/debug/failslab
latest_ms=3000 time_limit=120 budget=
# The debug kernel is several times slower.
[[ ! -d $failslab ]] || latest_ms=10000 time_limit=300 budget=mem=64m
# The commands for which the disturbance is itself a finding.
may_fail=none

commands=(
	'cycle obj=qp count=256 threads=2 rounds=1000000'
	"limits $budget"
	'check only=queries,transitions'
	'watch'
)
case ${RDMASTRESS_HCA-} in
rxe)
	driver=rdma_rxe
	commands+=('check only=bad-connects,random') ;;&
siw) driver=siw ;;&
mthca) driver=ib_mthca ;;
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

netdev=dummy0
if [[ ${RDMASTRESS_SHARED-} ]]; then
	# shellcheck source=selftests/common/remote.sh
	. "${0%/*}/../../common/remote.sh"
	netdev=eth0
	traffic=('pingpong qps=16 mode=event rounds=1000000' 'pingpong qps=4 srq=1 passes=500 rdma_cm=1'
		 'bw size=all bidir=1' 'bw op=read size=all')
	# The comment names the client.
	commands=("${traffic[@]/%/ peer=192.0.2.2}" "${traffic[@]/#/serve addr=192.0.2.1 # }")
fi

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

# Without this, later trials could pass by never getting as far as traffic.
can_connect()
{
	if [[ ${RDMASTRESS_SHARED-} ]]; then
		serve 'addr=192.0.2.2 clients=1 account=none'
		stress pass 'pingpong peer=192.0.2.2 qps=1 account=none'
		remote_ends
	elif [[ $RDMASTRESS_HCA =~ rxe|siw ]]; then
		stress pass 'cycle obj=conn count=1 rounds=1 account=none'
	fi
}

# Require that the run ends, and that after UNDO the device works and nothing is left behind.
#
# recover LABEL [UNDO]
recover()
{
	await $time_limit has_ended
	wait "$writer" 2>/dev/null || true
	cat $node >"$report"
	echo "$command, $1: $(sed 's/.*: //' "$tmp/result" | grep . || echo no error)"
	[[ ! ${RDMASTRESS_SHARED-} ]] || other_end_recovers
	${2-}
	# The errno of a run that was cut short hides its verdict, and the log does not.
	logged . || fail "the log has overflowed"
	! new_log | grep -E '^rdmastress: .* on .*: fail(: |$)' | grep -vE "^rdmastress: ($may_fail)" ||
		fail "a healthy driver was blamed: $(new_log | grep ^rdmastress:)"
	[[ $(errno_of <"$tmp/result") != EOPNOTSUPP || $name =~ link|address ]] || fail "nothing ran"
	await $time_limit is_as_before
	stress pass 'cycle obj=qp count=2 rounds=2 account=none'
	can_connect
	new_log >"$tmp/log"
	no_match find_complaints <"$tmp/log" || fail "the kernel complained"
}

other_end_recovers()
{
	local report=$tmp/other allowed='[]'

	# Longer than it takes to report a stall or silence. An idle server does not end by itself.
	case $command in
	*peer=*) await 25 test -e "$shared/report" 2>/dev/null || true ;;
	*) remote_ends ;;
	esac
	stop_remote
	# It is right to report a peer that vanished without disconnecting.
	[[ ! $name =~ device|link ]] || allowed='["data", "lost-completion"]'
	holds --argjson allowed "$allowed" '[.findings[].kind] - $allowed == []' || fail "$(<"$report")"
	no_match grep . "$shared/complaints" || fail "the other end is not as it was"
}

# Launch $command and, if it has another end, that too.
launch_both()
{
	case $command in
	*' # '*)
		launch "${command%% # *}"
		await 60 is_listening
		remote "${command#* # } peer=192.0.2.1"
		await 60 logged 'asks for' ;;
	*peer=*)
		serve 'addr=192.0.2.2 clients=1' ;&
	*)
		launch "$command" ;;
	esac
}

begin()
{
	needs_test_machine
	RANDOM=$((seed + $(cksum <<<"$name" | cut -d' ' -f1)))
	before=$(resources | cut -d: -f2-)
	while ((${#commands[@]} > ${RDMASTRESS_TRIALS:-${#commands[@]}})); do
		unset "commands[$((RANDOM % ${#commands[@]}))]"
		commands=("${commands[@]}")
	done
}

# Launch $command, and return in the middle of it, $delay milliseconds later. A run that
# is over by then has to have passed, and is tried again with an earlier moment.
reach_random_moment()
{
	for ((delay = RANDOM % latest_ms; ; delay /= 2)); do
		mark_log
		launch_both
		sleep "${delay}e-3"
		[[ ! -e /proc/$writer ]] || return 0
		ends pass
		((delay > 0)) || fail "$command is too short to disturb"
	done
}

# disturb HOW [UNDO]: do that to each command in turn.
disturb()
{
	local command delay

	begin
	for command in "${commands[@]}"; do
		reach_random_moment
		$1
		recover "after $delay ms" "${2-}"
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
	timeout $time_limit rdma link delete "$dev"
}

restore_device()
{
	modprobe "$driver"
	has_device || rdma link add "$dev" type "$RDMASTRESS_HCA" netdev $netdev
}

device_removed()
{
	disturb remove_device restore_device
}

# With lockdep, the sockets of rxe pin it.
unload_driver()
{
	timeout $time_limit rmmod "$driver"
}

driver_unloaded()
{
	disturb unload_driver restore_device
}

# The kernel refuses to unload a module that is in use, and either outcome will do.
unload_module()
{
	timeout $time_limit rmmod rdmastress 2>&1 | grep -v 'in use\|temporarily unavailable' || true
	until [[ -c $node ]]; do
		# The writer came too late, and may have made a plain file.
		wait "$writer" || true
		rm -f $node
		insmod "$RDMASTRESS_KO"
	done
}

reload_module()
{
	await $time_limit rmmod rdmastress
	insmod "$RDMASTRESS_KO"
}

module_unloaded()
{
	disturb unload_module reload_module
}

# rxe can leave its QP 1 in error, and would make no connection again.
recreate_device()
{
	if rdma resource show qp | grep 'type GSI state ERR' >/dev/null; then
		remove_device
		restore_device
	fi
}

take_link_down()
{
	[[ ! ${RDMASTRESS_SHARED-} ]] || peer unplug
	ip link set $netdev down
	sleep 3
}

bring_link_up()
{
	ip link set $netdev up
	[[ ! ${RDMASTRESS_SHARED-} ]] || { peer plug; sleep 2; }
	recreate_device
	await $time_limit grep -q ACTIVE "/sys/class/infiniband/$dev/ports/1/state"
}

link_down()
{
	disturb take_link_down bring_link_up
}

remove_addresses()
{
	ip address flush $netdev scope global
	sleep 3
}

restore_addresses()
{
	ip address add 192.0.2.1/24 dev $netdev
	ip address add 2001:db8::1/64 dev $netdev nodad
	recreate_device
	sleep 1
}

address_removed()
{
	disturb remove_addresses restore_addresses
}

use_node_concurrently()
{
	local text others=()

	# A watch is right to report the overruns that are made on purpose.
	may_fail=none
	[[ $command != overrun ]] || may_fail=watch
	for text in devices help nonsense 'cycle count=2 rounds=2 account=none' 'watch timeout=1'; do
		bash -c 'for _ in 1 2 3; do echo "$1" >"$2"; cat "$2"; done; true' - "$text" $node &>/dev/null &
		others+=($!)
	done
	wait "${others[@]}"
}

concurrent_writers()
{
	disturb use_node_concurrently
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

# set_faults ATTRIBUTE=VALUE...
set_faults()
{
	local setting

	for setting; do
		echo "${setting#*=}" >"$failslab/${setting%=*}"
	done
}

# Print how many of the faults since mark_log hit an allocation of Rust's.
own_faults()
{
	new_log | awk '/^FAULT_INJECTION/ { seen = 0 } / _R.*(5alloc|alloc::)|rust_helper_.*alloc/ && !/ \? / && !seen++ { count++ }
		       END { print count + 0 }'
}

# Clear make-it-fail before the process closes its files: 9p does not survive a fault there.
write_with_faults()
{
	exec 3>/proc/self/make-it-fail
	echo 1 >&3
	echo "$1" >$node || true
	echo 0 >&3
}

# Fail a few calls of kmalloc, a random number apart, from the open to the report. The
# module's threads inherit make-it-fail from kthreadd.
allocations_failed()
{
	local command apart last hits=0

	needs_debug_kernel
	begin
	echo 1 | tee /sys/kernel/slab/kmalloc-*/failslab >/dev/null
	set_faults cache-filter=1 task-filter=1 verbose=2 verbose_ratelimit_interval_ms=0
	for command in "${commands[@]}" "${commands[@]}" "${commands[@]}"; do
		apart=$((2 + RANDOM % (8 << RANDOM % 6)))
		mark_log
		set_faults interval=$apart times=$((1 + RANDOM % 3)) probability=100
		echo 1 >/proc/2/make-it-fail
		write_with_faults "$command dev=$dev" 2>"$tmp/result" &
		writer=$! last=$((SECONDS + 2 * latest_ms / 1000))
		await $time_limit faults_or_run_ended
		sleep 2
		set_faults probability=0
		echo 0 >/proc/2/make-it-fail
		recover "faults $apart apart"
		hits=$((hits + $(own_faults)))
	done
	echo "$hits faults hit the module"
	((hits >= ${#commands[@]}))
}

# An idle server or watch allocates nothing more.
faults_or_run_ended()
{
	[[ $(<$failslab/times) == 0 || ! -e /proc/$writer ]] || ((SECONDS > last))
}

break_adapter()
{
	local index

	index=$(resources | cut -d: -f1)
	"$hcactl" fault fatal
	await $time_limit is_replaced "$index"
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
