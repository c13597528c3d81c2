# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash disable=SC2154
#
# Turn what --patch was given into plain diffs. Part of scripts/vm.

# A patch may lie where the build environment cannot see it, or be a pipe, so it travels
# as an open file. RDMASTRESS_OPEN_PATCHES has a line for each: its descriptor and its name.
open_patches()
{
	local patch files file fd LC_ALL=C

	export RDMASTRESS_OPEN_PATCHES=
	for patch in "${patches[@]}"; do
		files=("$patch")
		if [[ -d $patch && -r $patch ]]; then
			mapfile -d '' files < <(find -H "$(realpath -- "$patch")" -mindepth 1 -maxdepth 1 \
				-name '*.patch' ! -name '.*' -print0 | sort -z)
			((${#files[@]})) || [[ -z $(ls -- "$patch") ]] ||
				die "the directory '$patch' has no *.patch file" \
				    "--patch takes a diff, or a directory that git format-patch has filled."
			((${#files[@]})) || say "The directory $patch is empty, and changes nothing"
		fi
		for file in "${files[@]}"; do
			[[ -r $file && ! -d $file ]] || die "cannot read the patch '$file'"
			exec {fd}<"$file"
			file=${file##*/}
			RDMASTRESS_OPEN_PATCHES+="$fd ${file//$'\n'/ }"$'\n'
		done
	done
}

# mailed_diffs MAILBOX: print the diffs alone. patch(1) would also apply one that is
# quoted in a message or a cover letter, or that compares two versions of the series.
mailed_diffs()
{
	local mails mail header

	mails=$(mktemp -d -p "$run")
	# Not in the checkout, whose repository the build environment may not see.
	git -C "$mails" mailsplit -o"$mails" "$1" >/dev/null
	for mail in "$mails"/*; do
		header=$(git -C "$mails" mailinfo -k -n /dev/null "$mail.diff" <"$mail")
		! grep -qE '^Subject: \[[^]]*\b0+/[0-9]+\]' <<<"$header" || continue
		awk '/^(diff -|--- [^ ])/ { is_diff = 1 }
		     /^(Interdiff|Range-diff)( against .*)?:$/ { is_diff = 0 }
		     is_diff' "$mail.diff"
	done
}

# Copy the patches into $run, so that each is read once, and print the copies that are not empty.
copy_patches()
{
	local fd name copy

	while read -r fd name; do
		[[ $fd ]] || continue
		copy=$run/patch-$fd/$name
		mkdir "${copy%/*}"
		cat <&"$fd" >"$copy"
		[[ $(head -n 1 "$copy" | tr -d '\0') != *$'\r' ]] || sed -i 's/\r$//' "$copy"
		if grep -qE '^From \S+ +\w{3} \w{3} +[0-9]+ [0-9:]{8} ' <(head -n 1 "$copy"); then
			mailed_diffs "$copy" >"$copy.diffs"
			mv "$copy.diffs" "$copy"
		fi

		if grep -q '\S' "$copy"; then
			echo "$copy"
		elif [[ $name != *cover-letter* ]]; then
			say "The patch $name is empty, and changes nothing"
		fi
	done <<<"$RDMASTRESS_OPEN_PATCHES"
}
