#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Tests of what scripts/vm promises. Runs on the host and prints KTAP.
#
# row: full machine host

# The tests are called by name, and their commands are for the guest's shell.
# shellcheck disable=SC2016,SC2317

# shellcheck source=selftests/common/ktap.sh
. "${0%/*}/../../common/ktap.sh"

cd "$checkout" || exit
saved=.machine-test-$$
trap 'rm -rf "$tmp" "$saved"' EXIT

# vm STATUS ARG...: run scripts/vm, and require that exit status.
vm()
{
	local status=0

	scripts/vm "${@:2}" >"$tmp/out" 2>"$report" || status=$?
	((status == $1)) || fail "exit status $status, expected $1"
}

said()
{
	grep -qF -- "$1" "$report" || fail "expected the message: $1"
}

# new_file PATH: print a patch that creates PATH.
new_file()
{
	printf '%s\n' '--- /dev/null' "+++ b/$1" '@@ -0,0 +1 @@' '+/* new */'
}

# first_line PATH TEXT: print a patch that adds TEXT after the first line of PATH.
first_line()
{
	local file

	file=$(scripts/setup/kernel)/tree/$1
	diff -u --label "a/$1" --label "b/$1" "$file" <(sed "1a $2" "$file") || (($? == 1))
}

# make_series: fill $tmp/series as git format-patch does. The second patch needs the first, and
# the cover letter and a commit message hold diffs that do not apply.
make_series()
(
	local files=(drivers/nvme/{host,target}/rdma.c include/linux/nvme-rdma.h)
	local git=(git -c user.name=Developer -c user.email=developer@example.org)

	git init --quiet "$tmp/linux"
	tar -C "$(scripts/setup/kernel)/tree" -c "${files[@]}" | tar -C "$tmp/linux" -x
	cd "$tmp/linux"
	git add . && "${git[@]}" commit --quiet -m base

	echo '#define SERIES "first"' >>include/linux/nvme-rdma.h
	echo 'MODULE_INFO(series, SERIES);' | tee -a drivers/nvme/{host,target}/rdma.c >/dev/null
	"${git[@]}" commit --quiet -am "first"$'\n\n'"$(new_file mm/quoted.c | sed 's/^/  /')"
	sed -i 's/"first"/"second"/' include/linux/nvme-rdma.h
	"${git[@]}" commit --quiet -am second
	"${git[@]}" format-patch --quiet -v2 --cover-letter --interdiff=HEAD~2 -o "$tmp/series" HEAD~2
	sed -i 's/$/\r/' "$tmp"/series/v2-0002-*
)

bad_usage_is_refused()
{
	vm 125 --hca none && said 'choose rxe' &&
	vm 125 --kernel 2.6 && said 'stock' &&
	vm 125 --kernel debug --hca mlx5 && said 'no driver for mlx5' &&
	vm 125 --hca mlx4 --link roce && said 'needs mlx5' &&
	vm 125 --hca mlx4 --link up && said 'choose ib, roce or down' &&
	vm 125 --link down && said '--link needs' &&
	vm 125 --iommu && said '--iommu needs' &&
	vm 125 --memory lots && said '512M' &&
	vm 125 --timeout soon && said 'seconds' &&
	vm 125 --patch && said 'needs a value' &&
	vm 125 --patch "$tmp/missing" && said 'cannot read' &&
	vm 125 --patch scripts && said 'no *.patch file' &&
	vm 125 true && said 'after --'
}

useless_patches_are_refused()
{
	vm 125 --patch <(echo text) -- true && said 'does not apply' &&
	vm 125 --patch <(new_file mm/new.c) -- true && said 'mm/new.c would not reach' &&
	vm 125 --patch <(new_file drivers/infiniband/sw/rxe/new.c) -- true && said 'No module' &&
	vm 125 --patch selftests/bugs/mthca-doorbell-slots.patch -- true && said 'ib_mthca.ko' &&
	vm 125 --patch <(first_line drivers/nvme/host/tcp.c '/* new */') -- true && said 'only nvme-tcp.ko' &&
	vm 125 --patch <(first_line include/linux/blk-mq.h '/* new */') -- true && said 'also goes into'
}

