#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Usage: track.sh PEERS [LIBBPF-TOOLS]
#
# What "track" costs the workload, the rest of the machine and memory. The arguments are what
# peers/build and common/workloads/fetch print. Times are in milliseconds, and leave out
# attaching and detaching.
#
# row: bench track-cost rxe memory=4G timeout=3600 tests=work_is_slowed_little -- \
#	$(selftests/bench/peers/build) $(selftests/common/workloads/fetch libbpf-tools)
# row: bench track-memory rxe memory=4G timeout=3600 tests=memory_is_level -- $(selftests/bench/peers/build)

# The tests are called by name.
# shellcheck disable=SC2317

# shellcheck source=selftests/bench/lib.sh
. "${0%/*}/lib.sh"
# shellcheck source=selftests/common/memory.sh
. "${0%/*}/../common/memory.sh"
# shellcheck source=selftests/common/track.sh
. "${0%/*}/../common/track.sh"

peers=${1:?name the output of peers/build}
memleak=${2-}/usr/sbin/memleak-libbpf
verbs=$peers/verbs
# A host's speed wanders by more than a track costs, so there are many short samples.
samples=${RDMASTRESS_SAMPLES:-15}

# time_each LABEL: add the time of each workload to $tmp/LABEL-WORKLOAD.
time_each()
{
	local object

	for object in cq qp mr; do
		milliseconds "$verbs" "$dev" loop $object 1024 4 >>"$tmp/$1-$object"
	done
	milliseconds "$peers/allocate" 15000 >>"$tmp/$1-pipes"
}

# A track that has had no marks gives no verdict, but must have kept its ledger and found nothing.
under_track()
{
	begin_track timeout=600
	time_each track
	send pass stop
	wait "$observer" || true
	cat <&4 >"$report"
	holds '.findings == [] and .runs[0].ledgers.memory == "on"'
}

# It crashes on the long names of Rust's symbols, so it is not shown them. It would print its
# first list after an hour.
under_memleak()
{
	local pid

	[[ -e $tmp/kallsyms ]] || awk 'length($3) < 200' /proc/kallsyms >"$tmp/kallsyms"
	: >"$tmp/memleak"
	# shellcheck disable=SC2016
	unshare --mount sh -c 'mount --bind "$1" /proc/kallsyms && exec stdbuf -oL "$2" 3600' - \
		"$tmp/kallsyms" "$memleak" >"$tmp/memleak" 2>&1 &
	pid=$!
	await 120 grep -q '^Tracing outstanding' "$tmp/memleak"
	time_each memleak
	kill "$pid"
	wait "$pid" || (($? == 128 + 15))
}

work_is_slowed_little()
{
	local work bare tracked traced

	needs "$memleak"
	time_each warm-up
	for _ in $(seq "$samples"); do
		time_each bare
		under_track
		under_memleak
	done
	for work in cq qp mr pipes; do
		bare=$(median "$tmp/bare-$work")
		tracked=$(median "$tmp/track-$work")
		traced=$(median "$tmp/memleak-$work")
		ratio "$work, track to bare" "$tracked" "$bare" '<= 1.25'
		ratio "$work, memleak-libbpf to bare" "$traced" "$bare"
		ratio "$work, what track adds to what memleak-libbpf adds" \
			$((tracked - bare)) $((traced - bare)) '< 1 / 3'
	done
	all_met
}

# The first sixth of the time is for the tables to fill. A reading each second makes as many as
# 30 hours do by default.
memory_is_level()
{
	local seconds=$((${RDMASTRESS_MINUTES:-30} * 60)) early late

	trace_rust_memory 65536
	begin_track "interval=1 timeout=$((seconds + 1200))"
	start_verbs busy pd,cq,qp,srq,mr,ah 50 240
	sleep $((seconds / 6))
	early=$(rust_bytes)
	sleep $((seconds - seconds / 6))
	late=$(rust_bytes)
	end_trace
	stop_track pass
	end_verbs

	no_match grep -E '^dropped events: [1-9]' $tracing/per_cpu/*/stats || fail "the trace lost events"
	ratio "the module's bytes after $seconds s, to those after $((seconds / 6)) s" "$late" "$early"
	((late - early <= 128 << 10)) || fail "it grew by $((late - early)) bytes"
}

run_tests work_is_slowed_little memory_is_level
