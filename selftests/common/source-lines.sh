# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash disable=SC2154
#
# Checks the program's source lines against the patched source. Needs lib.sh and $KDIR.

# planted_line PATCH FILE PATTERN: print FILE:LINE for the one line of rxe's FILE that matches
# once bugs/PATCH.patch is applied.
planted_line()
{
	local tree=$tmp/$1 rxe=drivers/infiniband/sw/rxe number

	if [[ ! -d $tree ]]; then
		mkdir -p "$tree/$rxe"
		cp "$KDIR/$rxe"/*.[ch] "$tree/$rxe"
		patch --quiet -d "$tree" -p1 <"$selftests/bugs/$1.patch" >&2
	fi
	number=$(grep -nE -- "$3" "$tree/$rxe/$2" | cut -d: -f1)
	[[ $number =~ ^[0-9]+$ ]] || fail "'$3' is not on just one line of $2" || return
	echo "$rxe/$2:$number"
}

# names_line FILE:LINE ARGUMENT...: require that the program fails with a report of at most 40
# lines, and that the first source line in it is that one, and among the first ten.
names_line()
{
	local first

	exits 1 rdmastress "${@:2}"
	first=$(head -n 10 "$report" | awk '/[.][ch]:[0-9]+$/ && !found++ { print $NF }')
	[[ $first == "$1" ]] || fail "the first source line is '$first', and not $1"
	(($(wc -l <"$report") <= 40)) || fail "the report is too long"
}
