#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Tests of scripts/vm --kernel DIR. Runs on the host and prints KTAP.
#
# A kernel takes too long to build, so the trees are put together from links to the
# cache's: Debian's vmlinux, modules and prepared source, or those of the debug kernel.
#
# row: full own-kernel host minutes=6
# row: debug own-kernel-clang host tests=clang_tree_boots

# The tests are called by name, and their commands are for the guest's shell.
# shellcheck disable=SC2016,SC2317

# shellcheck source=selftests/common/ktap.sh
. "${0%/*}/../../common/ktap.sh"

cd "$checkout" || exit
stock=$(scripts/setup/kernel) || exit
rxe=drivers/infiniband/sw/rxe
# Unlike /tmp, this is no part of the build environment.
work=$(mktemp -d -p /var/tmp)
tree=$work/linux
trap 'forget_trees; rm -rf "$tmp" "$work"' EXIT

# Remove what scripts/vm has kept in the cache for these trees.
forget_trees()
{
	local kept

	for kept in "${stock%/*}"/trees/*/; do
		[[ $(readlink "$kept"lib/modules/*/build) != "$work"/* ]] || rm -rf "$kept" "${kept%/}.lock"
	done
	for kept in "${stock%/*}"/output/*/tree-*/; do
		! grep -qsF "$work/" "$kept/Makefile" || rm -rf "$kept" "${kept%/}.lock"
	done
}

# add_modules KERNEL: give $tree the modules of that directory in the cache.
add_modules()
{
	local module

	cp -rsf "$1/modules/." "$tree"
	cp --remove-destination "$1"/modules.{builtin,builtin.modinfo} "$tree"
	rm -f "$tree"/{modules.order,.stamp}
	sed 's,^kernel/,,; s/\.ko.*//' "$1/modules.order" | while read -r module; do
		[[ ! -e $tree/$module.ko ]] || echo "$module.o"
	done >"$tree/modules.order"
}

# in_tree_build KERNEL
in_tree_build()
{
	rm -rf "$tree"
	cp -rs "$1/tree" "$tree"
	# Kbuild takes the directory of the real file for the tree.
	cp --remove-destination "$1/tree/Makefile" "$tree"
	add_modules "$1"
}

# As "make O=" leaves it: what was generated, and the way to the source.
separate_build()
{
	rm -rf "$tree"
	mkdir -p "$tree"/{include,arch/x86/include,tools}
	for part in .config Module.symvers vmlinux rust scripts tools/{objtool,bpf} \
		    include/{config,generated} arch/x86/include/generated; do
		cp -rs "$stock/tree/$part" "$tree/$part"
	done
	printf '%s\n' "export KBUILD_OUTPUT = $tree" "include $stock/tree/Makefile" >"$tree/Makefile"
	ln -s "$stock/tree" "$tree/source"
	add_modules "$stock"
}

# configure SED-SCRIPT: change what the tree says of its options. sed replaces the link.
configure()
{
	sed -i -E "$1" "$tree/include/config/auto.conf"
}

# refused PATTERN [OPTION]...
refused()
{
	exits 125 scripts/vm --kernel "$tree" "${@:2}" -- true
	says "$1"
}

unbuilt_trees_are_refused()
{
	mkdir "$tree"
	refused 'not a kernel tree'
	cp -s "$stock/tree/Kbuild" "$tree" && mkdir "$tree/arch"
	refused 'not been built'

	separate_build
	refused 'patch does not go with' --patch selftests/bugs/rxe-qp-socket-leak.patch
	rm "$tree/$rxe/rdma_rxe.ko"
	refused "has no $rxe/rdma_rxe.ko"
	sed 's/vermagic=7/vermagic=1/' "$stock/modules/$rxe/rdma_rxe.ko" >"$tree/$rxe/rdma_rxe.ko"
	refused 'rdma_rxe.ko is out of date'
	sed -i 's/"$/-dirty"/' "$tree/include/generated/utsrelease.h"
	refused 'vmlinux is out of date'
	rm "$tree/vmlinux"
	refused 'has no vmlinux'
	sed -i 's/".*"/"5.15.0"/' "$tree/include/generated/utsrelease.h"
	refused 'too old'
	ln -sfn "$work/moved" "$tree/source"
	refused 'is gone'
}

missing_options_are_named_together()
{
	separate_build
	refused '^  CONFIG_RDMA_SIW=m$' --hca siw
	configure '/^CONFIG_(RUST|DEBUG_INFO_BTF|NET_9P_VIRTIO)=/d; s/^(CONFIG_BINFMT_ELF)=y/\1=m/
		   $a CONFIG_MODULE_SIG_FORCE=y'
	refused 'lacks options'
	diff <(grep -o 'CONFIG_.*' "$report") - <<-END
		CONFIG_BINFMT_ELF=y
		CONFIG_NET_9P_VIRTIO=m
		CONFIG_RUST=y
		CONFIG_MODULE_SIG_FORCE=n
		CONFIG_DEBUG_INFO_BTF=y
	END
}

