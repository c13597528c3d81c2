# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash disable=SC2016,SC2154
#
# For programs that use lib.sh to run "track" over the workloads of workloads.sh.

# shellcheck source=selftests/common/workloads.sh
. "${BASH_SOURCE[0]%/*}/workloads.sh"

track_timeout=300

is_tracking()
{
	grep -q '"progress": "tracking' "$node"
}

has_begun_or_ended()
{
	is_tracking || [[ ! -e /proc/$observer ]]
}

# begin_track KEYS: start a track, and wait for its probes.
begin_track()
{
	launch_observer "track $1"
	await 60 has_begun_or_ended
	is_tracking || fail "the track did not begin: $(<"$tmp/observed")"
}

# stop_track EXPECTED
stop_track()
{
	send pass stop
	observer_ends "$1"
}

# repeat WORKLOAD...: run it and mark, until the verdict is settled.
repeat()
{
	while :; do
		"$@"
		send pass 'mark format=json'
		[[ $(<"$report") != *'"settled": true'* ]] || break
	done
}

# tracked EXPECTED KEYS WORKLOAD...: repeat it under a track, and require that result.
tracked()
{
	begin_track "until=verdict timeout=$track_timeout $2"
	repeat "${@:3}"
	observer_ends "$1"
}

# passed MODULE...: require a pass, in which these modules' memory was followed.
passed()
{
	holds '.verdict == "pass" and .findings == [] and .runs[0].ledgers.memory == "on"'
	holds --arg modules "$*" '($modules | split(" ")) - .runs[0].modules == []'
}

# blames FUNCTION: require just one finding, of memory that FUNCTION allocates.
blames()
{
	finds memory "$1"
	holds --arg function "$1" '.findings[0].function | split(".")[0] == $function'
}

# grew OBJECT: require just one finding, that $application piles up such objects.
grew()
{
	holds --arg object "$1" --argjson pid "$application" \
		'[.findings[] | [.kind, .owner, .pid, .object]] == [["growth", "verbs", $pid, $object]]'
}

after_failure()
{
	# A report that is newer than the track's is shown once.
	cat "$node" >/dev/null
	! is_tracking || cat "$node" >"$report"
	echo stop >"$node"
	jq -c 'del(.runs[].timeline)' "$report" 2>/dev/null || cat "$report"
	[[ ! -e $tmp/applications ]] || xargs kill <"$tmp/applications" 2>/dev/null
	rm -f "$tmp/applications"
}
