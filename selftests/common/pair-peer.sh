#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# For scripts/vm --peer: run each command that the first guest leaves; see remote.sh.

# shellcheck source=selftests/common/lib.sh
. "${0%/*}/lib.sh"

is_as_before()
{
	[[ $(rdma resource) == "$before" ]]
}

before=$(rdma resource)
cd "${RDMASTRESS_SHARED:?needs scripts/vm --peer}" || exit
while await 10000 test -e command; do
	rm -f report
	mv command taken
	cat taken >$node &
	[[ $(<taken) != serve* ]] || await 60 is_listening
	: >begun
	while [[ $(jobs -pr) ]]; do
		[[ ! -e command && ! -e stop ]] || echo stop >$node
		sleep 0.3
	done
	cat $node >new
	jq -c '.findings[].summary, .runs[0].reason, .runs[0].clients[]?.reason | values' new
	{
		await 30 is_as_before || rdma resource
		dmesg | find_complaints
	} &>complaints
	mv new report
done
