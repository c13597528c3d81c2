#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# No command has over 4 KiB of stack in use when it enters a verb, which leaves the driver
# the other 12. The kernel's stack tracer measures that, and each figure is printed.
#
# The tracer keeps only the deepest call, which may be one that the RDMA core makes inside a
# verb. The figure is then the depth at which the module entered that verb. The whole depth
# is printed too: no other call by the module was deeper than that.
#
# The random offset that a system call adds to the stack is not the module's, and is turned off.
#
# row: full stack rxe timeout=1200 minutes=3 peer=common/pair-peer.sh append=randomize_kstack_offset=off
# row: full stack-probes rxe peer=common/pair-peer.sh append=randomize_kstack_offset=off -- probes
# row: full stack-siw siw append=randomize_kstack_offset=off tests=failing_check_is_shallow

# The tests are called by name.
# shellcheck disable=SC2317

# shellcheck source=selftests/common/lib.sh
. "${0%/*}/../../common/lib.sh"
# shellcheck source=selftests/common/remote.sh
[[ ! ${RDMASTRESS_SHARED-} ]] || . "${0%/*}/../../common/remote.sh"

max_bytes=4096
tracing=/sys/kernel/tracing
tracer_switch=/proc/sys/kernel/stack_tracer_enabled
# ib_post_send() and its like are inline, so the tracer sees only the module's C functions
# around them. It would see the driver's methods too, but the MAD layer also calls those.
inline_verbs=(rdmastress_{post_send,post_recv,post_srq_recv,poll_cq,arm_cq})

# trace FUNCTION...: have the tracer look at the entry of these alone, until the test ends.
trace()
{
	local missing

	[[ -e $tracer_switch ]] || fail "the kernel has no CONFIG_STACK_TRACER"
	# The kernel takes a second to find a function by name, and no time by its line in this list.
	[[ -s $tmp/traceable ]] || grep -nE '^_*(ib|rdma|rdmastress)_' \
		$tracing/available_filter_functions >"$tmp/traceable"
	printf ':%s [\n' "$@" | grep -F -f - "$tmp/traceable" | cut -d: -f1 >$tracing/stack_trace_filter
	trap 'echo 0 >$tracer_switch; : >$tracing/stack_trace_filter' EXIT
	missing=$(printf '%s\n' "$@" | grep -vxF -f <(cut -d' ' -f1 $tracing/stack_trace_filter)) || true
	[[ -z $missing ]] || fail "cannot trace: $missing"
	echo 1 >$tracer_switch
}

# Trace the inline verbs, and all that the module imports from the RDMA core and rdma_cm.
trace_verbs()
{
	local imported

	mapfile -t imported < <(nm --undefined-only --just-symbols "$RDMASTRESS_KO" |
		grep -E '^_*(ib|rdma)_')
	[[ " ${imported[*]} " == *' ib_create_qp_kernel '* ]] || fail "cannot list the module's imports"
	trace "${imported[@]}" "${inline_verbs[@]}"
}

