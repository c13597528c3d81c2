#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Runs on the host: the README's first two blocks of commands. install.sh runs the
# third, and examples.sh the table.
#
# row: quick first-screen host minutes=2

# The tests are called by name.
# shellcheck disable=SC2317

# shellcheck source=selftests/common/ktap.sh
. "${0%/*}/../../common/ktap.sh"
# shellcheck source=selftests/common/readme.sh
. "${0%/*}/../../common/readme.sh"

cd "$checkout" || exit

every_block_has_a_test()
{
	[[ $(block 3) && ! $(block 4) ]]
}

# This test is itself run by "make test", so that command gets only a dry run.
demo_passes()
{
	exits 0 bash -e <(block 1 | sed 's/^make test/& --dry-run/')
	says '^# verdict: pass'
	says '^selftests/run$'
}

# found_as_shown NUMBER: run that command of the second block, and require what follows it.
found_as_shown()
{
	# Offsets and line numbers change with the kernel's version.
	local stable='s,+0x[0-9a-f/x]*,,; s/:[0-9]*$/:/'

	block 2 | awk -v wanted="$1" '/^\$ / { commands++ } commands == wanted' >"$tmp/example"
	exits 1 bash -e <(sed 's/^\$ //; /[^\\]$/ q' "$tmp/example")
	sed -e '0,/[^\\]$/ d' -e '/^\.\.\.$/ d' -e "$stable" "$tmp/example" >"$tmp/shown"
	sed -i "$stable" "$report"
	[[ -s $tmp/shown ]]
	! grep -vxFf "$report" "$tmp/shown" || fail "the README shows these lines, and the run did not"
}

leak_is_found_as_shown()
{
	found_as_shown 1
}

program_finds_it_as_shown()
{
	found_as_shown 2
}

# A command that follows a run's write, on its line or the next, would replace its exit status.
examples_keep_the_status()
{
	local write='(echo (?!devices|stop)|cat )[^\n;]*(>|tee )/dev/rdmastress'
	local loses="$write *(;|(#.*)?\n.*(cat|\.py) /dev/rdmastress\b(?!\" EXIT))"

	printf 'echo 1 >/dev/rdmastress; dmesg' | grep -qPz "$loses"
	printf 'echo 1 | sudo tee /dev/rdmastress # run\nsudo cat /dev/rdmastress' | grep -qPz "$loses"
	no_match grep -lPz "$loses" README.md Documentation/*.rst samples/*.{conf,py}
}

run_plan every_block_has_a_test examples_keep_the_status demo_passes leak_is_found_as_shown \
	program_finds_it_as_shown
