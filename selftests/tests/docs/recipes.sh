#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Tests of samples/ci.sh and samples/bisect.sh. Runs on the host and prints KTAP.
#
# row: quick recipe-statuses host \
#	tests=every_status_has_its_verdict,emulator_fault_is_retried,build_decides_what_boots,mistakes_end_the_bisection
# row: full recipe-ci host tests=baseline_excuses_only_old_findings minutes=3
# row: full recipe-bisect host tests=bisection_finds_the_leak minutes=4

# The tests are called by name, and the mocks expand their own variables.
# shellcheck disable=SC2016,SC2317

# shellcheck source=selftests/common/ktap.sh
. "${0%/*}/../../common/ktap.sh"

cd "$tmp" || exit
rxe=drivers/infiniband/sw/rxe
bugs=$selftests/bugs
bisect=$tmp/mock/samples/bisect.sh

# The samples beside a scripts/vm that runs its command on the host and exits with $VM, and a
# program that exits with $PROGRAM.
mock()
{
	rm -rf mock calls
	mkdir -p mock/{samples,scripts,bin}
	cp "$checkout"/samples/{ci,bisect}.sh mock/samples
	printf '%s\n' '#!/bin/bash' "echo \"\$*\" >>$tmp/calls" 'cd "${0%/*}/.." && sh -c "${*: -1}"' \
		'exit "${VM:-0}"' >mock/scripts/vm
	printf '%s\n' '#!/bin/bash' 'printf "<%s>" "$@"' 'exit "${PROGRAM:-0}"' >mock/bin/rdmastress
	chmod +x mock/{scripts,bin}/*
	PATH=$tmp/mock/bin:$PATH
}

every_status_has_its_verdict()
{
	local vm program ci verdict

	mock
	while read -r vm program ci verdict; do
		VM=$vm PROGRAM=$program exits "$ci" mock/samples/ci.sh -- cycle
		VM=$vm PROGRAM=$program exits "$verdict" "$bisect" --build true -- cycle
	done <<-END
		0 0 0 0
		0 1 1 1
		0 2 2 125
		0 3 3 125
		0 4 4 125
		0 101 125 125
		0 123 125 125
		0 127 125 125
		0 137 125 125
		1 0 125 125
		121 1 121 125
		122 0 122 125
		123 0 123 1
		124 0 124 125
		125 0 125 125
		126 0 125 125
		137 1 125 125
	END
	VM=124 exits 1 "$bisect" --build true --hang-is-bad -- cycle
	[[ -z $(ls mock/build) ]]
}

emulator_fault_is_retried()
{
	mock
	sed -i "\$i [[ \$(wc -l <$tmp/calls) != 1 ]] || exit 121" mock/scripts/vm
	exits 0 mock/samples/ci.sh --results results -- cycle "dev=it's \$x"
	[[ $(wc -l <calls) == 2 && $(<results/report.json) == *"<cycle><dev=it's \$x>" ]]

	echo 'exit 123' >mock/scripts/vm
	exits 123 mock/samples/ci.sh --results results -- cycle
	[[ -z $(ls results) ]] || fail "the results of the earlier run were left"
}

build_decides_what_boots()
{
	mock
	exits 125 "$bisect" --build 'exit 130' -- cycle
	[[ ! -e calls ]] || fail "a kernel that did not build was booted"
	exits 0 "$bisect" --build true --hca siw -- cycle
	grep -q -- "^--kernel $tmp --hca siw -- " calls
}

mistakes_end_the_bisection()
{
	mock
	exits 255 "$bisect" -- cycle
	exits 255 "$bisect" --build true --base HEAD -- cycle
	exits 255 "$bisect" --build true
	exits 255 "$bisect" --base no-such-commit -- cycle
	exits 125 mock/samples/ci.sh --baseline missing.json -- cycle
	says 'cannot read the baseline'
	[[ ! -e calls ]]
}

baseline_excuses_only_old_findings()
{
	local ci=("$checkout/samples/ci.sh" --patch "$bugs/rxe-qp-socket-leak.patch")

	exits 1 "${ci[@]}" --results old -- cycle obj=qp
	exits 0 "${ci[@]}" --baseline old/report.json --results same -- cycle obj=qp
	grep -q '<testcase' same/junit.xml
	no_match grep '<failure' same/junit.xml

	exits 1 "${ci[@]}" --patch "$bugs/made-up-work-item-leak.patch" --baseline old/report.json \
		--results worse -- cycle obj=qp
	says '^findings: new=[1-9][0-9]* known=[1-9]'
	grep -q '<failure' worse/junit.xml
}

commit()
{
	git add --all
	git -c user.name=Developer -c user.email=developer@example.org commit --quiet -m "$1"
}

# The commit in the middle, which git tries first, does not compile.
bisection_finds_the_leak()
{
	git init --quiet linux
	cd linux
	mkdir -p $rxe Documentation
	cp "$("$checkout/scripts/setup/kernel")/tree/$rxe/rxe_qp.c" $rxe
	commit base
	git tag base
	echo one >Documentation/rxe.rst && commit documented
	echo two >Documentation/rxe.rst && commit reworded
	echo 'not C' >>$rxe/rxe_qp.c && commit broken
	sed -i '$d' $rxe/rxe_qp.c && commit repaired
	patch --quiet -p1 <"$bugs/rxe-qp-socket-leak.patch" && commit leaking
	echo three >Documentation/rxe.rst && commit last

	git bisect start HEAD base
	exits 0 git bisect run "$checkout/samples/bisect.sh" --base base -- cycle obj=qp
	git bisect log >"$report"
	says '^# skip: .* broken$'
	says '^# good: .* repaired$'
	says '^# bad: .* leaking$'
	says '^# first .?bad.? commit: .* leaking$'
}

run_plan every_status_has_its_verdict emulator_fault_is_retried build_decides_what_boots \
	mistakes_end_the_bisection baseline_excuses_only_old_findings bisection_finds_the_leak
