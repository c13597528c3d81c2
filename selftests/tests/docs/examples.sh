#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# The README's commands, the samples, and the manual's recipes and steps for kselftest, on rxe
# in scripts/vm.
#
# row: full examples rxe memory=4G timeout=3600

# The tests are called by name, and jq expands what is in single quotes.
# shellcheck disable=SC2016,SC2317

# shellcheck source=selftests/common/lib.sh
. "${0%/*}/../../common/lib.sh"
# shellcheck source=selftests/common/readme.sh
. "${0%/*}/../../common/readme.sh"

readme_commands_work()
{
	local command commands

	needs_test_machine
	mapfile -t commands < <(table_commands)
	((${#commands[@]} > 10))
	ip address add 192.0.2.2/24 dev dummy0
	for command in "${commands[@]}"; do
		echo "$command, at $SECONDS s"
		case $command in
		serve* | watch*)
			launch "$command"
			await 60 grep -qE 'still running: (listening|watching)' $node
			send pass stop
			ends EINTR ;;
		*)
			send pass "$command" ;;
		esac
	done
}

# With a byte order mark and CRLF, as Notepad saves them.
# The host tests show that other forms parse to the same commands.
command_files_work()
{
	local sample

	needs_test_machine
	for sample in "$selftests"/../samples/*; do
		case $sample in
		*.conf)
			echo "${sample##*/}"
			send pass $'\xef\xbb\xbf'"$(sed 's/$/\r/' "$sample")"
			says "^# totals: pass=$(grep -c '^[a-z]' "$sample") fail=0 inconclusive=0 skip=0\$" ;;
		*)
			grep -q "samples/${sample##*/}" "$selftests"/tests/*/*.sh || fail "no test runs $sample" ;;
		esac
	done
}

# recipe EXPECTED COMMAND FILTER [KEYS]: require that the manual has COMMAND, and that FILTER
# is true of its report.
recipe()
{
	grep -qF -- "- \`\`$2\`\`" "$selftests/../Documentation/recipes.rst"
	echo "$2, at $SECONDS s"
	stress "$1" "$2 ${4-}"
	holds "$3"
}

short_recipes_work()
{
	local small

	needs_test_machine
	recipe pass 'limits obj=qp count=max force=1' '.runs[0].count | .advertised > 0 and .first > 0'
	recipe pass 'limits obj=conn count=max force=1' '.runs[0].count | .bound == "budget" and .ran_out == null' mem=32m
	recipe pass 'limits send_wr=4096 recv_wr=4096' '.runs[0].cqe_that_cannot_overrun.shared >= 8192'
	recipe pass 'limits send_wr=max inline=64' '.runs[0].limits[0].largest > 1024' mem=8m
	recipe EOPNOTSUPP 'limits pages=256 mr_type=integrity' '.runs[0].reason | test("integrity")'
	recipe pass 'limits resize=1' '.runs[0].cq_resize'
	stress pass 'limits obj=mr pages=16'
	small=$(jq '.runs[0].object_cost.bytes' "$report")
	recipe pass 'limits obj=mr pages=256' "$small > 0 and .runs[0].object_cost.bytes > $small"
	recipe pass 'pingpong qps=1026 cqs=1' '.runs[0].traffic | .passes > 0 and .completions == .passes * 1026 * 8'
	stress pass 'pingpong qps=1026 cqs=all account=none'
	holds '.runs[0].traffic | .passes > 0 and .completions == .passes * 1026 * 8'
}

# rxe grants this QP, and siw does not.
refused_qp_recipe_works()
{
	local dev=siw0

	needs_test_machine
	ip link add dummy1 up type dummy
	trap 'rdma link delete siw0; ip link delete dummy1' EXIT
	rdma link add $dev type siw netdev dummy1
	recipe EUCLEAN 'limits send_wr=128 inline=220' '[.findings[] | [.field, .largest]] == [["inline", 80]]'
}

kselftest_runner_passes()
{
	local linux=$tmp/linux

	needs_test_machine
	mkdir "$linux" "$tmp/work"
	mount -t tmpfs tmpfs "$tmp/work"
	mkdir "$tmp"/work/{upper,work}
	mount -t overlay -o "lowerdir=$(realpath "$KDIR"),upperdir=$tmp/work/upper,workdir=$tmp/work/work" linux "$linux"
	trap 'umount "$tmp"/{linux,work}' EXIT

	cp -r "$selftests" "$linux/tools/testing/selftests/rdmastress"
	exits 0 make -C "$linux/tools/testing/selftests" TARGETS=rdmastress install INSTALL_PATH="$tmp/kselftest"
	# As on a real machine.
	exits 0 env -u RDMASTRESS_HCA "$tmp/kselftest/run_kselftest.sh" --collection rdmastress
	says '^# Totals: pass:3 fail:0 xfail:0 xpass:0 skip:0'
}

run_tests command_files_work short_recipes_work refused_qp_recipe_works kselftest_runner_passes \
	readme_commands_work
