#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Usage: check.sh [TEST]...
#
# "check" on an unpatched driver.
#
# row: quick check-rxe rxe minutes=1
# row: full check-siw siw -- siw_has_known_faults serves_its_own_addresses can_be_stopped \
#	lost_address_is_no_finding
# row: full check-rxe-more rxe timeout=3600 -- ten_times race_is_no_finding rxe_has_known_faults \
#	can_be_stopped lost_address_is_no_finding link_flap_is_no_finding \
#	serves_its_own_addresses unanswered_connect_is_no_size_limit
# row: full check-rxe-attach rxe -- attach_races_detach
# row: full check-rxe-mended rxe patch=healthy-rxe-rnr-wait patch=healthy-rxe-uc-length \
#	patch=healthy-rxe-mcast-lock -- rxe_is_mended
# row: full check-siw-mended siw patch=healthy-siw-sg-offset patch=healthy-siw-read-flush -- siw_is_mended
# row: full check-force-mr rxe append=ib_core.force_mr=1 -- rdma_rw_registers_mrs
# row: full check-mthca mthca link=down timeout=3600 -- misuse_needs_force ten_times
# row: full check-mlx4 mlx4 link=down timeout=3600 -- misuse_needs_force ten_times
# row: full check-mlx5 mlx5 link=down timeout=3600 -- misuse_needs_force ten_times

# The tests are called by name, and jq expands what is in single quotes.
# shellcheck disable=SC2016,SC2317

# shellcheck source=selftests/common/lib.sh
. "${0%/*}/../../common/lib.sh"

# verdicts VERDICT PATTERN: require that some cases match PATTERN, and that each has VERDICT.
verdicts()
{
	holds --arg verdict "$1" --arg name "^check ($2)" \
		'[.runs[] | select(.name | test($name)) | .verdict == $verdict] | length > 0 and all'
}

# The cases that the port cannot run.
skipped_cases=none
grep -qs ACTIVE "/sys/class/infiniband/$dev/ports/"*/state || skipped_cases=traffic

is_software()
{
	[[ ${RDMASTRESS_HCA-} =~ rxe|siw ]]
}

passes()
{
	local started=$SECONDS

	mark_log
	stress pass "check skip=$skipped_cases"
	echo "check took $((SECONDS - started)) s"
	verdicts pass 'cycle-(pd|cq|qp)|limits|queries|transitions'
	verdicts skip 'zero|strict'
	holds 'all(.runs[] | select(.verdict == "pass"); .ledgers.memory == "on" and (.rounds | length > 1))'
	logged 'check queries on .*: case 10 of '
	if is_software; then
		verdicts pass 'opcodes|flags|flush|arming|srq|polling|drain|rdma-rw|regions|cq-pool|bad|oversize|not-ready|exhaust-ah|random'
		verdicts pass 'boundaries|addresses|multicast|timers|race'
		holds 'all(.runs[] | select(.name | test("race")); .race.teardowns > 0)'
		holds '.runs[] | select(.name | test("race-destroy")).race | .requests_succeeded > 0 and .requests_failed > 0'
		holds '[.runs[].trials.run // 0] | add > 1000'
	fi
}

# For an adapter whose ports are down.
passes_with_force()
{
	needs_test_machine
	stress ENODATA 'check only=queries,opcodes,cycle-conn,bad-keys force=1'
	verdicts pass queries
	verdicts inconclusive 'opcodes|cycle-conn|bad-keys'
	says 'is not active: its state is DOWN'
	stress pass 'check skip=traffic force=1'
	verdicts pass 'cycle-(pd|cq|qp)|limits|queries|transitions|bad-(cq|qp|queries|transitions|modifies)'
}

ten_times()
{
	local test=passes_with_force

	! is_software || test=passes
	for _ in {1..10}; do
		$test
	done
}

misuse_needs_force()
{
	needs_test_machine
	if is_software; then
		sysctl -q kernel.panic_on_warn=1
		trap 'sysctl -q kernel.panic_on_warn=0' EXIT
	fi
	stress pass 'check only=queries,cq-pool,multicast,bad,timers,exhaust,wear,random,race,inject'
	verdicts pass queries
	holds 'all(.runs[1:][]; .verdict == "skip" and (.reason | test("force=1")))'
	stress pass 'check only=bad-cq force=1'
}

report_is_short()
{
	local kunit=${KDIR-}/tools/testing/kunit/kunit.py

	send pass "check only=queries,bad-cq,bad-mr,zero skip=zero force=1 dev=$dev"
	says '^1\.\.3$'
	says '^ok 2 check bad-cq on '
	(($(grep -c '^# ledgers' "$report") == 1))
	[[ ! ${RDMASTRESS_HCA-} ]] || python3 -B "$kunit" parse "$report"
}

one_trial_is_repeated()
{
	stress pass 'check only=queries trial=1'
	holds '.runs[0].trials.run == 1'
	! is_software || stress pass 'check only=flush trial=1 steps=0x2'
	stress ENODATA 'check only=queries trial=9999'
	holds '.runs[0].reason | test("no trial 9999")'
}

# The pool creates its CQs once, and a run takes no more entries than it gives back.
pool_does_not_grow()
{
	local cqs

	stress pass 'check only=cq-pool force=1 account=none'
	cqs=$(rdma resource show cq dev "$dev")
	[[ $cqs == *'poll-ctx SOFTIRQ'* ]] || fail "the pool has no CQ: $cqs"
	stress pass 'check only=cq-pool force=1 account=none'
	[[ $(rdma resource show cq dev "$dev") == "$cqs" ]]
}

