#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Usage: adapters.sh VERBS
#
# "track" keeps the DMA and ICM ledgers over a real driver on its firmware model. The workload is
# a process, or a "cycle" that keeps no ledgers. VERBS is what common/workloads/build prints.
#
# row: full track-mthca mthca patch=made-up-mthca-leaks timeout=1800 minutes=4 -- \
#	$(selftests/common/workloads/build)
# row: full track-mlx5 mlx5 timeout=1800 minutes=4 -- $(selftests/common/workloads/build)

# The tests are called by name, and jq expands what is in single quotes.
# shellcheck disable=SC2016,SC2317

# shellcheck source=selftests/common/lib.sh
. "${0%/*}/../../common/lib.sh"
# shellcheck source=selftests/common/hca.sh
. "${0%/*}/../../common/hca.sh"
# shellcheck source=selftests/common/track.sh
. "${0%/*}/../../common/track.sh"

verbs=${1:?name the output of workloads/build}
declare -A drivers=([mthca]=ib_mthca [mlx5]=mlx5_ib)

cycle()
{
	stress pass "cycle account=none rounds=1 $1"
}

# passes WORKLOAD...
passes()
{
	tracked pass '' "$@"
	passed "${drivers[$RDMASTRESS_HCA]}"
	holds '.runs[0].ledgers | .dma == "on" and .icm == "on"'
}

kernel_qps_pass()
{
	passes cycle 'obj=qp count=256'
}

user_objects_pass()
{
	passes verbs_loop pd,cq,qp,srq,ah,mr 32
}

restart_driver()
{
	rebind
	await 30 test -e "/sys/class/infiniband/$dev"
}

rebinding_passes()
{
	passes restart_driver
}

dma_leak_is_found()
{
	tracked EUCLEAN settle=2 cycle 'obj=srq count=600'
	finds dma mthca_alloc_srq
}

icm_leak_is_found()
{
	tracked EUCLEAN settle=2 cycle 'obj=qp type=uc count=256'
	holds 'any(.findings[]; .kind == "icm") and all(.findings[]; .kind != "growth")'
}

case ${RDMASTRESS_HCA-} in
mthca)	run_tests kernel_qps_pass user_objects_pass rebinding_passes dma_leak_is_found icm_leak_is_found ;;
*)	run_tests kernel_qps_pass user_objects_pass rebinding_passes ;;
esac
