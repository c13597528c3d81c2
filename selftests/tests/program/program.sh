#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# The rdmastress program on the module: statuses, signals, the terminal, and source lines.
#
# row: quick program rxe patch=made-up-faults minutes=2

# The tests are called by name, and jq expands what is in single quotes.
# shellcheck disable=SC2016,SC2317

# shellcheck source=selftests/common/lib.sh
. "${0%/*}/../../common/lib.sh"
# shellcheck source=selftests/common/source-lines.sh
. "${0%/*}/../../common/source-lines.sh"

# plant FAULT: choose a fault of bugs/made-up-faults.patch, until the test ends.
plant()
{
	set_switch /sys/module/rdma_rxe/parameters/fault made-up-faults "$1"
}

# in_json STATUS ARGUMENT...: require that status, and leave only standard output in $report.
in_json()
{
	local status=0

	rdmastress --json "${@:2}" >"$report" || status=$?
	((status == $1)) || fail "'${*:2}' exited with $status, expected $1"
	[[ $(wc -l <"$report") == 1 ]]
}

each_verdict_has_its_status()
{
	exits 0 rdmastress cycle obj=pd --count 64 --junit "$tmp/junit.xml"
	says '^verdict: pass$'
	grep -q '<testcase name="cycle obj=pd on ' "$tmp/junit.xml"
	in_json 0 cycle obj=pd --count 64
	holds '.runs[0].command | test(" count=64 ")'

	exits 2 rdmastress cycle dev=nonesuch
	says '^rdmastress: .*nonesuch'
	in_json 2 cycle count=many
	holds '.errors[0].errno == "EINVAL"'
	exits 3 rdmastress cycle rounds=1000000 timeout=1
	says '^INCONCLUSIVE: cycle '
	exits 4 rdmastress check only=no-memory
	says '^Skipped check inject on .*an injected failure'
}

answers_are_printed()
{
	exits 0 rdmastress devices
	says "name: $dev\$"
	exits 0 rdmastress help cycle
	says '^ +count '
	no_match grep verdict: "$report"
	exits 0 rdmastress limits obj=cq
	says '^ +cq +cqe +32767 +32767 '
}

interrupt_gives_the_partial_report()
{
	local signal program status

	for signal in HUP INT TERM; do
		env --default-signal rdmastress --json cycle obj=pd rounds=1000000 >"$report" &
		program=$! status=0
		await 60 is_running
		kill -$signal $program
		wait $program || status=$?
		((status == 3)) || fail "SIG$signal gave the status $status"
		holds '.errors[0].errno == "EINTR" and (.runs | length == 1)'
		holds '.runs[0] | .verdict == "inconclusive" and .running? == null'
	done
}

nohup_outlives_a_hangup()
{
	local program status=0

	nohup rdmastress --json cycle obj=pd rounds=1000000 >"$report" &
	program=$!
	await 60 is_running
	kill -HUP $program
	sleep 3
	is_running
	echo stop >$node
	wait $program || status=$?
	((status == 3))
}

busy_device_is_explained()
{
	start 'cycle obj=pd rounds=1000000'
	exits 2 rdmastress cycle
	says 'another run is active'
	says 'rdmastress stop'
	exits 0 rdmastress stop
	ends EINTR
}

terminal_has_progress_and_fits()
{
	plant percpu
	exits 1 env TERM=xterm script --quiet --return /dev/null \
		--command 'stty cols 80 rows 24; rdmastress cycle settle=1'
	says '\[=+> +\] +[0-9]+% '
	# The line of progress is erased before the report begins.
	grep -qazP 'cycle obj=cq on (?s:.*)\x1b\[2K(?s:.*)FINDING' "$report"
	sed -i 's/\x1b\[[0-9;]*[A-Za-z]//g; s/\r/\n/g' "$report"
	no_match grep -E '.{81}' <(sed -n '/^FINDING/,$p' "$report")
	says '^  repeat with: rdmastress cycle .* \\$'
}

leaks_have_their_lines()
{
	local fault line

	for fault in percpu/alloc_percpu vmalloc/vmalloc pages/alloc_pages; do
		plant "${fault%/*}"
		line=$(planted_line made-up-faults rxe_faults.h "sink = .*${fault#*/}\\(")
		names_line "$line" cycle settle=1
	done
	says 'For source lines in vmlinux.*, install linux-image-.*-dbg'
}

baseline_tells_new_from_known_and_fixed()
{
	plant percpu
	in_json 1 cycle settle=1
	holds --arg line "$(planted_line made-up-faults rxe_faults.h 'sink = .*alloc_percpu\(')" \
		'.findings[0] | (.source | length) == (.stack | length) and any(.source[]; . == $line)'
	cp "$report" "$tmp/baseline"

	exits 0 rdmastress --baseline "$tmp/baseline" cycle settle=1
	says '^findings: new=0 known=1 fixed=0$'
	plant vmalloc
	exits 1 rdmastress --baseline "$tmp/baseline" cycle settle=1
	says '^findings: new=1 known=0 fixed=0$'
	plant none
	exits 0 rdmastress --baseline "$tmp/baseline" cycle settle=1
	says '^findings: new=0 known=0 fixed=1$'
}

# complete_line LINE: print what Tab offers at the end of LINE.
complete_line()
(
	# shellcheck source=tools/rdmastress.bash
	. "$checkout/tools/rdmastress.bash"
	set +e
	COMP_LINE=$1 COMP_POINT=${#1} _rdmastress
	printf '%s\n' "${COMPREPLY[@]}"
)

# The table in tools/rdmastress.bash has to follow the module's.
completion_has_the_modules_words()
{
	local command

	[[ $(complete_line 'rdmastress --junit a cy') == cycle ]]
	[[ $(complete_line 'rdmastress cycle --base') == --baseline ]]
	[[ $(complete_line 'rdmastress cycle dev=rx') == "$dev" ]]
	[[ $(complete_line "rdmastress show $checkout/READ") == "$checkout/README.md" ]]

	diff <(complete_line 'rdmastress ' | grep -vx show | sort) \
		<(rdmastress help | sed -nE '/^Commands/,/^$/ s/^  ([a-z]+) .*/\1/p' | sort)
	for command in $(complete_line 'rdmastress ' | grep -vxE 'help|show'); do
		diff <(complete_line "rdmastress $command " | sed -n 's/=$//p' | sort) \
			<(rdmastress help "$command" | sed -nE '/^  format /d; s/^  ([a-z_]+) .*/\1/p' | sort -u)
	done
}

lack_of_permission_is_explained()
{
	install "$(command -v rdmastress)" /usr/local/bin/unprivileged
	exits 2 setpriv --reuid=nobody --regid=nogroup --clear-groups /usr/local/bin/unprivileged cycle
	says sudo
}

missing_module_is_explained()
{
	trap 'rm -f $node; insmod "$RDMASTRESS_KO"' EXIT
	rmmod rdmastress
	exits 2 rdmastress cycle
	says 'make install'
	echo 1 >$node
	exits 2 rdmastress cycle
	says 'plain file'
}

[[ ${RDMASTRESS_HCA-} ]] || skip_all "only for the test machine"
run_tests each_verdict_has_its_status answers_are_printed interrupt_gives_the_partial_report \
	nohup_outlives_a_hangup busy_device_is_explained terminal_has_progress_and_fits \
	leaks_have_their_lines baseline_tells_new_from_known_and_fixed \
	completion_has_the_modules_words lack_of_permission_is_explained missing_module_is_explained