rdma_rw_registers_mrs()
{
	stress pass 'check only=rdma-rw'
	holds '.runs[0] | .used_mrs and .trials.run == 10'
}

# This sequence refills an SRQ while a message is on its way, so no limit event is required.
race_is_no_finding()
{
	stress pass 'check only=random trial=27 seed=1779340789'
}

can_be_stopped()
{
	start 'check only=random sequences=100000'
	echo stop >"$node"
	ends EINTR
	# The first sequences can trigger one of siw's own faults.
	holds --arg hca "${RDMASTRESS_HCA-}" \
		'.findings | map(select($hca != "siw" or (has("known_fault") | not))) == []'
}

# is_excused CAUSE BREAK RESTORE: run both commands during a check, and require that the report
# notes CAUSE and has no finding.
is_excused()
{
	needs_test_machine
	start 'check only=random sequences=100000'
	$2
	sleep 2
	$3
	echo stop >"$node"
	wait "$writer" || true
	cat "$node" >"$report"
	holds --arg cause "$1 during the run" '.findings == [] and any(.runs[0].notes[]; . == $cause)'
}

qp1_is_in_error()
{
	rdma resource show qp | grep 'type GSI state ERR' >/dev/null
}

# rxe leaves its QP 1 in error once its link has been down, and then makes no connection.
recreate_device()
{
	ip link set dummy0 up
	rdma link delete "$dev"
	rdma link add "$dev" type "$RDMASTRESS_HCA" netdev dummy0
}

link_flap_is_no_finding()
{
	needs_test_machine
	trap recreate_device EXIT
	is_excused 'the port went down' 'ip link set dummy0 '{down,up}
}

unanswered_connect_is_no_size_limit()
{
	needs_test_machine
	trap recreate_device EXIT
	ip link set dummy0 down
	await 30 qp1_is_in_error
	ip link set dummy0 up
	await 30 grep -q ACTIVE "/sys/class/infiniband/$dev/ports/1/state"
	stress ENODATA 'cycle obj=conn count=1'
	holds '.runs[0].refusal | .errno == "ETIMEDOUT" and .ran_out == "unknown" and (.why | test("no answer"))'
}

lost_address_is_no_finding()
{
	is_excused 'the port lost its IP address' 'ip address '{delete,add}' 192.0.2.1/24 dev dummy0'
}

# only_these PATTERN...: require a finding for each pattern, and a pattern for each finding.
only_these()
{
	local pattern

	for pattern; do
		holds --arg pattern "$pattern" 'any(.findings[]; .summary | test($pattern))'
	done
	holds --arg any "$(IFS='|' && echo "$*")" 'all(.findings[]; .summary | test($any))'
}

# Documentation/check-results.rst traces each of these.
rxe_has_known_faults()
{
	stress EUCLEAN 'check only=zero-cq'
	only_these 'warned at __ib_create_cq'
	stress EUCLEAN 'check only=strict'
	only_these 'armed CQ never came' '^RDMA_WRITE .* never completed' 'SQ_DRAINED never came' \
		'^RDMA_READ .* never completed' '^receive of 9001 .* never completed' 'B is in ERR'
	stress EUCLEAN 'check only=timers trial=14'
	holds '[.findings[].known_fault] == ["rnr-wait-uses-retries"]'
}

# This loses a QP.
attach_races_detach()
{
	needs_test_machine
	stress EUCLEAN 'check only=race-multicast trial=2 duration=60'
	holds 'any(.findings[]; .known_fault? == "attach-races-detach")'
}

rxe_is_mended()
{
	stress pass 'check only=timers trial=14'
	stress pass 'check only=strict trial=7'
	stress pass 'check only=race-multicast trial=2 duration=60'
}

siw_is_mended()
{
	stress pass 'check only=drain,rdma-rw,race duration=10'
}

# Those of a VLAN are the port's, and those of another interface are not.
serves_its_own_addresses()
{
	needs_test_machine
	trap 'ip link delete dummy0.5; ip link delete dummy1' EXIT
	ip -batch - <<-END
		link add link dummy0 name dummy0.5 type vlan id 5
		link add dummy1 type dummy
		link set dummy0.5 addrgenmode none
		link set dummy0.5 up
		link set dummy1 addrgenmode none
		link set dummy1 up
		address add 198.51.100.1/24 dev dummy0.5
		address add 203.0.113.1/24 dev dummy1
	END
	stress pass 'check only=addresses'
	# Five binds, and a connection on all but the last.
	holds '.runs[0].trials | .run == 9 and .unsupported == 1'
}

siw_has_known_faults()
{
	stress EUCLEAN check
	only_these 'refused with ENOMEM|refused, and later completed with WR_FLUSH_ERR' 'RDMA_READ .* completed twice' \
		'^RDMA_READ .* fenced.* bad_wr' 'event came without cause' 'armed CQ never came' \
		'^RDMA_READ .* (when a later request did|out of order)' '^rdma_rw .* RDMA_READ .* at offset -'
	holds 'all(.findings[]; has("known_fault"))'
	holds '.runs[] | select(.name | test("rdma-rw")) | .used_mrs'
	verdicts pass 'cycle-[^a]|limits|queries|transitions|opcodes|srq|polling|boundaries|addresses|regions|bad-(cq|qp|mr|srq|binds|connects)|exhaust-pd|wear'
	holds 'all(.runs[]; .verdict != "inconclusive")'
}

(($# > 0)) || set -- passes pool_does_not_grow misuse_needs_force report_is_short one_trial_is_repeated
run_tests "$@"