other_compilers_are_refused()
{
	separate_build
	configure 's/^(CONFIG_GCC_VERSION)=.*/\1=990100/'
	refused 'build environment lacks gcc 99'
	configure 's/^CONFIG_CC_IS_GCC/CONFIG_CC_IS_CLANG/; s/^(CONFIG_CLANG_VERSION)=.*/\1=980000/'
	refused 'build environment lacks clang 98'
	configure 's/^(CONFIG_RUSTC_VERSION_TEXT)=.*/\1=rustc 1.999.0/'
	refused 'host lacks rustc 1.999.0'
}

# tool PATH OUTPUT: a mock in $tmp that prints OUTPUT, in which "$*" is its arguments.
tool()
{
	install -D <(printf '#!/bin/sh\necho "%s"\n' "$2") "$tmp/$1"
}

# Kbuild learns a C compiler's family and version from its preprocessor.
host_compilers_come_first()
{
	separate_build
	configure 's/^(CONFIG_RUSTC_VERSION_TEXT)=.*/\1=rustc 1.999.0/; s/^CONFIG_LD_IS_BFD/CONFIG_LD_IS_LLD/
		   s/^CONFIG_CC_IS_GCC/CONFIG_CC_IS_CLANG/; s/^(CONFIG_CLANG_VERSION)=.*/\1=980100/'
	tool rustup/toolchains/a/bin/rustc 'rustc 1.998.0'
	tool rustup/toolchains/b/bin/rustc 'rustc 1.999.0'
	tool bin/bindgen ''
	tool bin/clang 'Clang 97 1 0'
	tool bin/clang-98 'Clang 98 1 2'
	tool llvm/clang 'Clang 98 1 0'
	tool bin/make 'make $*'
	export PATH=$tmp/bin:$PATH RUSTUP_HOME=$tmp/rustup RDMASTRESS_CACHE=$tmp/cache
	unset RUSTC BINDGEN CC LLVM

	exits 0 scripts/build-for-tree "$tree"
	says "^make .* -C $tree .* RUSTC=$tmp/rustup/toolchains/b/bin/rustc .* CC=clang-98 LLVM=-98 modules\$"
	LLVM=$tmp/llvm/ exits 0 scripts/build-for-tree "$tree"
	says " CC=$tmp/llvm/clang LLVM=$tmp/llvm/ modules\$"
}

# Without CONFIG_PVH, the image is the compressed one.
separate_build_boots_from_bzimage()
{
	local image=$tree/arch/x86/boot/bzImage

	separate_build
	configure '/^CONFIG_PVH=/d'
	refused 'has no arch/x86/boot/bzImage'
	install -D "$stock/vmlinuz" "$image"
	touch -d 2001-01-01 "$image"
	refused 'bzImage is out of date'
	touch "$image" "$tmp/before"

	# Only a boot through bzImage sets the type of the boot loader to QEMU's.
	exits 0 env -C "$work" "$checkout/scripts/vm" --kernel linux -- '
		grep -x 176 /proc/sys/kernel/bootloader_type && test -s $KDIR/MAINTAINERS &&
		! touch /lib/modules/*/build/vmlinux && rdmastress cycle obj=cq count=64'
	[[ -z $(find -L "$tree" -name source -prune -o -newer "$tmp/before" -print) ]] || fail "the tree was written to"
}

# The developer's round: boot, change the driver, build, and boot again.
rebuilt_driver_is_booted_with_its_source_lines()
{
	local line

	in_tree_build "$stock"
	exits 0 scripts/vm --kernel "$tree" -- 'rdmastress cycle obj=qp'

	cp -rL "$stock/tree/$rxe" "$tmp/rxe"
	patch -d "$tmp/rxe" -p5 <selftests/bugs/rxe-qp-socket-leak.patch
	scripts/env make -s -C "$stock/tree" -j"$(nproc)" M="$tmp/rxe" rdma_rxe.ko
	cp --remove-destination "$tmp/rxe/rdma_rxe.ko" "$tree/$rxe"
	line=$(grep -n sock_create_kern "$tmp/rxe/rxe_qp.c" | cut -d: -f1)

	exits 1 scripts/vm --kernel "$tree" -- 'rdmastress cycle obj=qp'
	says "rxe_qp\.c:$line\$"
}

clang_tree_boots()
{
	in_tree_build "$(scripts/setup/debug-kernel)"
	exits 0 scripts/vm --kernel "$tree" -- '
		grep clang /proc/version && readelf -p .comment $RDMASTRESS_KO | grep clang &&
		rdmastress cycle obj=cq count=64'
}

run_plan unbuilt_trees_are_refused missing_options_are_named_together other_compilers_are_refused \
	host_compilers_come_first separate_build_boots_from_bzimage \
	rebuilt_driver_is_booted_with_its_source_lines
