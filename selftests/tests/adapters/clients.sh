#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Usage: clients.sh RDMA-CORE-TESTS [TEST]...
#
# Other people's programs agree with a firmware model. Their providers build WQEs and read CQEs
# without the kernel's driver. RDMA-CORE-TESTS is what common/workloads/fetch prints.
#
# row: full clients-mlx5 mlx5 timeout=1800 minutes=3 -- \
#	$(selftests/common/workloads/fetch rdma-core-tests)
# row: full clients-mlx4 mlx4 timeout=1800 minutes=3 -- \
#	$(selftests/common/workloads/fetch rdma-core-tests)
# row: full clients-mthca mthca timeout=1800 minutes=3 -- \
#	$(selftests/common/workloads/fetch rdma-core-tests)
# row: full clients-mlx5-roce mlx5 link=roce timeout=1800 minutes=3 -- \
#	$(selftests/common/workloads/fetch rdma-core-tests)

# The tests are called by name.
# shellcheck disable=SC2317

# shellcheck source=selftests/common/lib.sh
. "${0%/*}/../../common/lib.sh"
# shellcheck source=selftests/common/hca.sh
. "${0%/*}/../../common/hca.sh"
# shellcheck source=selftests/common/workloads.sh
. "${0%/*}/../../common/workloads.sh"

suite=${1:?name the output of workloads/fetch}
shift

# Each program would otherwise choose its own, or none.
gid=0
if [[ ${RDMASTRESS_LINK-} == roce ]]; then
	gid=$(grep -l ':ffff:c000:0201$' "/sys/class/infiniband/$dev/ports/1/gids/"[0-7] | tail -n 1)
	gid=${gid##*/}
fi

has_tcp_listener()
{
	[[ $(ss --no-header --listening --tcp "sport = :$1") ]]
}

# both_sides COMMAND: run it as a server and as a client, which meet through TCP.
both_sides()
{
	local server

	# shellcheck disable=SC2086
	timeout 120 $1 -d "$dev" -p 18515 >"$tmp/server" 2>&1 &
	server=$!
	# shellcheck disable=SC2086
	if ! { await 60 has_tcp_listener 18515 &&
		timeout 60 $1 -d "$dev" -p 18515 127.0.0.1 >"$report" 2>&1 && wait "$server"; }; then
		kill "$server" 2>/dev/null
		fail "'$1' failed: $(tail "$tmp/server" "$report")"
	fi
}

# With -c the server checks what arrives, and only prints what is wrong.
pingpongs_pass()
{
	local kind

	for kind in 'rc -s 9000' 'rc -e' 'uc -s 9000' 'ud -s 1000' 'srq -q 4'; do
		both_sides "ibv_${kind/ /_pingpong } -g $gid -n 50 -c"
		says '^50 iters in'
		no_match grep 'invalid data' "$tmp/server"
	done
}

perftest_passes()
{
	local program

	for program in ib_{send,write,read}_bw' -s 65536 -t 16' ib_write_lat 'ib_atomic_bw -t 16' \
		'ib_atomic_lat -A CMP_AND_SWAP'; do
		both_sides "$program -F -x $gid -n 50"
		says '^ *[0-9]+ +50 '
	done
}

rdma_cm_connects()
{
	ipoib_up
	rping_once
	perftest_once
}

# What the models lack is left out: XRC and the resizing of a CQ.
rdma_core_tests_pass()
{
	local passed

	exits 0 rdma_core_subset "$suite" addr,atomic,cq,cq_events,cqex,mr,pd,qp,qpex,srq \
		'xrc|resize_cq' --gid "$gid"
	passed=$(sed -n 's/^passed: //p' "$report")
	echo "$passed of rdma-core's tests passed; $(grep ^OK "$report")"
	# The others need features that the adapter lacks, and mthca lacks most.
	((passed >= 40))
}

(($# > 0)) || set -- pingpongs_pass perftest_passes rdma_cm_connects rdma_core_tests_pass
run_tests "$@"
