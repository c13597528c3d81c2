#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Usage: scripts/env selftests/tests/build/build.sh [slow]
#
# What "make" and "make deb" do in a copy of the checkout, and what they say when
# something is missing. The slow tests compile the module.
#
# row: quick build build-env
# row: full build-slow build-env -- slow

# The tests are called by name.
# shellcheck disable=SC2317

# shellcheck source=selftests/common/ktap.sh
. "${0%/*}/../../common/ktap.sh"

stock=$("$checkout/scripts/setup/kernel")/tree
copy=$tmp/rdmastress
export RDMASTRESS_METADATA=$tmp/metadata
mkdir "$copy"
cp -r "$checkout"/{CHANGELOG.md,Documentation,Kbuild,Makefile,README.md,dkms.conf,samples,scripts,src} "$copy"
cd "$copy" || exit

# mock SED-SCRIPT: make $tmp/headers look like the stock kernel's, with that change.
mock()
{
	local file

	for file in Module.symvers include/config/auto.conf include/generated/utsrelease.h; do
		sed "$1" "$stock/$file" | install -D /dev/stdin "$tmp/headers/$file"
	done
}

# tool NAME TEXT: make a program in $tmp/bin that prints TEXT.
tool()
{
	printf '#!/bin/sh\necho "%s"\n' "$2" | install -D /dev/stdin "$tmp/bin/$1"
	trap 'rm -r "${tmp:?}/bin"' EXIT
}

refuses()
{
	exits 2 make KDIR="$tmp/headers" "${@:2}"
	says "$1"
}

wrong_kernels_are_explained()
{
	refuses 'apt install linux-headers-'
	mock '/^CONFIG_RUST=/d; /^CONFIG_KPROBES=/d'
	refuses 'built without CONFIG_RUST CONFIG_KPROBES$'
	says 'make rustavailable'
	mock 's/RELEASE ".*/RELEASE "6.12.48+deb13-amd64"/'
	refuses '6.12.48.* too old.* 7.2 or later'
	mock 's/RELEASE ".*/RELEASE "7.10.0-rc1"/'
	refuses 'no Rust metadata'
	says 'make modules_prepare'
}

wrong_tools_are_explained()
{
	mock ''
	refuses 'nonesuch is not installed' RUSTC=nonesuch
	refuses 'apt install bindgen' BINDGEN=nonesuch
	tool rustc 'rustc 1.99.0 (0123 2026-10-01)'
	PATH=$tmp/bin:$PATH refuses 'Here, rustc is rustc 1.99.0'
	says 'needs the compiler that built it, rustc 1\.'
	says 'make RUSTC=/usr/bin/rustc'
	PATH=$tmp/bin:$PATH refuses 'no Rust metadata' RUSTC=/usr/bin/rustc
	mock 's/rustc 1\./rustc 2./'
	refuses 'Install that one'
}

missing_packages_are_explained()
{
	mock ''
	echo '#define LINUX_PACKAGE_ID " Debian 7.3.0-0~gone"' >"$tmp/headers/include/generated/package.h"
	refuses 'linux-source-7.3 7.3.0-0~gone is neither installed nor on offer'
	DPKG_ADMINDIR=$tmp refuses 'apt install bc bison'
	rm "$tmp/headers/include/generated/package.h"
}

vendor_stack_is_pointed_out()
{
	mock ''
	refuses 'lacks include/rdma/ib_verbs.h' RDMA_DIR="$tmp"
	tool modinfo "/lib/modules/$(<"$stock/.release")/updates/dkms/ib_core.ko"
	PATH=$tmp/bin:$PATH refuses 'updates/dkms/ib_core.ko replaces'
	says 'make RDMA_DIR='
	tool modinfo "/lib/modules/$(<"$stock/.release")/kernel/drivers/infiniband/core/ib_core.ko.xz"
	PATH=$tmp/bin:$PATH refuses 'no Rust metadata'
	! grep -q replaces "$report" || fail "the kernel's own core was taken for a vendor's"
}

stale_module_is_not_installed()
{
	exits 2 make install INSTALL_MOD_PATH="$tmp/root"
	says 'run make first'
	touch --date=yesterday rdmastress.ko
	exits 2 make install INSTALL_MOD_PATH="$tmp/root"
	says 'out of date'
	touch rdmastress.ko
	mock 's/RELEASE ".*/RELEASE "7.3.0-other"/'
	exits 2 make install INSTALL_MOD_PATH="$tmp/root" KDIR="$tmp/headers"
	says 'not for .*headers'
	refuses 'no Rust metadata'
	[[ ! -e rdmastress.ko && ! -e $tmp/root ]]
}