# measure LABEL COMMAND...: require that COMMAND makes the module enter a traced function, and
# never with over $max_bytes in use.
measure()
{
	local bytes verb deepest

	echo 0 >$tracing/stack_max_size
	"${@:2}" || return
	deepest=$(<$tracing/stack_max_size)
	cat $tracing/stack_trace >"$tmp/stack"
	# A line has a number, the depth, the size and the function. The innermost comes first.
	read -r bytes verb < <(awk '{ sub(/[+].*/, "", $4) }
		$NF == "[rdmastress]" { print $2, ($1 == "0)" ? $4 : callee); exit }
		{ callee = $4 }' "$tmp/stack") || bytes=0
	if ((deepest == 0 || bytes == 0)); then
		fail "$1: the tracer saw no call by the module"
		return
	fi
	printf '%5d bytes at %s (deepest call %d): %s\n' "$bytes" "$verb" "$deepest" "$1"
	((bytes <= max_bytes)) || fail "that is over $max_bytes bytes:"$'\n'"$(c++filt <"$tmp/stack")"
}

# is_shallow COMMAND...: measure each of these runs, which must pass.
is_shallow()
{
	local command status=0

	trace_verbs
	for command; do
		measure "$command" stress pass "$command" || status=1
	done
	return $status
}

tracer_sees_each_inline_verb()
{
	local verb srq

	for verb in "${inline_verbs[@]}"; do
		trace "$verb"
		srq=0
		[[ $verb != *srq* ]] || srq=1
		measure pingpong stress pass "pingpong qps=1 mode=event srq=$srq account=none"
	done
}

a_deep_stack_fails()
{
	trace_verbs
	max_bytes=256 exits 1 measure devices send pass devices
	says 'over 256 bytes'
}

an_empty_trace_fails()
{
	trace rdmastress_post_send
	exits 1 measure devices send pass devices
	says 'the tracer saw no call'
}

devices_is_shallow()
{
	trace_verbs
	measure devices send pass devices
}

cycle_is_shallow()
{
	local keys='count=2 rounds=1 account=none'

	# The last two also read the ledgers, and measure a sample for the budget.
	is_shallow "cycle obj="{pd,cq,mr,srq,ah,cmid,conn,'qp state=error'}" $keys" \
		'cycle obj=conn count=2 threads=2' 'cycle obj=qp mem=2m rounds=1 account=none'
}

limits_is_shallow()
{
	is_shallow 'limits mem=16m account=none' 'limits send_wr=64 rdma_ctxs=2 mem=2m' \
		'limits obj=qp count=max mem=2m account=none' \
		'limits send_sge=max srq=1 mrs=1 mem=1m account=none'
}

check_is_shallow()
{
	is_shallow 'check force=1 skip=exhaust,wear,inject sequences=2 duration=1 mem=16m account=none'
	is_shallow 'check only=regions trial=1 inject=1 force=1 account=none'
}

# A trial that fails is executed again, from further down. On iWARP that takes a connect.
failing_check_is_shallow()
{
	local command='check only=strict trial=2 account=none'

	[[ $RDMASTRESS_HCA != siw ]] || command='check only=flags,flush,arming,bad-requests account=none'
	trace_verbs
	measure "$command" stress EUCLEAN "$command"
}

traffic_is_shallow()
{
	is_shallow 'pingpong qps=2 account=none' 'pingpong qps=2 mode=event srq=1' \
		"bw op="{send,write,read}" size=5000 iters=20 bidir=1 account=none" \
		'bw op=write size=64 iters=9 qps=2 verify=1 rdma_cm=1 account=none' \
		'pingpong qps=2 rdma_cm=1 account=none' \
		'overrun force=1 side=shared account=none'{,' rdma_cm=1'}
}

# serve_one KEYS COMMAND: serve one run of the second guest.
serve_one()
{
	launch "serve addr=192.0.2.1 clients=1 $1"
	await 60 is_listening && remote "$2 peer=192.0.2.1 account=none" && ends pass
}

serve_is_shallow()
{
	local status=0

	trace_verbs
	measure 'serve, to a pingpong' serve_one '' 'pingpong qps=2 mode=event srq=1' || status=1
	measure 'serve, to a bw' serve_one account=none 'bw size=5000 iters=20 bidir=1' || status=1
	return $status
}

client_is_shallow()
{
	serve 'addr=192.0.2.2 clients=2 account=none'
	is_shallow {'pingpong qps=2','bw size=5000 iters=20'}' peer=192.0.2.2 account=none'
}

# The probes of a path that has failed are passes within a pass.
probes_are_shallow()
{
	local command='bw peer=192.0.2.2 op=read size=1k ack_timeout=15 account=none'

	serve 'addr=192.0.2.2 clients=1 account=none'
	trace_verbs
	tc qdisc add dev eth0 ingress
	trap 'tc qdisc delete dev eth0 ingress; echo 0 >$tracer_switch; : >$tracing/stack_trace_filter' EXIT
	# This drops the IPv4 packets that have from 1,024 to 2,047 bytes.
	tc filter add dev eth0 ingress protocol ip u32 match u16 0x400 0xfc00 at 2 action drop
	measure "$command" stress EUCLEAN "$command"
	says 'narrowed down'
}

track_is_shallow()
{
	is_shallow 'track interval=1 timeout=3'
}

status_is_shallow()
{
	is_shallow status
}

watch_is_shallow()
{
	is_shallow 'watch timeout=2'
}

if [[ ${1-} == probes ]]; then
	run_tests probes_are_shallow
	exit
fi
run_tests tracer_sees_each_inline_verb a_deep_stack_fails an_empty_trace_fails devices_is_shallow \
	cycle_is_shallow limits_is_shallow check_is_shallow failing_check_is_shallow \
	traffic_is_shallow serve_is_shallow client_is_shallow status_is_shallow \
	watch_is_shallow track_is_shallow
