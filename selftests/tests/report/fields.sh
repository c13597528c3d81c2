#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Usage: fields.sh rxe | traffic | pair | siw | check | mthca | mlx5
#
# Programs that read a release's JSON reports keep working: each field of a report in
# data/0.2.2 is still there, with the same type, after the same command. data/save-reports
# made those reports by running this program on that release.
#
# row: quick fields-rxe rxe patch=made-up-faults minutes=2 -- rxe
# row: quick limits-faults siw step=2 -- siw
# row: quick data-faults rxe step=2 patch=made-up-data-faults -- traffic
# row: full fields-pair rxe peer=common/pair-peer.sh -- pair
# row: full fields-mthca mthca patch=made-up-mthca-leaks -- mthca
# row: quick limits-mlx5 mlx5 step=3 -- mlx5
# row: full fields-check siw -- check

# The tests are called by name.
# shellcheck disable=SC2317

# shellcheck source=selftests/common/lib.sh
. "${0%/*}/../../common/lib.sh"

saved=$selftests/data/0.2.2

# lost_fields SAVED REPORT
lost_fields()
{
	jq --raw-output --slurpfile saved "$1" -f "$selftests/tests/report/fields.jq" "$2"
}

# has_fields_of NAME: require that the latest report has the fields of that saved one.
has_fields_of()
{
	local lost

	holds '.version == 1'
	if [[ ${RDMASTRESS_SAVE-} ]]; then
		cp "$report" "$RDMASTRESS_SAVE/$1.json"
		return
	fi
	lost=$(lost_fields "$saved/$1.json" "$report")
	[[ ! $lost ]] || fail "compared with $1.json:"$'\n'"$lost"
}

# compare EXPECTED COMMAND: do that for a run, with the report that the calling test is named after.
compare()
{
	stress "$1" "$2"
	has_fields_of "${FUNCNAME[1]//_/-}"
}

plant()
{
	set_switch /sys/module/rdma_rxe/parameters/fault made-up-faults "$1"
}

plant_in_traffic()
{
	set_switch /sys/module/rdma_rxe/parameters/data_fault made-up-data-faults "$1"
}

# changed FILTER: print what the comparison says of a saved report after that change.
changed()
{
	jq "$1" "$saved/finding-memory.json" >"$tmp/changed"
	lost_fields "$saved/finding-memory.json" "$tmp/changed"
}

comparison_notices_a_change()
{
	[[ ! ${RDMASTRESS_SAVE-} ]] || skip "there is nothing to compare with yet"
	diff /dev/null <(changed '.added = 1 | .runs[0].notes = [] | .runs[0].rounds |= .[:1]' || echo failed)
	diff - <(changed 'del(.findings[].allocator)') <<<'.findings[memory].allocator is missing'
	diff - <(changed '.runs[0].rounds[0].ms |= tostring') <<<'.runs[].rounds[].ms was number, and is number or string'
	diff - <(changed '.runs[0].device.port = null') <<<'.runs[].device.port was number, and is null'
	diff - <(changed '.findings[0].stack = [1]') <<<'.findings[memory].stack[] was string, and is number'
	changed '.findings[0].kind = "dma"' | grep -xF '.findings[memory] is missing' >/dev/null
	changed '.runs[0].rounds = []' | grep -xF '.runs[].rounds[] is missing' >/dev/null
}

devices()
{
	send pass 'devices format=json'
	has_fields_of devices
}

refused_budget()	{ compare E2BIG 'pingpong qps=4000 size=1M mem=64M'; }
refused_input()		{ compare EINVAL 'cycle obj=nonesuch'; }
cycle()			{ compare pass 'cycle count=1024 rounds=4'; }
cycle_condensed()	{ compare pass 'cycle obj=qp count=1 rounds=200'; }
cycle_conn()		{ compare pass 'cycle obj=conn count=4 rounds=1 account=none'; }
limits_survey()		{ compare pass 'limits obj=srq mem=16m'; }
limits_request()	{ compare pass 'limits send_wr=64 recv_wr=64 mem=8m'; }
limits_count()		{ compare pass 'limits obj=cq count=max mem=8m'; }

