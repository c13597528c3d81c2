# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
#
# Reads the commands that the README shows, so that tests run those very words.

readme=$(realpath "${BASH_SOURCE[0]%/*}/../../README.md")

# block NUMBER: print that block of code, counted from 1.
block()
{
	awk -v wanted="$1" '/^```/ { fences++; next } fences == 2 * wanted - 1' "$readme"
}

# Print the commands in the first column of the table of commands.
table_commands()
{
	# shellcheck disable=SC2016
	awk -F'|' '$2 ~ /^ `/ { print $2 }' "$readme" | grep -o '`[^`]*`' | tr -d '`'
}
