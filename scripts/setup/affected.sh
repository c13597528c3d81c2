# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash disable=SC2154
#
# Which modules does a change to some files affect? Part of setup/modules.

# In the order in which they depend on one another.
read -ra module_dirs <<<"$core_dir ${driver_dirs[*]}"
# rdma_cm needs IPoIB on an InfiniBand port, so a change to a header must not leave it out.
! is_modelled "$adapter" || module_dirs+=(drivers/infiniband/ulp/ipoib)
# Headers that only modules include.
public_dirs=(include/rdma include/uapi/rdma include/linux/mlx4 include/linux/mlx5)

# home FILE: print the one of the directories above that holds FILE, if any.
home()
{
	local dir

	for dir in "${module_dirs[@]}" "${public_dirs[@]}"; do
		[[ $1 != "$dir"/* ]] || echo "$dir"
	done
}

# rdma_modules: print the modules that need the RDMA core or a driver's, in the order of their build.
rdma_modules()
{
	sed -nE 's,^kernel/([^:]*):.*/(ib|mlx[45])_core\.ko.*,\1,p' "$stock/$installed/../modules.dep"
}

# Print the users of RDMA that drive no adapter, such as IPoIB and nvme-rdma.
upper_modules()
{
	sed -nE '\,^kernel/drivers/infiniband/(core|hw|sw)/,d; s,^kernel/([^:]*):.*/ib_core\.ko.*,\1,p' \
		"$stock/$installed/../modules.dep"
}

# widen FILE...: add the directories of the other users of RDMA, if a file lies outside
# those above. A change to the core's headers alone is not worth the minutes that they take.
widen()
{
	local file module

	for file; do
		if is_inert "$file" || [[ $(home "$file") ]]; then continue; fi
		for module in $(rdma_modules); do
			[[ $(home "$module") ]] || module_dirs+=("${module%/*}")
		done
		return
	done
}

is_inert()
{
	[[ $1 == Documentation/* || $1 == MAINTAINERS || $1 == tools/* ]]
}

# includers FILE: print the files that may include FILE directly.
includers()
{
	local name=${1##*/} parent=${1%/*} dir prefix=

	dir=$(home "$1")
	cd "$scratch" || return
	if [[ -z $dir ]]; then
		# Such as linux/nvme-rdma.h. Anything may include it.
		grep -rlE --include='*.[chS]' "^#\s*include\s*[\"<](${1#include/}|${1#include/uapi/})[\">]" \
			-- */ || true
		grep -lE "^#\s*include\s*\"$name\"" "$parent"/*.h || true
		return
	fi

	grep -rlE --include='*.[ch]' "^#\s*include\s*[\"<](.*/)?${name}[\">]" "$dir" || true
	# Another directory reaches a private header by a relative path.
	[[ $dir == include/* ]] || prefix='\.\./'
	grep -rlE --include='*.[ch]' "^#\s*include\s*[\"<]$prefix(.*/)?${parent##*/}/${name}[\">]" \
		"${module_dirs[@]}" "${public_dirs[@]}" || true
}

# with_includers FILE: print FILE and all that includes it, however indirectly. Fail if
# one of them is neither a header nor in the directories above.
with_includers()
{
	local file found queue=("$1")
	local -A seen=()

	require_module "$1" "$1"
	while ((${#queue[@]})); do
		file=${queue[0]}
		queue=("${queue[@]:1}")
		[[ -z ${seen[$file]-} ]] || continue
		seen[$file]=1
		echo "$file"
		[[ $file != *.c || $file == "$1" ]] || continue
		for found in $(includers "$file"); do
			[[ $(home "$file") ]] || require_module "$1" "$found"
			queue+=("$found")
		done
	done
}

# require_module CHANGED FILE: refuse the change unless FILE, which it affects, can be rebuilt.
require_module()
{
	local cause=("Only the RDMA core, the modules that use it and their own headers are rebuilt.")

	[[ -z $(home "$2") && $2 != include/*.h ]] || return 0
	[[ $1 == "$2" ]] || cause+=("This header also goes into $2.")
	die "a change to $1 would not reach the guest" "${cause[@]}" \
		"For any other change, build the kernel and use --kernel DIR."
}

# sources DIR: print "MODULE FILE" for each file that Kbuild makes a module from.
sources()
{
	local module names=()

	# The debug kernel lacks some of the drivers.
	[[ -d $stock/$installed/$1 ]] || return 0
	for module in "$stock/$installed/$1"/*.ko; do
		names+=("$(basename "$module" .ko)")
	done
	scratch_make M="$scratch/$1" "${names[@]/%/.mod}" >&2
	for module in "${names[@]}"; do
		sed "s|^\(\./\)*|$1/$module.ko $1/|; s|\.o$|.c|" "$scratch/$1/$module.mod"
		printf '%s\n' "$1/$module.ko $1/"{Makefile,Kbuild}
	done
}

# affected_modules FILE...: print each affected module as DIR/NAME.ko, in the
# order in which to build them. Fail if a change can affect none.
affected_modules()
{
	local file files dir modules all=
	local -A table=()

	for file; do
		! is_inert "$file" || continue
		files=$(with_includers "$file")
		modules=
		for dir in "${module_dirs[@]}"; do
			[[ $'\n'$files == *$'\n'"$dir"/* ]] || continue
			[[ ${table[$dir]-} ]] || table[$dir]=$(sources "$dir")
			modules+=$(awk 'NR == FNR { changed[$1]; next } $2 in changed { print "", $1 }' \
				<(echo "$files") - <<<"${table[$dir]}")
		done
		# A file that the patch deletes is in no module any more.
		[[ $modules || ! -e $scratch/$file ]] ||
			die "a change to $file would not reach the guest" \
				"No module of this kernel's configuration is made from it."
		all+=$modules
	done
	[[ $all ]] || die "the patches change no module"

	for dir in "${module_dirs[@]}"; do
		xargs -n1 <<<"$all" | sort -u | grep "^$dir/" || true
	done
}
