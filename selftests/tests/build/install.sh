#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Usage: install.sh PACKAGES
#
# Install the module in each way that the manual gives, in a guest that has only
# Debian's packages of its kernel. PACKAGES is from scripts/setup/kernel-packages.
#
# row: full install rxe load=no memory=6G timeout=10800 -- $(scripts/setup/kernel-packages)

# The tests are called by name.
# shellcheck disable=SC2317

# shellcheck source=selftests/common/lib.sh
. "${0%/*}/../../common/lib.sh"
# shellcheck source=selftests/common/readme.sh
. "${0%/*}/../../common/readme.sh"

packages=${1:?name the packages}
release=$(uname -r)
clone=/home/user/rdmastress
version=$(sed -n 's/^PACKAGE_VERSION=//p' "$checkout/dkms.conf")

# The test machine's own tree would hide what Debian's headers lack.
unset KDIR
# Emulation makes the preparation slow, so only the package repeats it.
export RDMASTRESS_METADATA=/home/user/metadata

as_user()
{
	setpriv --reuid=nobody --regid=nogroup --clear-groups env HOME=/home/user PATH=/usr/bin "$@"
}

# The guest's modules are read-only, and there are too many of them for depmod.
make_modules_writable()
{
	mkdir "$tmp/modules"
	(cd /lib/modules && modprobe --show-depends rdma_cm | sed 's,.*/modules/,,; s/ *$//' |
		xargs cp --parents -t "$tmp/modules")
	mount --bind "$tmp/modules" /lib/modules
}

works()
{
	modprobe rdmastress
	echo 1 >$node
	grep -qx '# verdict: pass' $node
	rmmod rdmastress
}

is_gone()
{
	exits 1 modprobe rdmastress
	says 'not found'
}

clone_needs_headers()
{
	make_modules_writable
	# The repository has the files as they are now, committed or not.
	git init --quiet --bare /srv/rdmastress.git
	git --git-dir=/srv/rdmastress.git -C "$checkout" --work-tree=. add --all
	git --git-dir=/srv/rdmastress.git -C "$checkout" --work-tree=. -c user.name=test -c user.email= \
		commit --quiet --message=Test
	install -d -o nobody /home/user
	chown -R nobody /srv/rdmastress.git
	as_user git clone --quiet file:///srv/rdmastress.git $clone

	exits 2 as_user make -C $clone
	says "apt install linux-headers-${release//+/.}"
	exits 0 env DEBIAN_FRONTEND=noninteractive dpkg --install "$packages"/*.deb
}

readme_works()
(
	make() { as_user make "$@"; }
	sudo() { command "$@"; }

	cd $clone
	eval "$(block 3)" >"$report" 2>&1
	says '^# verdict: pass'
	[[ -z $(as_user git status --porcelain) ]] || fail "the build left files that git shows"
)

selftests_load_what_is_installed()
{
	rmmod rdmastress
	exits 0 env RDMASTRESS_TESTS=report_names_the_machine $clone/selftests/reports.sh
	rmmod rdmastress
	exits 0 make -C $clone uninstall
	is_gone
}

# The guest has no UEFI, so this cannot test that the firmware trusts the key.
signature_is_installed()
{
	openssl req -new -x509 -newkey rsa:2048 -nodes -days 36500 -subj /CN=rdmastress \
		-keyout "$tmp/mok.key" -outform DER -out "$tmp/mok.der" 2>/dev/null
	"/lib/modules/$release/build/scripts/sign-file" sha256 "$tmp/mok.key" "$tmp/mok.der" $clone/rdmastress.ko
	exits 0 make -C $clone install
	[[ $(modinfo -F signer rdmastress) == rdmastress ]]
	works
	exits 0 make -C $clone uninstall
}

package_works()
{
	exits 0 as_user make -C $clone clean deb
	exits 0 env -u RDMASTRESS_METADATA dpkg --install "$clone/build/rdmastress-dkms_${version}_all.deb"
	[[ $(dkms status rdmastress) == *"$release"*installed ]]
	[[ $(modinfo -F signer rdmastress) == DKMS* ]]
	works
	exits 0 dpkg --purge rdmastress-dkms
	is_gone
	[[ ! -e /var/lib/dkms/rdmastress && ! -e /usr/src/rdmastress-$version ]]
}

dkms_works()
{
	exits 0 as_user make -C $clone clean
	exits 0 dkms install $clone
	works
	exits 0 dkms remove "rdmastress/$version" --all
	is_gone
}

after_failure()
{
	tail -n 30 "$report" /var/lib/dkms/rdmastress/*/build/make.log 2>/dev/null
}

[[ ${RDMASTRESS_HCA-} ]] || skip_all "only for the test machine"
run_plan clone_needs_headers readme_works selftests_load_what_is_installed signature_is_installed \
	package_works dkms_works
