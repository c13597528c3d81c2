#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Usage: scripts/env selftests/tests/program/install.sh [slow]
#
# Build the program in a clone, as a user would. The slow tests install it in a guest,
# which has no network and would take an hour to compile it.
#
# row: quick build build-env step=2
# row: full program-install build-env minutes=8 -- slow

# The tests are called by name.
# shellcheck disable=SC2317

# shellcheck source=selftests/common/ktap.sh
. "${0%/*}/../../common/ktap.sh"

# A guest sees the cache.
clone=$(mktemp -d -p "$RDMASTRESS_CACHE" clone-XXXXXX)
trap 'rm -rf "$tmp" "$clone"' EXIT
staged=$tmp/root/usr/local

# The repository has the files as they are now, committed or not.
make_clone()
{
	local git=(git --git-dir="$tmp/rdmastress.git" -C "$checkout" --work-tree=.)

	git init --quiet --bare "$tmp/rdmastress.git"
	"${git[@]}" add --all
	"${git[@]}" -c user.name=test -c user.email= commit --quiet --message=Test
	git clone --quiet "file://$tmp/rdmastress.git" "$clone"
}

# goes_on_without_the_program MAKE-ARGUMENT...
goes_on_without_the_program()
{
	install -D /dev/null build/rdmastress
	exits 0 make --assume-old=modules "$@"
	says 'Going on without'
	exits 0 make --assume-old=install-module install DESTDIR="$tmp/root"
	[[ ! -e $staged ]]
	exits 2 make program "$@"
}

make_needs_no_cargo()
{
	goes_on_without_the_program CARGO=nonesuch
	says 'apt install cargo'
}

make_needs_no_crate()
{
	goes_on_without_the_program CARGO_HOME="$tmp/cargo" CARGO_NET_OFFLINE=true
	says offline
}

program_is_installed_unless_stale()
{
	install -D "$("$checkout/scripts/program")" build/rdmastress
	exits 0 make --assume-old=install-module install INSTALL_MOD_PATH="$tmp/root"
	exits 0 "$staged/bin/rdmastress" --version
	[[ -s $staged/share/man/man8/rdmastress.8 && -s $staged/share/bash-completion/completions/rdmastress ]]
	exits 0 make uninstall INSTALL_MOD_PATH="$tmp/root" depmod=
	[[ -z $(find "$tmp/root" -type f) ]]

	touch --date=yesterday build/rdmastress
	exits 2 make install-program DESTDIR="$tmp/root"
	says 'out of date'
}

clone_builds()
{
	exits 0 make KDIR="$("$checkout/scripts/setup/kernel")/tree"
	exits 0 make deb
	[[ -z $(git status --porcelain) ]] || fail "the build left files that git shows"
	dpkg-deb --contents build/rdmastress_*.deb >"$report"
	says usr/share/man/man8/rdmastress.8.gz
	says usr/share/bash-completion/completions/rdmastress
	no_match grep usr/src "$report"
	dpkg-deb --contents build/rdmastress-dkms_*.deb >"$report"
	says 'usr/src/rdmastress-.*/dkms.conf'
}

# The guest's modules are read-only, and there are too many of them for depmod.
installed_program_loads_the_module_and_runs()
{
	exits 0 "$checkout/scripts/vm" --no-load --no-program -- "set -ex
		mkdir /tmp/modules
		cd /lib/modules
		modprobe --show-depends rdma_cm | sed 's,.*/modules/,,; s/ *\$//' |
			xargs cp --parents -t /tmp/modules
		cd /
		mount --bind /tmp/modules /lib/modules

		make -C '$clone' install
		test \$(command -v rdmastress) = /usr/local/bin/rdmastress
		rdmastress cycle
		rmmod rdmastress
		make -C '$clone' uninstall
		test ! -e /usr/local/bin/rdmastress
		hash -r

		make -C '$clone' install-module
		dpkg --install '$clone'/build/rdmastress_*.deb
		test \$(command -v rdmastress) = /usr/bin/rdmastress
		rdmastress cycle
		dpkg --purge rdmastress
		test ! -e /usr/bin/rdmastress"
	[[ $(grep -cx 'verdict: pass' "$report") == 2 ]]
}

make_clone && cd "$clone" || exit
case ${1-} in
slow)	run_plan clone_builds installed_program_loads_the_module_and_runs ;;
*)	run_plan make_needs_no_cargo make_needs_no_crate program_is_installed_unless_stale ;;
esac
