# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
#
# Choosing a kernel from what Debian's archive offers today.
#
# The packages of one version do not appear together, and old versions and whole
# series leave the archive. A package list has one "NAME VERSION" on each line.

# The series that the tests have run on, with the default first.
tested_series=(7.3 7.2)

# Print the package list of the archive's kernels. APT's lists must be up to date.
offered_packages()
{
	apt-cache dumpavail | awk '$1 == "Package:" { print $2 }' | grep ^linux- |
		xargs apt-cache madison | awk '{ print $1, $3 }' | sort -u
}

# kernel_packages SERIES RELEASE: print the packages that the test machine needs.
# The signed image is published days after the rest, so this takes the unsigned one.
kernel_packages()
{
	printf '%s\n' "linux-source-$1" linux-{base,binary-unsigned,headers,modules}-"$2" \
		"linux-headers-${2%-*}-common" "linux-kbuild-${2%-*}"
}

# newest_kernel SERIES LIST: print "VERSION RELEASE" for the newest version that has
# all its packages in LIST, or fail.
newest_kernel()
{
	local series=$1 list=$2 version release

	while read -r version release; do
		if ! grep -qvxFf <(echo "$list") <(kernel_packages "$series" "$release" | sed "s/\$/ $version/"); then
			echo "$version $release"
			return
		fi
	done < <(sed -nE 's/^linux-headers-([^- ]+-amd64) (.*)/\2 \1/p' <<<"$list" | sort -rV)
	return 1
}

# default_series LIST: print the series to use when none is asked for, or fail.
# A series that is newer than the tested ones is the last resort.
default_series()
{
	local list=$1 series later

	mapfile -t later < <(sed -nE 's/^linux-source-([0-9.]+) .*/\1/p' <<<"$list" |
			     sort -uV - <(echo "${tested_series[0]}") | sed "0,/^${tested_series[0]}\$/d")
	for series in "${tested_series[@]}" "${later[@]}"; do
		newest_kernel "$series" "$list" >/dev/null || continue
		[[ $series == "${tested_series[0]}" ]] ||
			echo "Debian no longer offers Linux ${tested_series[0]}; using Linux $series" >&2
		[[ " ${tested_series[*]} " == *" $series "* ]] ||
			echo "rdmastress has not been tested on Linux $series" >&2
		echo "$series"
		return
	done
	return 1
}
