#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Runs on the host: the README's first two blocks of commands. install.sh runs the
# third, and examples.sh the table.

# The tests are called by name.
# shellcheck disable=SC2317

# shellcheck source=selftests/ktap.sh
. "${0%/*}/ktap.sh"
# shellcheck source=selftests/readme.sh
. "${0%/*}/readme.sh"

cd "${0%/*}/.." || exit

every_block_has_a_test()
{
	[[ $(block 3) && ! $(block 4) ]]
}

# This is a part of "make test", which therefore only says what it would do.
demo_passes()
{
	exits 0 bash -e <(block 1 | sed 's/^make test/& --dry-run/')
	says '^# verdict: pass'
	says '^selftests/run$'
}

# Offsets within functions change with the kernel's version.
leak_is_found_as_shown()
{
	exits 0 bash -e <(block 2 | sed -n '/^\$ /,/[^\\]$/ { s/^\$ //; p }')
	block 2 | grep -E '^(#|not ok)' | sed 's,+0x[0-9a-f/x]*,,' >"$tmp/shown"
	sed -i 's,+0x[0-9a-f/x]*,,' "$report"
	[[ -s $tmp/shown ]]
	! grep -vxFf "$report" "$tmp/shown" || fail "the README shows these lines, and the run did not"
}

run_plan every_block_has_a_test demo_passes leak_is_found_as_shown
