#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Usage: git bisect run samples/bisect.sh HOW [--hang-is-bad] [OPTION]... -- COMMAND [key=value]...
#
# Judge the kernel commit that is checked out, in the test machine. HOW is one of
#
#   --build 'COMMAND'   build the kernel with this, and boot it; after O=, add --kernel DIR
#   --base COMMIT       apply the changes since COMMIT to the stock kernel's modules
#
# Other options, such as --baseline and --hca, are those of samples/ci.sh.

set -uo pipefail

# What git bisect makes of an exit status.
good=0 bad=1 skip=125 abort=255

build='' base='' on_hang=$skip options=()

die()
{
	echo "${0##*/}: $1" >&2
	exit $abort
}

while (($#)) && [[ $1 != -- ]]; do
	case $1 in
	--build=* | --base=*)	set -- "${1%%=*}" "${1#*=}" "${@:2}"; continue ;;
	--build | --base)	[[ ${2-} ]] || die "$1 needs a value" ;;&
	--build)		build=$2; shift ;;
	--base)			base=$2; shift ;;
	--hang-is-bad)		on_hang=$bad ;;
	*)			options+=("$1") ;;
	esac
	shift
done
[[ $# -gt 1 && (($build && -z $base) || ($base && -z $build)) ]] ||
	die "usage: bisect.sh --build 'COMMAND' | --base COMMIT [OPTION]... -- COMMAND [key=value]..."

if [[ $build ]]; then
	if ! sh -c "$build"; then
		echo "${0##*/}: skipping a commit that does not build" >&2
		exit $skip
	fi
	options=(--kernel "$PWD" "${options[@]}")
else
	patch=$(mktemp) || exit $abort
	trap 'rm -f "$patch"' EXIT
	# scripts/vm refuses a patch that has nothing but these.
	git diff-tree -p "$base" HEAD -- ':(top,exclude)'{Documentation,MAINTAINERS,tools} >"$patch" ||
		die "cannot compare '$base' with HEAD"
	options+=(--patch "$patch")
fi

"$(dirname "$(realpath "$0")")/ci.sh" "${options[@]}" "$@"
status=$?
case $status in
0)		exit $good ;;
# A finding, or a kernel that crashed.
1 | 123)	exit $bad ;;
124)		exit $on_hang ;;
esac
echo "${0##*/}: skipping a commit that got no verdict (status $status)" >&2
exit $skip
