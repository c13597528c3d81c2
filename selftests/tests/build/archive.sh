#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Which kernel set-up chooses from made-up package lists. Runs on the host.
#
# row: quick archive host

# The tests are called by name.
# shellcheck disable=SC2317

# shellcheck source=selftests/common/ktap.sh
. "${0%/*}/../../common/ktap.sh"
# shellcheck source=scripts/setup/archive.sh
. "${0%/*}/../../../scripts/setup/archive.sh"

# published VERSION...: print the package list of these kernels, as Debian's backports name them.
published()
{
	local version name release

	for version; do
		release=${version%-*}+deb13
		for name in "source-$(cut -d. -f1,2 <<<"$version")" "kbuild-$release" "headers-$release-common" \
			{base,binary,binary-unsigned,headers,modules}-"$release"-{,cloud-,rt-}amd64; do
			echo "linux-$name $version~bpo13+1"
		done
	done
}

# chooses EXPECTED SERIES LIST
chooses()
{
	exits 0 newest_kernel "$2" "$3"
	[[ $(<"$report") == "$1~bpo13+1 ${1%-*}+deb13-amd64" ]] || fail "expected $1"
}

# defaults_to EXPECTED LIST: leave what the user is told in $report.
defaults_to()
{
	[[ $(default_series "$2" 2>"$report") == "$1" ]] || fail "expected Linux $1"
}

newest_version_is_taken()
{
	local list

	list=$(published 7.3.4-1 7.3.11-1 7.3.11-2 7.3.8-1 7.2.12-1 7.30.1-1)
	chooses 7.3.11-2 7.3 "$list"
	chooses 7.2.12-1 7.2 "$list"
	defaults_to 7.3 "$list"
	[[ ! -s $report ]] || fail "there was nothing to say"
}

signed_image_is_not_needed()
{
	chooses 7.3.11-1 7.3 "$(published 7.3.8-1 7.3.11-1 | grep -v '^linux-binary-7.3.11')"
}

incomplete_version_is_passed_over()
{
	local name

	for name in source-7.3 {base,binary-unsigned,headers,modules}-7.3.11+deb13-amd64 \
		headers-7.3.11+deb13-common kbuild-7.3.11+deb13; do
		chooses 7.3.8-1 7.3 "$(published 7.3.8-1 7.3.11-1 | grep -vxF "linux-$name 7.3.11-1~bpo13+1")"
	done
}

packages_of_two_uploads_are_not_mixed()
{
	local list

	list=$(published 7.3.8-1; published 7.3.11-1 | grep -v source; published 7.3.11-2 | grep source)
	chooses 7.3.8-1 7.3 "$list"
}

tested_series_replaces_one_that_has_left()
{
	defaults_to 7.2 "$(published 6.12.100-1 7.2.12-1 7.4.1-1; published 7.3.11-1 | grep source)"
	says 'no longer offers Linux 7.3; using Linux 7.2'
}

later_series_is_the_last_resort()
{
	defaults_to 7.4 "$(published 6.12.100-1 7.1.9-1 7.4.1-1 7.10.2-1)"
	says 'no longer offers Linux 7.3; using Linux 7.4'
	says 'not been tested on Linux 7.4'
}

nothing_usable_is_an_error()
{
	exits 1 default_series "$(published 6.12.100-1 7.1.9-1)"
	exits 1 default_series ''
	exits 1 newest_kernel 7.3 "$(published 7.2.12-1)"
}

run_plan newest_version_is_taken signed_image_is_not_needed incomplete_version_is_passed_over \
	packages_of_two_uploads_are_not_mixed tested_series_replaces_one_that_has_left \
	later_series_is_the_last_resort nothing_usable_is_an_error
