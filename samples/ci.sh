#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Usage: samples/ci.sh [--baseline FILE] [--results DIR] [VM-OPTION]... -- COMMAND [key=value]...
#
# Run one command of rdmastress in the test machine, and print its report.
#
#   --baseline FILE   do not fail on the findings of this saved report
#   --results DIR     leave report.json and junit.xml there
#
# Other options, such as --hca, --patch and --kernel, go to scripts/vm. The exit status is
# the program's, from 0 to 4, or that of scripts/vm, from 121 to 125.

set -Eeuo pipefail
# The 1 of a failed mkdir must not pass for a finding.
trap 'exit 125' ERR

checkout=$(realpath "$(dirname "$(realpath "$0")")/..")
baseline='' results='' vm_options=()

die()
{
	echo "${0##*/}: $1" >&2
	exit 125
}

while (($#)) && [[ $1 != -- ]]; do
	case $1 in
	--baseline=* | --results=*)	set -- "${1%%=*}" "${1#*=}" "${@:2}"; continue ;;
	--baseline | --results)		[[ ${2-} ]] || die "$1 needs a value" ;;&
	--baseline)			baseline=$2; shift ;;
	--results)			results=$2; shift ;;
	*)				vm_options+=("$1") ;;
	esac
	shift
done
(($# > 1)) || die "usage: ci.sh [--baseline FILE] [--results DIR] [VM-OPTION]... -- COMMAND [key=value]..."
[[ -x $checkout/scripts/vm ]] || die "run the copy that is in a checkout of rdmastress"

# The checkout is the one place that both the host and the guest can write to.
mkdir -p "$checkout/build"
shared=$(mktemp -d "$checkout/build/ci.XXXXXX")
trap 'rm -rf "$shared"' EXIT

program=(rdmastress)
if [[ $baseline ]]; then
	cat -- "$baseline" >"$shared/baseline.json" || die "cannot read the baseline '$baseline'"
	program+=(--baseline baseline.json)
fi
if [[ $results ]]; then
	# An earlier run's files must not stand in for those of a run that crashes.
	mkdir -p -- "$results"
	rm -f -- "$results"/{report.json,junit.xml}
fi

{
	printf '%q ' "${program[@]}" --json --junit junit.xml "${@:2}"
	printf '%s\n' '>report.json' 'echo $? >status' "[ ! -s report.json ] || ${program[*]} show report.json" true
} >"$shared/run"

# Status 121 is a fault of the emulator, and a rare one.
for _ in 1 2; do
	rm -f "$shared"/{report.json,junit.xml,status}
	status=0
	"$checkout/scripts/vm" "${vm_options[@]}" -- "cd build/${shared##*/} && bash run" || status=$?
	((status == 121)) || break
done

for file in report.json junit.xml; do
	[[ -z $results || ! -s $shared/$file ]] || cp -- "$shared/$file" "$results"
done

((status < 121 || status > 125)) || exit "$status"
((status == 0)) || die "scripts/vm ended with status $status"
status=$(cat "$shared/status")
[[ $status == [0-4] ]] || die "rdmastress ended with status $status"
exit "$status"
