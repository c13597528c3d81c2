# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
#
# What the kselftest programs share. A program defines a function for each test
# and ends with "run_tests FUNCTION...". A test fails at its first command that
# fails, and its output is then shown with the latest report.
#
# On a real machine, load the module first, and set RDMASTRESS_DEV if the first
# RDMA device is not the one to test.

export LC_ALL=C

node=/dev/rdmastress
dev=${RDMASTRESS_DEV:-$(find /sys/class/infiniband -mindepth 1 -printf '%f\n' 2>/dev/null | sort | head -n 1)}
tmp=$(mktemp -d)
report=$tmp/report
ksft_skip=4
trap 'rm -rf "$tmp"' EXIT

fail()
{
	echo "$*" >&2
	return 1
}

# skip REASON: end the test without a result.
skip()
{
	echo "$*" >"$tmp/skip"
	exit $ksft_skip
}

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

# holds [JQ-OPTION]... FILTER: require that FILTER is true of the JSON report.
holds()
{
	jq -e "$@" "$report" >/dev/null || fail "not true of the report: ${*: -1}"
}

# says PATTERN: require that a line of the report matches.
says()
{
	grep -qE -- "$1" "$report" || fail "not in the report: $1"
}

# finds KIND FUNCTION: require just one finding, of KIND, with FUNCTION on its stack.
finds()
{
	# shellcheck disable=SC2016
	holds --arg kind "$1" --arg function "$2" \
		'.verdict == "fail" and (.findings | length == 1) and .findings[0].kind == $kind and
		 any(.findings[0].stack[]; test("^" + $function + "[+.]"))'
}

# await SECONDS COMMAND...: wait for COMMAND to succeed.
await()
{
	local deadline=$((SECONDS + $1))

	until "${@:2}"; do
		((SECONDS < deadline)) || fail "gave up waiting for: ${*:2}" || return
		sleep 0.1
	done
}

is_running()
{
	grep -q 'still running: round' "$node"
}

# start COMMAND: begin a run on $dev in the background, and wait for its rounds.
start()
{
	rm -f "$tmp/result"
	bash -c 'echo "$1" >"$2"' - "$1 dev=$dev format=json" "$node" 2>"$tmp/result" &
	writer=$!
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

# mark_log, then new_log: print what the kernel has logged in between.
mark_log()
{
	mark="selftest mark $BASHPID $RANDOM"
	echo "$mark" >/dev/kmsg
}

new_log()
{
	dmesg --notime | sed -n "/^$mark\$/,\$p"
}

# logged PATTERN: tell whether a new line matches. "grep -q" would break the pipe.
logged()
{
	new_log | grep -E -- "$1" >/dev/null
}

# The tests that damage the kernel, or change its set-up, run only in scripts/vm.
needs_test_machine()
{
	[[ ${RDMASTRESS_HCA-} ]] || skip "only for the test machine"
}

run_tests()
{
	local number=0 failed=0 skipped=0 name started status

	echo "KTAP version 1"
	if ((EUID != 0)) || [[ ! -c $node || ! $dev ]] || ! command -v jq >/dev/null; then
		echo "1..0 # SKIP needs root, jq, an RDMA device and the module loaded"
		exit $ksft_skip
	fi
	# shellcheck disable=SC2086
	[[ -z ${RDMASTRESS_TESTS-} ]] || set -- $RDMASTRESS_TESTS
	echo "1..$#"
	for name; do
		number=$((number + 1)) started=$SECONDS
		: >"$report"
		# Not the condition of an "if", which would switch errexit off.
		(set -eo pipefail; "$name") >"$tmp/output" 2>&1
		status=$?
		sed 's/^/# /' "$tmp/output"
		case $status in
		0)
			echo "ok $number $name # $((SECONDS - started)) s" ;;
		"$ksft_skip")
			skipped=$((skipped + 1))
			echo "ok $number $name # SKIP $(<"$tmp/skip")" ;;
		*)
			failed=$((failed + 1))
			{ jq -c 'del(.runs[] | select(.verdict == "pass" or .verdict == "skip"))' "$report" ||
				cat "$report"; } 2>/dev/null | head -c 8000 | awk '{ print "# | " $0 }'
			echo "not ok $number $name"
			echo stop >"$node" ;;
		esac
	done
	((failed == 0)) || exit 1
	((skipped < number)) || exit $ksft_skip
}
