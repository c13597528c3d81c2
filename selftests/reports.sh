#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Reports as other programs read them.
#
# row: quick control rxe step=2

# The tests are called by name, and jq expands what is in single quotes.
# shellcheck disable=SC2016,SC2317

# shellcheck source=selftests/common/lib.sh
. "${0%/*}/common/lib.sh"

quick="count=8 rounds=4 dev=$dev"

# parses STATUS SUMMARY: require this of the kernel's own KTAP parser.
parses()
{
	local status=0 kunit=${KDIR:-/lib/modules/$(uname -r)/build}/tools/testing/kunit/kunit.py

	[[ -e $kunit ]] || skip "needs KDIR= with the kernel's kunit.py"
	needs python3
	python3 "$kunit" parse "$report" >"$tmp/parsed" || status=$?
	if ((status != $1)) || ! grep -q "Testing complete. $2\$" "$tmp/parsed"; then
		fail "$(<"$tmp/parsed")"
	fi
}

kunit_accepts_a_pass()
{
	send pass "cycle $quick"$'\n'"help"$'\n'devices
	parses 0 'Ran 3 tests: passed: 3'
}

kunit_sees_a_failure_after_a_pass()
{
	exec 3<>$node
	echo "cycle $quick" >&3
	echo "cycle obj=qp send_sge=1000 $quick" 2>/dev/null >&3 || true
	echo 'x"\y' 2>/dev/null >&3 || true
	cat <&3 >"$report"
	says '^not ok 2 .* # ERROR '
	says '^# totals: pass=1 fail=0 inconclusive=1 skip=0$'
	parses 1 'Ran 3 tests: passed: 1, failed: 2'
	# The parser drops what follows "# ERROR", and must still show each reason.
	sed -n 's/^not ok .* # ERROR //p' "$report" >"$tmp/reasons"
	[[ $(grep -cFf "$tmp/reasons" "$tmp/parsed") == 2 ]] || fail "$(<"$tmp/parsed")"
}

log_has_the_command_and_one_verdict()
{
	mark_log
	send pass "cycle $quick seed=7"
	new_log >"$report"
	says '^rdmastress: cycle obj=cq count=8 .* seed=7$'
	[[ $(grep -c 'verdict' "$report") == 1 ]]
	says '^rdmastress: verdict: pass$'
	mark_log
	send ENODATA "cycle obj=qp send_sge=1000 $quick"
	logged '^rdmastress: verdict: inconclusive; .* cat /dev/rdmastress$'
}

report_names_the_machine()
{
	stress pass 'cycle count=8 rounds=4'
	holds --arg kernel "$(uname -r)" --arg dev "$dev" '.kernel == $kernel and
		(.runs[0].device | .name == $dev and (.driver | length > 0) and has("firmware"))'
	holds '.totals == {pass: 1, fail: 0, inconclusive: 0, skip: 0}'
}

device_name_stays_text()
{
	local name

	name=$(printf 'a" # SKIP\\\nok 2 \e[0m')

	needs_test_machine
	rdma dev set "$dev" name "$name"
	trap 'rdma dev set "$name" name "$dev"' EXIT
	send pass 'cycle count=8 rounds=4 format=json'
	holds --arg name "$name" '.runs[0].device.name == $name'
	send ENODATA 'cycle obj=qp send_sge=1000 count=1'
	parses 1 'Ran 1 tests: failed: 1'
	! grep -E $'^ok 2|\e' "$report" || fail "the name broke out of the report"
	# rxe logs the name as it is. /dev/kmsg has a line for each record, and ends with EAGAIN.
	{ dd if=/dev/kmsg iflag=nonblock bs=8k 2>/dev/null || true; } | grep ';rdmastress: .*SKIP' >"$tmp/ours"
	! grep -E '\\x(0a|1b)' "$tmp/ours" || fail "the name broke out of the log"
	rdma dev set "$name" name "$dev"
	trap - EXIT
}

run_tests kunit_accepts_a_pass kunit_sees_a_failure_after_a_pass \
	log_has_the_command_and_one_verdict report_names_the_machine device_name_stays_text
