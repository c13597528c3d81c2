# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
#
# What the benchmarks share. The programs under comparison run alternately within one boot, and
# their medians are compared.

# shellcheck source=selftests/common/lib.sh
. "${BASH_SOURCE[0]%/*}/../common/lib.sh"

samples=${RDMASTRESS_SAMPLES:-5}

# milliseconds COMMAND...: print how long it takes.
milliseconds()
{
	local start=${EPOCHREALTIME/./}

	# A command substitution does not inherit errexit.
	"$@" || return
	echo $(((${EPOCHREALTIME/./} - start) / 1000))
}

# median FILE: of its $samples figures.
median()
{
	sort -g "$1" | sed -n "$((samples / 2 + 1))p"
}

# in_turn COMMAND...: run each, which prints a figure, and leave their medians in $medians.
# All the figures of the Nth are in $tmp/figuresN.
in_turn()
{
	local i

	rm -f "$tmp"/figures*
	for _ in $(seq "$samples"); do
		for ((i = 1; i <= $#; i++)); do
			${!i} >>"$tmp/figures$i"
		done
	done
	medians=()
	for ((i = 1; i <= $#; i++)); do
		medians+=("$(median "$tmp/figures$i")")
	done
}

# ratio LABEL A B [CONDITION]: print A / B, and note in $missed if it is not, say, "<= 1.3".
ratio()
{
	awk -v label="$1" -v a="$2" -v b="$3" -v target="${4-}" "BEGIN {
		r = a / b; met = ${4:+r $4 ||} !target
		printf \"%s: %g against %g: %.2f times%s\\n\", label, a, b, r,
			target ? \" (target \" target (met ? \")\" : \": MISSED)\") : \"\"
		exit !met }" || missed=1
}

# End a test that has printed all its ratios.
all_met()
{
	[[ ! ${missed-} ]]
}
