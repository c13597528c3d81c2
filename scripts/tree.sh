# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash disable=SC2154,SC2034
#
# A kernel tree that a developer has built, whose output is in $objtree and whose source
# is in $srctree. They differ after a build with O=. Nothing here writes to either.

# tree_option NAME: print the value with which the kernel was built.
tree_option()
{
	sed -n "s/^CONFIG_$1=//p" "$objtree/include/config/auto.conf"
}

# locate_tree DIR: set $objtree, $srctree, $release and $image.
locate_tree()
{
	objtree=$(realpath -- "$1")
	srctree=$objtree
	[[ ! -L $objtree/source ]] || srctree=$(realpath -m "$objtree/source")
	[[ -e $srctree/Kbuild && -d $srctree/arch ]] || [[ -e $objtree/include/config/auto.conf ]] ||
		die "$objtree is not a kernel tree"
	[[ -d $srctree ]] || die "$objtree was built from $srctree, which is gone"
	[[ $objtree$srctree != *[[:space:]:]* ]] || die "Kbuild allows no space or colon in the path '$objtree'"
	require_built include/config/auto.conf include/generated/utsrelease.h

	release=$(cut -d'"' -f2 "$objtree/include/generated/utsrelease.h")
	# QEMU enters vmlinux by its PVH note.
	if [[ $(tree_option PVH) ]]; then image=$objtree/vmlinux; else image=$objtree/arch/x86/boot/bzImage; fi
}

# require_built FILE...
require_built()
{
	local file

	for file; do
		[[ -e $objtree/$file ]] || die "$objtree has not been built: it has no $file" \
			"Run make there. After a build with O=, give that directory."
	done
}

# Name every missing option at once, since a kernel takes long to build.
check_options()
{
	local fragment=$scripts/setup/guest.config line name missing=()

	while read -r line; do
		name=${line#*CONFIG_} name=${name%%[= ]*}
		case $line in
		CONFIG_*=y)		[[ $(tree_option "$name") == y ]] ;;
		CONFIG_*=m)		[[ $(tree_option "$name") ]] ;;
		'# CONFIG_'*' not set')	line=CONFIG_$name=n; [[ -z $(tree_option "$name") ]] ;;
		esac || missing+=("$line")
	done < <(cat "$fragment" - <<<"CONFIG_${driver_options[$adapter]}=m")

	((${#missing[@]} == 0)) || die "$objtree lacks options that a guest with --hca $adapter needs:" \
		"${missing[@]}" "Set them, and build again. All but the adapter's are in $fragment."
}

# A part that was left out of the last build would be tested in its old form, or not load.
check_build()
{
	local built module stale=()

	require_built vmlinux "${image#"$objtree"/}" Module.symvers modules.order modules.builtin \
		modules.builtin.modinfo rust/libkernel.rmeta
	mapfile -t built < <(tree_modules)
	require_built "${built[@]}"

	grep -qaF "Linux version $release " "$objtree/vmlinux" || stale+=(vmlinux)
	[[ ! $objtree/vmlinux -nt $image ]] || stale+=("${image#"$objtree"/}")
	for module in "${built[@]}"; do
		! is_in_rdma_stack "$module" || grep -qaF "vermagic=$release " "$objtree/$module" ||
			stale+=("$module")
	done
	((${#stale[@]} == 0)) || die "$objtree has been built only in part: ${stale[0]} is out of date" \
		"Run make there, with no target."
}

check_tree()
{
	printf '%s\n' "$oldest_kernel" "$release" | sort --check=quiet --version-sort ||
		die "$objtree is Linux $release, which is too old; rdmastress needs $oldest_kernel or later"
	check_options
	check_build
}

tree_modules()
{
	sed 's/\.o$/.ko/' "$objtree/modules.order"
}

# is_in_rdma_stack MODULE: is it in the core, or one of an adapter's?
is_in_rdma_stack()
{
	[[ " $core_dir ${driver_dirs[*]} " == *" ${1%/*} "* ]]
}
