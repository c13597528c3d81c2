# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
#
# For programs that use lib.sh on rxe with bugs/made-up-blind-spots.patch.

# The values of the patch's parameter. Each acts when a CQ is created.
declare -A plants=(
	[none]=0 [leak]=1 [tasklet]=2 [thread]=4 [interrupt]=5 [bulk-slab]=6 [bulk-pages]=7
	[split]=8 [resize]=9 [vlan-reference]=10 [leak-beside-exchange]=11
	[late-leak]=12 [sleep-in-atomic]=13 [exchange]=19 [cache]=20 [late-free]=21
)

# plant NAME [N]: N is the size of the cache, or the delay in seconds.
plant()
{
	local parameters=/sys/module/rdma_rxe/parameters

	set_switch $parameters/plant made-up-blind-spots 0 0
	echo "${2-0}" >$parameters/plant_n
	echo "${plants[$1]}" >$parameters/plant
}
