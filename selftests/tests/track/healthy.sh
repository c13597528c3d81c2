#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Usage: healthy.sh [PATH]
#
# Real workloads on an unmodified driver pass under "track", RDMASTRESS_TIMES times each: 20 by
# default, and 5 for rdma-core's tests. PATH is the program or the directory that a test needs.
#
# row: full track-verbs rxe timeout=3600 minutes=6 tests=verbs_pass -- \
#	$(selftests/common/workloads/build)
# row: full track-rping rxe timeout=3600 minutes=8 tests=rping_passes
# row: full track-perftest rxe timeout=3600 minutes=10 tests=perftest_passes
# row: full track-nvme rxe timeout=3600 minutes=10 tests=nvme_reconnects_pass
# row: full track-links rxe timeout=3600 minutes=12 tests=links_pass,reloading_passes
# row: full track-siw siw timeout=3600 minutes=5 RDMASTRESS_TIMES=5 \
#	tests=rping_passes,nvme_reconnects_pass,links_pass
# row: full track-rdma-core rxe timeout=14400 minutes=45 tests=rdma_core_tests_pass -- \
#	$(selftests/common/workloads/fetch rdma-core-tests)

# The tests are called by name, and jq expands what is in single quotes.
# shellcheck disable=SC2016,SC2317

# shellcheck source=selftests/common/lib.sh
. "${0%/*}/../../common/lib.sh"
# shellcheck source=selftests/common/track.sh
. "${0%/*}/../../common/track.sh"

path=${1-}
times=${RDMASTRESS_TIMES:-20}

# passes MODULES WORKLOAD...: the driver's memory has to be followed, and that of MODULES.
passes()
{
	local driver=${RDMASTRESS_HCA/rxe/rdma_rxe} time

	for time in $(seq "$times"); do
		tracked pass '' "${@:2}"
		passed "$driver" "$1"
		echo "$time: $(jq -r '.runs[0] | "\(.marks) marks in \(.tracked_ms) ms"' "$report")"
	done
}

verbs_pass()
{
	verbs=${path:?name the output of workloads/build}
	passes ib_uverbs verbs_loop pd,cq,qp,srq,mr,ah 64
}

rping_passes()
{
	passes rdma_cm rping_once
}

perftest_passes()
{
	passes ib_uverbs perftest_once
}

nvme_reconnects_pass()
{
	start_nvme_target
	passes 'nvme_rdma nvmet_rdma' nvme_reconnect
	stop_nvme_target
}

links_pass()
{
	passes ib_core replace_link
}

reloading_passes()
{
	passes ib_core reload_rxe
}

rdma_core_tests_pass()
{
	times=${RDMASTRESS_TIMES:-5} track_timeout=3600
	passes 'ib_uverbs rdma_cm' rdma_core_tests "${path:?name the output of workloads/fetch}"
}

run_tests rping_passes perftest_passes nvme_reconnects_pass links_pass
