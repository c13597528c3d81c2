# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash disable=SC2034
#
# What every script shares: the places, messages and the cache protocol.

set -euo pipefail
shopt -s inherit_errexit

checkout=$(realpath "${BASH_SOURCE[0]%/*}/..")
scripts=$checkout/scripts
cache=$(realpath -m "${RDMASTRESS_CACHE:-${XDG_CACHE_HOME:-${HOME-}/.cache}/rdmastress}")
export RDMASTRESS_CACHE=$cache

oldest_kernel=7.2

# What scripts/vm says of a crash that is the emulator's doing.
misemulated='QEMU ran code that the guest had replaced; try again'

say()
{
	printf '%s\n' "$*" >&2
}

# die LINE...: exit with $failure, which a script may set to a status of its own.
die()
{
	say "${0##*/}: $1"
	shift
	(($# == 0)) || printf '  %s\n' "$@" >&2
	exit "${failure:-1}"
}

# Print a short name for standard input.
digest()
{
	sha256sum | cut -c1-12
}

# What is built from this checkout, apart from what other checkouts build.
output=$cache/output/$(digest <<<"$checkout")

# enter_env ARG...: restart the calling script in the build environment.
enter_env()
{
	[[ ${RDMASTRESS_ENV-} ]] || exec "$scripts/env" "$(realpath "$0")" "$@"
}

# locked PATH COMMAND...: run COMMAND in a subshell that has PATH to itself.
locked()
(
	mkdir -p "${1%/*}"
	exec {lock}>"$1.lock"
	if ! flock --nonblock "$lock"; then
		say "Waiting for another process to finish with $1"
		flock "$lock"
	fi
	"${@:2}"
)

# cached DIR KEY COMMAND...: unless DIR was made for KEY, run COMMAND in a new,
# empty DIR.
#
# Build trees record their own paths, so DIR is filled in place. Its stamp
# comes last and by rename: work that was interrupted has none, and is redone.
cached()
{
	is_fresh "$1" "$2" || locked "$1" refresh "$@"
}

is_fresh()
{
	[[ -f $1/.stamp && $(<"$1/.stamp") == "$2" ]]
}

refresh()
{
	local dir=$1 key=$2

	! is_fresh "$dir" "$key" || return 0
	rm -f "$dir/.stamp"
	rm -rf "$dir"
	mkdir "$dir"
	cd "$dir"
	"${@:3}" >&2 </dev/null
	printf '%s\n' "$key" >"$dir/.stamp.new"
	mv "$dir/.stamp.new" "$dir/.stamp"
}

# try COMMAND...: run COMMAND in a subshell and leave its exit status in $status.
# Testing a function with "if" or "||" would switch errexit off inside it.
try()
{
	set +e
	(set -e; "$@")
	status=$?
	set -e
}

# building DIR COMMAND...: run COMMAND, which builds incrementally in DIR.
#
# A compiler that is killed leaves a truncated object that make takes for good,
# so DIR is discarded after a build that did not end by itself.
building()
{
	locked "$1" build_guarded "$@"
}

build_guarded()
{
	local status

	[[ ! -e $1.busy ]] || rm -rf "$1"
	touch "$1.busy"
	try "${@:2}"
	((status > 128)) || rm "$1.busy"
	return "$status"
}

# step TITLE COMMAND...: announce a slow command; show its output if it fails.
step()
{
	local log status

	say "$1"
	log=$(mktemp)
	try "${@:2}" >"$log" 2>&1
	((status == 0)) || tail -n 40 "$log" >&2
	rm "$log"
	((status == 0)) || die "failed: $1"
}

# Give APT lists of its own, in ./apt, since the build environment is read-only.
update_apt()
{
	mkdir -p apt/lists/partial
	printf '%s "%s";\n' Dir::State "$PWD/apt" Dir::State::Lists "$PWD/apt/lists" \
		Dir::State::Status /dev/null Dir::Cache "$PWD/apt" \
		Acquire::Languages none APT::Sandbox::User root >apt/config
	export APT_CONFIG=$PWD/apt/config
	apt-get update --error-on=any
}

# unpack_packages NAME...: unpack these packages, and none that they need, into $PWD.
unpack_packages()
{
	update_apt
	apt-get download "$@"
	printf '%s\n' ./*.deb | xargs -I{} dpkg-deb --extract {} .
	rm -r apt ./*.deb
}

# kmake TREE ARG...: run the kernel's make in a tree made by a script in setup/.
kmake()
{
	local toolchain=()

	[[ ! -e $1/.toolchain ]] || mapfile -t toolchain <"$1/.toolchain"
	# A named pipe would clash with that of a make in another PID namespace.
	make -s -C "$1" -j"$(nproc)" --jobserver-style=pipe KERNELRELEASE="$(<"$1/.release")" \
		"${toolchain[@]}" "${@:2}"
}
