# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash disable=SC2034,SC2154
#
# For programs that use lib.sh, and need another consumer to hold objects.

holders=()
# The command through which that consumer is started, if any.
holder_prefix=()

# End the processes of "hold", and any fault of a firmware model.
release()
{
	((${#holders[@]} == 0)) || kill "${holders[@]}"
	((${#holders[@]} == 0)) || wait "${holders[@]}" || true
	holders=()
	[[ ! ${hcactl-} || $RDMASTRESS_HCA =~ rxe|siw ]] || "$hcactl" fault none
}

# hold NAME SORT=COUNT...: have process $holder keep objects of $dev until the test ends. $held
# has the counts that it was granted.
hold()
{
	local output=$tmp/held.${#holders[@]}

	: >"$output"
	"${holder_prefix[@]}" "$selftests/common/hold-objects.py" "$dev" "$@" >"$output" &
	holder=$!
	holders+=("$holder")
	trap release EXIT
	await 240 test -s "$output"
	held=$(<"$output")
}
