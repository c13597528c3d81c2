# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash disable=SC2034
#
# The kernels of the test machine. Part of scripts/vm.

# The script in setup/, with any arguments, that prints each one's directory.
declare -A kernel_setups=(
	[stock]=kernel
	[debug]=debug-kernel
	[7.2]="kernel 7.2"
	[7.3]="kernel 7.3"
)

# The adapters that a kernel has drivers for, if not all.
declare -A kernel_adapters=(
	[debug]="rxe siw mthca"
)

# Options for a kernel's command line. Slab debugging does away with sheaves, whose
# stale pointers hide the latest leaks from kmemleak; by itself it would also
# unhash the pointers in the log.
declare -A kernel_options=(
	[debug]="slab_debug=Z hash_pointers=always"
)

# The seconds that a kernel may take to boot, if not the usual.
declare -A kernel_boot_timeouts=(
	[debug]=600
)