# One boot for several promises, since each boot takes seconds.
command_owns_output_and_status()
{
	head -c 300000 /dev/urandom >"$saved"
	cp "$saved" "$tmp/bytes"
	vm 42 -- "cat $saved >/dev/stdout; echo \"it's apart\" >&2
		  echo \$RDMASTRESS_HCA \$(id -u) \$PWD \$(ls /sys/class/infiniband /sys/class/net) \
			\$(cat /sys/module/rdmastress/initstate) >$saved
		  sleep 1000 & exit 42" &&
	cmp "$tmp/bytes" "$tmp/out" && said "it's apart" &&
	[[ $(<"$saved") == "rxe 0 $(pwd -P) "*" rxe0 "*" dummy0 lo live" ]]
}

patch_reaches_the_guest()
{
	vm 0 --no-load --patch selftests/bugs/made-up-rare-cq-leak.patch -- '
		grep -q rxe_cq_init_stamp /proc/kallsyms && test -s /sys/kernel/btf/rdma_rxe &&
		! test -e /sys/module/rdmastress && insmod $RDMASTRESS_KO'
}

series_reaches_the_upper_layers()
{
	make_series
	vm 0 --no-load --patch "$tmp/series" -- '
		modprobe -a nvme-rdma nvmet-rdma null_blk rpcrdma || exit
		for module in nvme_rdma nvmet_rdma; do
			modinfo -F series $module
			id=$(tail -c 20 /sys/module/$module/notes/.note.gnu.build-id | od -An -tx1 | tr -d " \n")
			readelf -S /usr/lib/debug/.build-id/$(echo $id | sed "s,..,&/,").debug | grep -q debug_line &&
			test -s /sys/kernel/btf/$module || exit
		done' &&
	[[ $(<"$tmp/out") == second$'\n'second ]]
}

later_runs_are_unpatched()
{
	mkdir "$tmp/empty"
	vm 0 --hca siw --memory 1G --patch /dev/null --patch "$tmp/empty" -- '
		modprobe rdma_rxe && ! grep -q rxe_cq_init_stamp /proc/kallsyms &&
		test $(awk "/MemTotal/ { print \$2 }" /proc/meminfo) -lt 1048576 &&
		rdma -j link | jq -e ".[0].ifname == \"siw0\"" && python3 -c "import json"'
}

panic_is_reported()
{
	vm 123 -- 'echo c >/proc/sysrq-trigger' && said 'Kernel panic'
}

stale_code_is_told_from_a_crash()
{
	local oops='echo "<2>Oops: int3: 0000" >/dev/kmsg; echo "<2>Code: 43 20 BYTE <90> 4c" >/dev/kmsg'

	vm 121 -- "${oops/BYTE/66}" && said 'had replaced' && vm 123 -- "${oops/BYTE/cc}"
}

hang_is_reported()
{
	vm 124 --timeout 1 -- 'echo begun; sleep 1000' && said 'console log' &&
	[[ $(<"$tmp/out") == begun ]]
}

hung_boot_is_retried_and_told_apart()
{
	RDMASTRESS_BOOT_TIMEOUT=1 RDMASTRESS_APPEND=rdinit=/none\ root=/dev/none\ rootwait \
		vm 122 -- true && said 'trying again' && said 'boot failure'
}

peer_is_reachable_until_frozen()
{
	vm 0 --no-load --timeout 120 --peer 'echo up; echo hello >$RDMASTRESS_SHARED/note; sleep 600' -- '
		reach() { busybox ping -c 1 -W 2 192.0.2.2 >/dev/null; }
		reach && peer freeze && ! reach && peer thaw && reach && cat $RDMASTRESS_SHARED/note' &&
	said 'peer: up' && [[ $(<"$tmp/out") == hello ]]
}

tests=(
	bad_usage_is_refused
	useless_patches_are_refused
	command_owns_output_and_status
	patch_reaches_the_guest
	series_reaches_the_upper_layers
	later_runs_are_unpatched
	peer_is_reachable_until_frozen
	stale_code_is_told_from_a_crash
	panic_is_reported
	hang_is_reported
	hung_boot_is_retried_and_told_apart
)

run_plan "${tests[@]}"