# dkms_builds STATUS RELEASE
dkms_builds()
{
	mkdir -p "$tmp"/dkms/{tree,modules} "$tmp/dkms/source"
	ln -sfn "$copy" "$tmp/dkms/source/rdmastress-$(sed -n 's/^PACKAGE_VERSION=//p' dkms.conf)"
	exits "$1" dkms build "$(basename "$tmp"/dkms/source/* | tr - /)" -k "$2" --kernelsourcedir "$tmp/headers" \
		--dkmstree "$tmp/dkms/tree" --sourcetree "$tmp/dkms/source" --installtree "$tmp/dkms/modules"
}

dkms_passes_over_what_it_cannot_build()
{
	mock ''
	echo '#define LINUX_PACKAGE_ID " Debian 7.3.0-0~gone"' >"$tmp/headers/include/generated/package.h"
	dkms_builds 77 7.3.0
	says 'neither installed nor on offer'
	rm "$tmp/headers/include/generated/package.h"

	install -D /dev/null "$tmp/headers/rust/libkernel.rmeta"
	dkms_builds 77 7.4.0
	# DKMS does try to build for this kernel, whose tree has no Makefile.
	dkms_builds 10 7.3.0
	rm -r "$tmp/headers/rust"
}

package_has_what_dkms_builds()
{
	exits 0 make deb
	dpkg-deb --raw-extract build/rdmastress-dkms_*_all.deb "$tmp/deb"
	grep -q 'common.postinst' "$tmp/deb/DEBIAN/postinst"
	cd "$tmp"/deb/usr/src/rdmastress-*
	diff -r src "$copy/src"
	cmp dkms.conf "$copy/dkms.conf"
	mock ''
	refuses 'no Rust metadata'
	[[ -x $tmp/deb/usr/share/doc/rdmastress-dkms/examples/cluster.py ]]
}

# builds TREE RELEASE [MAKE-ARGUMENT]...
builds()
{
	exits 0 make KDIR="$1" "${@:3}"
	! grep -i warning "$report" || fail "the build warned"
	# With no System.map or modules beside it, depmod prints many warnings.
	exits 0 make install INSTALL_MOD_PATH="$tmp/root"
	grep -q '^updates/rdmastress.ko:' "$tmp/root/lib/modules/$2/modules.dep"
}

builds_against_a_gcc_tree()
{
	builds "$stock" "$(<"$stock/.release")"
}

builds_against_a_clang_tree()
{
	local tree

	tree=$("$checkout/scripts/setup/debug-kernel")/tree
	PATH=$("$checkout/scripts/setup/llvm"):$PATH builds "$tree" "$(<"$tree/.release")"
	readelf -p .comment rdmastress.ko | grep clang >/dev/null
}

# Linking against the stock Module.symvers shows that the symbol hashes are the kernel's.
builds_against_headers_with_downloaded_source()
{
	local deb release

	release=$(<"$stock/.release")
	for deb in "$("$checkout/scripts/setup/kernel-packages")"/linux-{headers,kbuild}-*.deb; do
		dpkg-deb --extract "$deb" "$tmp/debian"
	done
	sed -i "s,/usr/src,$tmp/debian&," "$tmp/debian/usr/src/linux-headers-$release/Makefile"
	env -C "$tmp" bash -c ". $copy/scripts/lib.sh; update_apt" >/dev/null
	rm -rf build
	APT_CONFIG=$tmp/apt/config builds "$tmp/debian/usr/src/linux-headers-$release" "$release"
}

builds_against_a_vendor_stack()
{
	local patch=$checkout/selftests/bugs/mock-vendor-stack.patch modules module

	modules=$("$checkout/scripts/setup/modules" "${stock%/*}" rxe "$patch")
	mkdir -p "$tmp/vendor/include"
	cp -r "$modules/tree/include/rdma" "$tmp/vendor/include"
	grep drivers/infiniband/core/ "$stock/Module.symvers" | sed 's,drivers/infiniband,vendor,' >"$tmp/vendor/Module.symvers"
	exits 0 make KDIR="$stock" RDMA_DIR="$tmp/vendor"

	# The guest sees the cache.
	module=$("$checkout/scripts/build")
	strip --strip-debug -o "${module%/*}/vendor" rdmastress.ko
	strip --strip-debug -o "${module%/*}/stock" "$module"
	exits 0 "$checkout/scripts/vm" --patch "$patch" --no-load -- selftests/tests/build/vendor.sh "${module%/*}"/{stock,vendor}
}

case ${1-} in
slow)	run_plan builds_against_a_gcc_tree builds_against_a_clang_tree \
		builds_against_headers_with_downloaded_source builds_against_a_vendor_stack ;;
*)	run_plan wrong_kernels_are_explained wrong_tools_are_explained missing_packages_are_explained \
		vendor_stack_is_pointed_out stale_module_is_not_installed \
		dkms_passes_over_what_it_cannot_build package_has_what_dkms_builds ;;
esac
