# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash disable=SC2154
#
# Other consumers of RDMA, for programs that use lib.sh in the test machine. Each workload is one
# repetition: it gives back all that it takes, and fails if it could not do its work.

address=192.0.2.1
nvmet=/sys/kernel/config/nvmet
nqn=nqn.2014-08.org.example:selftest
# The overlay that holds $tmp has no block size.
namespace=/dev/shm/namespace

# verbs_loop OBJECTS COUNT: $verbs is what workloads/build prints.
verbs_loop()
{
	"$verbs" "$dev" loop "$1" "$2" 1
}

# start_verbs ARGUMENT...: leave that program running as process $application, until end_verbs.
# $launcher may name a command that executes it, such as setsid.
start_verbs()
{
	rm -f "$tmp/ready"
	${launcher:+"$launcher"} "$verbs" "$dev" "$@" >"$tmp/ready" &
	application=$!
	echo "$application" >>"$tmp/applications"
	await 60 test -s "$tmp/ready"
}

# End all those programs, and fail if one has ended by itself.
end_verbs()
{
	local pid

	while read -r pid; do
		kill "$pid"
		wait "$pid" || (($? == 128 + 15))
	done <"$tmp/applications"
	rm "$tmp/applications"
}

# has_listener PORT: of the RDMA CM or of TCP.
has_listener()
{
	[[ $(rdma resource show cm_id; ss -ltn) == *"LISTEN"*":$1"* ]]
}

# client_and_server PORT SERVER CLIENT: run two commands that meet at that port.
client_and_server()
{
	local server

	# shellcheck disable=SC2086
	timeout 120 $2 >"$tmp/server" 2>&1 &
	server=$!
	# shellcheck disable=SC2086
	if ! { await 60 has_listener "$1" && timeout 60 $3 >"$tmp/client" 2>&1 && wait "$server"; }; then
		kill "$server" 2>/dev/null
		fail "'$3' failed: $(tail "$tmp/server" "$tmp/client")"
	fi
}

rping_once()
{
	local options="-a $address -p 7174 -C 10 -V"

	client_and_server 7174 "rping -s $options" "rping -c $options"
}

# With -R, the server listens a second time, and a client that is quicker than that crashes.
perftest_once()
{
	local command="ib_write_bw -d $dev -F -p 18515 -s 4096 -n 50 -t 16"

	client_and_server 18515 "$command" "$command $address"
}

# Export a file over NVMe-oF, and load the host's driver.
start_nvme_target()
{
	local subsystem=$nvmet/subsystems/$nqn port=$nvmet/ports/1

	modprobe -a nvmet-rdma nvme-rdma
	mountpoint -q ${nvmet%/*} || mount -t configfs none ${nvmet%/*}
	head -c 64K /dev/urandom >"$tmp/blocks"
	truncate -s 1M $namespace

	mkdir $subsystem $subsystem/namespaces/1 $port
	echo 1 >$subsystem/attr_allow_any_host
	echo 1 >$subsystem/namespaces/1/buffered_io
	echo $namespace >$subsystem/namespaces/1/device_path
	echo 1 >$subsystem/namespaces/1/enable
	echo rdma >$port/addr_trtype
	echo ipv4 >$port/addr_adrfam
	echo $address >$port/addr_traddr
	echo 4420 >$port/addr_trsvcid
	ln -s $subsystem $port/subsystems/
}

stop_nvme_target()
{
	rm "$nvmet/ports/1/subsystems/$nqn"
	rmdir $nvmet/ports/1 $nvmet/subsystems/$nqn{/namespaces/1,}
}

# The node is there a little before it can be opened.
write_blocks()
{
	dd if="$tmp/blocks" of=/dev/nvme0n1 bs=16K oflag=direct conv=nocreat status=none 2>/dev/null
}

nvme_reconnect()
{
	echo "transport=rdma,traddr=$address,trsvcid=4420,nqn=$nqn,nr_io_queues=1,queue_size=16" \
		>/dev/nvme-fabrics
	await 60 write_blocks
	dd if=/dev/nvme0n1 bs=16K count=4 iflag=direct status=none | cmp - "$tmp/blocks"
	echo 1 >/sys/class/nvme/nvme0/delete_controller
}

add_link()
{
	rdma link add "$dev" type "$RDMASTRESS_HCA" netdev dummy0
}

replace_link()
{
	rdma link delete "$dev"
	add_link
}

reload_rxe()
{
	rdma link delete "$dev"
	rmmod rdma_rxe
	modprobe rdma_rxe
	add_link
}

# rdma_core_tests DIRECTORY: that is what "workloads/fetch rdma-core-tests" prints. Some of the
# tests fail on an unmodified rxe, so this requires only that the suite ran to its end.
rdma_core_tests()
{
	local gid

	# Each test would otherwise query the whole table.
	gid=$(grep -l ':ffff:c000:0201$' "/sys/class/infiniband/$dev/ports/1/gids/"[0-3])
	# pyverbs crashes when Python's collector frees the objects of a test that has failed.
	LD_LIBRARY_PATH=$1/usr/lib/x86_64-linux-gnu PYTHONPATH=$1/usr/lib/python3/dist-packages:$1/tests \
		python3 -c 'import atexit, gc, os, runpy, sys
gc.disable()
atexit.register(os._exit, 0)
runpy.run_path(sys.argv.pop(1))' \
		"$1/tests/run_tests.py" --dev "$dev" --gid "${gid##*/}" -v >"$tmp/suite" 2>&1 || true
	if ! grep -qE '^Ran [0-9]+ tests' "$tmp/suite" || (($(grep -cE '(^| )ok$' "$tmp/suite") < 50)); then
		fail "rdma-core's tests did not run: $(tail "$tmp/suite")"
	fi
}

# rdma_core_subset DIRECTORY ARGUMENT...: run workloads/rdma-core-subset.py on those tests.
rdma_core_subset()
{
	LD_LIBRARY_PATH=$1/usr/lib/x86_64-linux-gnu PYTHONPATH=$1/usr/lib/python3/dist-packages:$1:$1/tests \
		python3 "$selftests/common/workloads/rdma-core-subset.py" "${@:2}" --dev "$dev"
}
