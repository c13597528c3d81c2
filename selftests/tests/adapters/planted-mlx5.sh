#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Usage: planted-mlx5.sh TEST..., with bugs/made-up-mlx5-data-path.patch.
#
# Faults in the data path of mlx5_ib. A fault in its use of DMA shows only on a machine that
# enforces the rule, so each of those also runs where it does no harm.
#
# row: full planted-mlx5-iommu mlx5 iommu=1 patch=made-up-mlx5-data-path -- \
#	early_unmap_is_found missing_sync_is_harmless
# row: full planted-mlx5-swiotlb mlx5 append=swiotlb=force patch=made-up-mlx5-data-path -- \
#	missing_sync_is_found
# row: full planted-mlx5 mlx5 timeout=1800 patch=made-up-mlx5-data-path -- \
#	early_unmap_is_harmless wrong_opcode_is_found

# The tests are called by name, and jq expands what is in single quotes.
# shellcheck disable=SC2016,SC2317

# shellcheck source=selftests/common/lib.sh
. "${0%/*}/../../common/lib.sh"
# shellcheck source=selftests/common/hca.sh
. "${0%/*}/../../common/hca.sh"

# It registers more pages than fit in a WQE, so that the adapter has to fetch their list.
writes='bw op=write size=1M iters=2 account=none'

plant()
{
	set_switch /sys/module/mlx5_ib/parameters/fault made-up-mlx5-data-path "$1"
}

early_unmap_is_found()
{
	"$hcactl" mark
	stress pass "$writes"
	dma_is_clean
	plant early-unmap
	stress EUCLEAN "$writes"
	says LOC_PROT_ERR
	(($("$hcactl" stat | jq .dma_unmapped) > 0))
}

early_unmap_is_harmless()
{
	plant early-unmap
	stress pass "$writes"
}

missing_sync_is_found()
{
	stress pass "$writes"
	plant missing-sync
	stress EUCLEAN "$writes"
	says REM_ACCESS_ERR
}

missing_sync_is_harmless()
{
	plant missing-sync
	stress pass "$writes"
}

wrong_opcode_is_found()
{
	plant wrong-opcode
	stress EUCLEAN check
	holds '.findings | length > 0 and all(.summary | test("opcode"))'
}

run_tests "$@"