running()
{
	start 'cycle count=1024 rounds=1000000 account=none'
	cat "$node" >"$report"
	has_fields_of running
	echo stop >"$node"
	ends EINTR
}

watch()
{
	mark_log
	exec 4<>"$node"
	echo "watch dev=$dev format=json timeout=300" >&4 2>/dev/null &
	await 60 logged 'watch on .*: watching'
	"$selftests/common/fill-cq.py" "$dev" 2 overrun </dev/null >/dev/null
	send pass stop
	wait $! || true
	cat <&4 >"$report"
	has_fields_of watch
}

# The rounds are long, or few, since chance would otherwise decide whether they are condensed.
inconclusive()		{ plant scarce; compare ENODATA 'cycle count=1024 rounds=2 settle=1'; }
finding_memory()	{ plant pages; compare EUCLEAN 'cycle rounds=5 settle=1'; }
finding_reference()	{ plant kobject; compare EUCLEAN 'cycle rounds=5 settle=1'; }
finding_kernel_warning() { plant warn; compare EUCLEAN 'cycle rounds=1 settle=1'; }
finding_stall()		{ plant slow; compare EUCLEAN 'cycle count=1024 rounds=1 settle=1'; }
finding_capacity()	{ plant capacity; compare EUCLEAN 'cycle settle=1'; }

pingpong()		{ compare pass 'pingpong qps=2 rounds=2 account=none'; }
bw()			{ compare pass 'bw size=64 iters=100 account=none'; }
overrun()		{ compare pass 'overrun side=send rounds=1 account=none'; }
finding_overrun()	{ compare EUCLEAN 'bw size=2 iters=5000 cqe=1 account=none'; }

finding_data()
{
	plant_in_traffic corrupt
	compare EUCLEAN 'pingpong qps=8 size=100 account=none'
}

finding_lost_completion()
{
	plant_in_traffic drop
	compare EUCLEAN 'pingpong qps=8 size=100 mode=event account=none'
}

# This leaves objects behind, so it must come last in its guest.
finding_conformance()
{
	plant_in_traffic undead
	compare EUCLEAN 'pingpong qps=8 size=100 account=none'
}

pingpong_client()
{
	# shellcheck source=selftests/common/remote.sh
	. "$selftests/common/remote.sh"
	serve 'addr=192.0.2.2 clients=1'
	compare pass 'pingpong peer=192.0.2.2 qps=2 account=none'
	remote_ends
	has_fields_of serve
}

skipped()		{ compare EOPNOTSUPP 'cycle obj=ah'; }
check_flags()		{ compare EUCLEAN 'check only=flags'; }
check_siw()		{ compare EUCLEAN check; }

cycle_mthca()		{ compare pass 'cycle obj=cq count=256 rounds=4'; }
finding_dma()		{ compare EUCLEAN 'cycle obj=srq count=600 rounds=8 settle=1'; }
finding_icm()		{ compare EUCLEAN 'cycle obj=qp type=uc count=1024 rounds=5 settle=1'; }

finding_limit()		{ compare EUCLEAN 'limits send_wr=16384 send_sge=30 mem=64m'; }
refused_force()		{ compare EPERM 'limits obj=qp count=max'; }

case ${1:?name a group of tests} in
rxe)		run_tests comparison_notices_a_change devices refused_budget refused_input cycle \
			cycle_condensed cycle_conn limits_survey limits_request limits_count watch running \
			inconclusive finding_memory finding_reference finding_kernel_warning finding_stall \
			finding_capacity ;;
traffic)	run_tests pingpong bw overrun finding_overrun finding_data finding_lost_completion \
			finding_conformance ;;
pair)		run_tests pingpong_client ;;
siw)		run_tests skipped check_flags ;;
check)		run_tests check_siw ;;
mthca)		run_tests cycle_mthca finding_dma finding_icm ;;
mlx5)		run_tests finding_limit refused_force ;;
esac
