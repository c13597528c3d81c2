# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash disable=SC2154
#
# Which modules does a change to some files affect? Part of setup/modules.

# In the order in which they depend on one another.
read -ra module_dirs <<<"$core_dir ${driver_dirs[*]}"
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

# includers FILE: print the files that may include FILE directly.
includers()
{
	local name=${1##*/} parent=${1%/*} dir

	dir=$(home "$1")
	cd "$scratch" || return
	grep -rlE --include='*.[ch]' "^#\s*include\s*[\"<](.*/)?${name}[\">]" "$dir" || true
	[[ $dir == include/* ]] || return 0
	grep -rlE --include='*.[ch]' "^#\s*include\s*[\"<](.*/)?${parent##*/}/${name}[\">]" \
		"${module_dirs[@]}" "${public_dirs[@]}" || true
}

# with_includers FILE: print FILE and all that includes it, however indirectly.
with_includers()
{
	local file queue=("$1")
	local -A seen=()

	while ((${#queue[@]})); do
		file=${queue[0]}
		queue=("${queue[@]:1}")
		[[ -z ${seen[$file]-} ]] || continue
		seen[$file]=1
		echo "$file"
		[[ $file == *.c && $file != "$1" ]] ||
			mapfile -t -O "${#queue[@]}" queue < <(includers "$file")
	done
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
		echo "$1/$module.ko $1/Makefile"
	done
}

# affected_modules FILE...: print each affected module as DIR/NAME.ko, in the
# order in which to build them. Fail if a change can affect none.
affected_modules()
{
	local file files dir modules all=
	local -A table=()

	for file; do
		case $file in
		Documentation/* | MAINTAINERS | tools/*) continue ;;
		esac
		[[ $(home "$file") ]] || die "a change to $file would not reach the guest" \
			"Only the RDMA core, the drivers of its adapters and their headers are rebuilt."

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
