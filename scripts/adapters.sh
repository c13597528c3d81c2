# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash disable=SC2034
#
# The adapters of the test machine, and where the kernel keeps their drivers.

core_dir=drivers/infiniband/core

declare -A driver_dirs=(
	[rxe]=drivers/infiniband/sw/rxe
	[siw]=drivers/infiniband/sw/siw
	[mthca]=drivers/infiniband/hw/mthca
	[mlx4]="drivers/net/ethernet/mellanox/mlx4 drivers/infiniband/hw/mlx4"
	[mlx5]="drivers/net/ethernet/mellanox/mlx5/core drivers/infiniband/hw/mlx5"
)

# The modules that bring each adapter up. guest/adapter loads them.
declare -A driver_modules=(
	[rxe]=rdma_rxe
	[siw]=siw
	[mthca]=ib_mthca
	[mlx4]="mlx4_core mlx4_ib"
	[mlx5]="mlx5_core mlx5_ib"
)

# The kernel option of each adapter's driver.
declare -A driver_options=(
	[rxe]=RDMA_RXE
	[siw]=RDMA_SIW
	[mthca]=INFINIBAND_MTHCA
	[mlx4]=MLX4_INFINIBAND
	[mlx5]=MLX5_INFINIBAND
)

# is_modelled ADAPTER: is it a PCI device whose firmware selftests/hca plays?
is_modelled()
{
	[[ ${driver_dirs[$1]} == *infiniband/hw/* ]]
}
