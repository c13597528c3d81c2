# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
#
# What the programs that drive the module share. Each ends with "run_tests
# FUNCTION...". A test that fails is shown with the latest report.
#
# On a real machine, load or install the module first, and set RDMASTRESS_DEV if
# the first RDMA device is not the one to test.

# shellcheck source=selftests/common/ktap.sh
. "${BASH_SOURCE[0]%/*}/ktap.sh"

node=/dev/rdmastress
kmemleak=/sys/kernel/debug/kmemleak
dev=${RDMASTRESS_DEV:-$(find /sys/class/infiniband -mindepth 1 -printf '%f\n' 2>/dev/null | sort | head -n 1)}

# errno_of: print the name of the errno in the shell's message on standard input.
errno_of()
{
	case $(cat) in
	'')				echo pass ;;
	*'needs cleaning'*)		echo EUCLEAN ;;
	*'No data available'*)		echo ENODATA ;;
	*'not supported'*)		echo EOPNOTSUPP ;;
	*'Invalid argument'*)		echo EINVAL ;;
	*'list too long'*)		echo E2BIG ;;
	*'No such device'*)		echo ENODEV ;;
	*'No such file'*)		echo ENOENT ;;
	*'resource busy'*)		echo EBUSY ;;
	*'not permitted'*)		echo EPERM ;;
	*Interrupted* | *canceled*)	echo EINTR ;;
	*)				echo unknown ;;
	esac
}

# send EXPECTED TEXT: write TEXT as it is, require "pass" or that errno, and
# leave what the same file reads back in $report.
send()
{
	local fd result

	exec {fd}<>"$node"
	result=$({ printf '%s\n' "$2" 2>&1 >&"$fd" || true; } | errno_of)
	cat <&"$fd" >"$report"
	exec {fd}>&-
	[[ $result == "$1" ]] || fail "'$2' gave $result, expected $1"
}

# stress EXPECTED COMMAND: the same for one run on $dev, with a JSON report.
stress()
{
	send "$1" "$2 dev=$dev format=json"
}

# holds [JQ-OPTION]... FILTER: require that FILTER has results for the JSON report, and that all
# are true. A missing key is an error unless it is written ".key?" or ".key // DEFAULT"; see
# strict.awk.
holds()
{
	local filter

	filter=$(awk -f "$selftests/common/strict.awk" "[input | (${*: -1})] | all") || return
	jq --null-input --exit-status "${@:1:$#-1}" "$filter" "$report" >/dev/null ||
		fail "not true of the report: ${*: -1}"
}

# finds KIND FUNCTION: require just one finding, of KIND, with FUNCTION on its stack.
finds()
{
	# shellcheck disable=SC2016
	holds --arg kind "$1" --arg function "$2" \
		'.verdict == "fail" and (.findings | length == 1) and .findings[0].kind == $kind and
		 any(.findings[0].stack[]; test("^" + $function + "[+.]"))'
}

is_running()
{
	grep -q 'still running: round' "$node"
}

is_listening()
{
	grep -qs 'still running: listening' "$node"
}

is_probing()
{
	grep -q . /sys/kernel/tracing/enabled_functions /sys/kernel/debug/kprobes/list
}

no_probe_is_attached()
{
	no_match grep . /sys/kernel/tracing/enabled_functions /sys/kernel/debug/kprobes/list
}

# launch COMMAND: begin a run on $dev in the background, written by process $writer.
launch()
{
	rm -f "$tmp/result"
	bash -c 'echo "$1" >"$2"' - "$1 dev=$dev format=json" "$node" 2>"$tmp/result" &
	writer=$!
}

# start COMMAND: the same, and wait for its rounds.
start()
{
	launch "$1"
	await 60 is_running
}

# ends EXPECTED: wait for that run, require its result, and fetch the latest report.
ends()
{
	local result

	wait "$writer" || true
	result=$(errno_of <"$tmp/result")
	cat "$node" >"$report"
	[[ $result == "$1" ]] || fail "the run gave $result, expected $1"
}

# launch_observer COMMAND: begin a watch or a track through a file of its own, written by
# process $observer.
launch_observer()
{
	needs_test_machine
	mark_log
	exec 4<>"$node"
	bash -c 'echo "$1" >&4' - "$1 dev=$dev format=json" 2>"$tmp/observed" &
	observer=$!
}

# observer_ends EXPECTED: wait for it, require its result, and fetch its report.
observer_ends()
{
	local result

	wait "$observer" || true
	result=$(errno_of <"$tmp/observed")
	cat <&4 >"$report"
	exec 4>&-
	[[ $result == "$1" ]] || fail "it gave $result, expected $1"
}

# mark_log, then new_log: print what the kernel has logged in between.
mark_log()
{
	mark="selftest mark $BASHPID $RANDOM"
	echo "$mark" >/dev/kmsg
}

new_log()
{
	dmesg --notime | sed -n "/^$mark\$/,\$p" | grep '' || fail "the log has overflowed"
}

# logged PATTERN: tell whether a new line matches. "grep -q" would break the pipe.
logged()
{
	new_log | grep -E -- "$1" >/dev/null
}

# not_logged PATTERN: require that the new lines can be read, and that none matches.
not_logged()
{
	new_log >"$tmp/new-log" && no_match grep -E -- "$1" "$tmp/new-log"
}

# Print the warnings, BUGs and hung-task reports of a log on standard input.
find_complaints()
{
	grep -A 40 -E 'WARNING|BUG|INFO: task'
}

# set_switch FILE PATCH VALUE [OFF]: set a parameter that PATCH adds, until the test ends.
set_switch()
{
	[[ -e $1 ]] || skip "needs bugs/$2.patch"
	# shellcheck disable=SC2064
	trap "echo ${4-} >$1" EXIT
	echo "$3" >"$1"
}

# Print the objects that kmemleak reports. One has to be five seconds old, and
# unchanged between two scans.
scan_for_leaks()
{
	echo scan >$kmemleak
	sleep 5
	echo scan >$kmemleak
	cat $kmemleak
}

needs_debug_kernel()
{
	[[ -e $kmemleak ]] || skip "needs scripts/vm --kernel debug"
}

# The tests that damage the kernel, or change its set-up, run only in scripts/vm.
needs_test_machine()
{
	[[ ${RDMASTRESS_HCA-} ]] || skip "only for the test machine"
}

after_failure()
{
	{ jq -c 'del(.runs[] | select(.verdict == "pass" or .verdict == "skip"))' "$report" ||
		cat "$report"; } 2>/dev/null
	[[ ! -c $node ]] || echo stop >"$node"
}

run_tests()
{
	[[ -c $node || ! $dev ]] || modprobe --quiet rdmastress
	if ((EUID != 0)) || [[ ! -c $node || ! $dev ]] || ! command -v jq >/dev/null; then
		skip_all "needs root, jq, an RDMA device and the module"
	fi
	run_plan "$@"
}
