#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# "pingpong", "bw" and "overrun" on an InfiniBand port that has no IPoIB, and what each
# adapter's driver makes of the keys of "bw".
#
# row: full infiniband-mlx5 mlx5
# row: full infiniband-swiotlb mlx5 append=swiotlb=131072,force
# row: full infiniband-mlx4 mlx4
# row: full infiniband-mthca mthca

# The tests are called by name, and jq expands what is in single quotes.
# shellcheck disable=SC2016,SC2317

# shellcheck source=selftests/common/lib.sh
. "${0%/*}/../../common/lib.sh"

traffic_needs_no_address()
{
	no_match grep -x 32 /sys/class/net/*/type
	stress pass 'pingpong qps=50 mode=event'
	holds '.runs[0] | .ledgers.dma == "on" and .gid == null and .pkey.value == "0xffff" and
		.traffic.completions == .traffic.passes * 400 and (has("address") | not)'
	stress pass 'overrun side=send rounds=1 force=1 account=none'
	holds '.runs[0].overruns[0].events > 0'
	stress EOPNOTSUPP 'pingpong qps=1 rdma_cm=1'
	says 'has no IP address'
}

gid_adds_a_grh()
{
	stress pass 'bw size=5000 iters=20 gid=0 mtu=512 verify=1 account=none'
	holds '.runs[0] | .gid.type == "ib" and .gid.index == 0 and .mtu == 512'
}

two_ports_reach_each_other()
{
	[[ $RDMASTRESS_HCA != mlx5 ]] || return 0
	stress pass 'pingpong qps=8 port=1 peer_port=2'
	holds '.runs[0] | .gid.type == "ib" and has("peer_device") and (has("address") | not) and
		.traffic.completions == .traffic.passes * 64'
	stress pass 'bw size=5000 iters=20 bidir=1 verify=1 port=2 peer_port=1 account=none'
}

rdma_is_verified()
{
	local op force=''

	if [[ $RDMASTRESS_HCA == mthca ]]; then
		stress EPERM 'bw op=write'
		says 'needs a global rkey.*add force=1'
		force=force=1
	fi
	for op in write read; do
		stress pass "bw op=$op size=5000 qps=3 iters=40 bidir=1 verify=1 $force account=none"
	done
	stress pass "bw op=write size=all iters=2 $force"
	holds --arg force "$force" '.runs[0].bandwidth[-1].bytes == (if $force == "" then 8 else 2 end) * 1048576'
}

# With bounce buffers, this takes an MR on both sides.
long_sends_are_verified()
{
	stress pass 'bw size=2M iters=2 verify=1 account=none'
}

inline_data_is_used_or_refused()
{
	local command='bw size=60 inline=60 iters=20 verify=1 account=none'

	if [[ $RDMASTRESS_HCA == mlx5 ]]; then
		stress pass "$command"
	else
		stress EOPNOTSUPP "$command"
		says 'inline data'
	fi
}

run_tests traffic_needs_no_address gid_adds_a_grh two_ports_reach_each_other rdma_is_verified \
	long_sends_are_verified inline_data_is_used_or_refused
