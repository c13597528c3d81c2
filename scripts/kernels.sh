# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash disable=SC2034,SC2154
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

# Take the directory $kernel as a developer's own tree. The checks and the module's build
# come before the build environment, which sees neither the tree nor the host's compilers.
choose_tree()
{
	locate_tree "${RDMASTRESS_TREE:-$kernel}"
	# A built-in dummy driver would otherwise take the name dummy0.
	append=dummy.numdummies=0
	[[ -z $(tree_option KASAN)$(tree_option PROVE_LOCKING) ]] || boot_timeout=${kernel_boot_timeouts[debug]}
	[[ -z ${RDMASTRESS_TREE-} ]] || return 0

	((${#patches[@]} == 0)) || die "--patch does not go with --kernel DIR" "Apply the patch to your tree, and build it."
	check_tree
	export RDMASTRESS_TREE=$objtree RDMASTRESS_TREES=$objtree:$srctree RDMASTRESS_TREE_MODULE
	RDMASTRESS_TREE_MODULE=$("$scripts/build-for-tree" "$objtree") || ! $load ||
		die "rdmastress could not be built against $objtree"
}
