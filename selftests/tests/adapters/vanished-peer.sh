#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# A bandwidth sweep that ends in status 12, a CQ overrun and an internal error of the adapter, as
# reported of mlx4 in 2010.
#
# row: full vanished-peer mlx4

# The tests are called by name, and jq expands what is in single quotes.
# shellcheck disable=SC2016,SC2317

# shellcheck source=selftests/common/lib.sh
. "${0%/*}/../../common/lib.sh"
# shellcheck source=selftests/common/hca.sh
. "${0%/*}/../../common/hca.sh"

sweep='bw size=all iters=600 tx_depth=300 rx_depth=300 account=none'

# The peer answers all the messages of 2 bytes, and leaves during those of 4.
peer_leaves()
{
	fault vanish 700
	stress EUCLEAN "$sweep $*"
	jq -r '.findings[].summary' "$report"
	holds '.findings[0] | .status == "RETRY_EXC_ERR" and .status_code == 12 and .bytes == 4 and
		.posted - .completed == 300 and (.likely_cause | test("the peer has stopped"))'
}

status_12_is_explained()
{
	peer_leaves
	holds '.findings | length == 1'
}

overrun_is_explained()
{
	mark_log
	peer_leaves cqe=300 force=1
	holds '.findings | length == 2'
	holds '.findings[1] | .kind == "overrun" and .after_error and
		[.sends, .receives, .safe_cqe] == [300, 300, 600]'
	logged 'CQ overrun on CQN'
}

is_connected()
{
	[[ $(rdma resource show qp type RC state RTS) ]]
}

has_restarted()
{
	logged 'Internal error detected' && logged 'mlx4_restart_one was ended, ret=0' &&
		[[ -e /sys/class/infiniband/$dev ]]
}

# The retries last longer than the driver takes to notice the error.
internal_error_is_survived()
{
	mark_log
	launch 'bw size=2 iters=100000000 ack_timeout=21'
	await 60 is_connected
	sleep 2
	"$hcactl" fault fatal
	# The driver flushes the QPs and then removes the device, and either can end the run.
	wait "$writer" || true
	cat "$node" >"$report"
	jq -r '.runs[0] | .verdict + ": " + .reason' "$report"
	holds '.runs[0].verdict == "inconclusive" and .findings == []'
	holds 'any(.runs[0].notes[]; test("reported a fatal error"))'
	await 60 has_restarted
	stress pass 'bw size=2 iters=100 account=none'
	no_probe_is_attached
	new_log >"$tmp/log"
	no_match find_complaints <"$tmp/log"
}

ipoib_up
run_tests status_12_is_explained overrun_is_explained internal_error_is_survived
