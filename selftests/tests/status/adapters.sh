#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Usage: adapters.sh TEST...
#
# What "status" shows of an adapter and its firmware, on the firmware models.
#
# row: full status-mlx5 mlx5 -- icm_is_that_of_the_model a_pile_of_qps_has_its_owner \
#	refused_commands_are_listed
# row: full status-mthca mthca -- icm_rises_with_objects contexts_that_use_up_the_uars_fail \
#	a_refused_query_fails a_fatal_error_fails
# row: full status-mlx4 mlx4 -- icm_rises_with_objects contexts_that_use_up_the_uars_fail

# The tests are called by name, and jq expands what is in single quotes.
# shellcheck disable=SC2016,SC2317

# shellcheck source=selftests/common/lib.sh
. "${0%/*}/../../common/lib.sh"
# shellcheck source=selftests/common/hca.sh
. "${0%/*}/../../common/hca.sh"
# shellcheck source=selftests/common/holders.sh
. "${0%/*}/../../common/holders.sh"

# Require no finding, except that of a port which is down.
is_healthy()
{
	if grep -q ACTIVE "/sys/class/infiniband/$dev/ports/1/state"; then
		stress pass status
	else
		stress EUCLEAN status
		holds '.findings | map(.fault) == ["not-active"]'
	fi
}

icm_is_that_of_the_model()
{
	is_healthy
	holds --argjson model "$("$hcactl" stat)" '.runs[0].icm | .icm_in_use == $model.icm and
		.lent_pages >= .icm_in_use'
	holds '.runs[0] | .refused_commands == [] and (.gids | length == 1)'
}

icm_rises_with_objects()
{
	local before

	is_healthy
	before=$(jq .runs[0].icm "$report")
	start 'cycle obj=qp count=2000 rounds=1000000 account=none'
	await 60 eval 'is_healthy && jq -e ".runs[0].icm.lent_pages > ($before).lent_pages" "$report" >/dev/null'
	holds --argjson before "$before" '.runs[0] | .icm.icm_entries > $before.icm_entries and
		.holders[0].owner == "rdmastress"'
	send pass stop
	wait "$writer" || true
}

# status names the process, and a track shows that its count grows.
a_pile_of_qps_has_its_owner()
{
	local pid

	"$selftests/common/create-qps.py" "$dev" keep 20 >"$tmp/count" &
	pid=$!
	holders+=("$pid")
	trap release EXIT
	await 60 grep -qx 20 "$tmp/count"
	is_healthy
	holds --argjson pid "$pid" '.runs[0].holders[0] | .pid == $pid and .qp >= 20'
	stress EUCLEAN 'track interval=1 timeout=45 settle=1 account=restrack'
	holds --argjson pid "$pid" 'any(.findings[]; [.kind, .object, .pid] == ["growth", "qp", $pid])'
}

refused_commands_are_listed()
{
	"$hcactl" fault limit $(($("$hcactl" stat | jq .icm) + 16))
	hold hoarder qp=1000
	is_healthy
	holds '.runs[0].refused_commands | map([.command, .count, .cause]) == [["CREATE_QP", 1, "firmware"]]'
	says "refused CREATE_QP for lack of resources.*process hoarder \(pid $holder\) with $held QPs"
}

contexts_that_use_up_the_uars_fail()
{
	local free

	is_healthy
	free=$(jq '.runs[0].objects[] | select(.object == "ctx") | .free' "$report")
	ulimit -n 16384
	hold ranks ctx=5000
	((held + 1 == free))
	stress EUCLEAN status
	holds --argjson pid "$holder" --argjson all "$free" '.findings | map(select(.kind == "capacity") |
		[.cause, .object, .pid, .in_use, .free]) == [["doorbell-pages", "ctx", $pid, $all, 0]]'
	release
	is_healthy
}

a_refused_query_fails()
{
	fault refuse MAD_IFC 1
	stress EUCLEAN status
	holds 'any(.findings[]; .fault == "query-failed") and .runs[0].ports[0].mtu == null'
}

a_fatal_error_fails()
{
	echo 1 >/sys/module/ib_mthca/parameters/catas_reset_disable
	mark_log
	"$hcactl" fault fatal
	await 60 logged 'Catastrophic error'
	stress EUCLEAN status
	holds 'any(.findings[]; .fault == "fatal-error")'
	rebind
	is_healthy
	holds '.runs[0].recent.resets == 1'
}

run_tests "$@"
