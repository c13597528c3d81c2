#!/bin/sh
# SPDX-License-Identifier: GPL-2.0
#
# Shows that the in-tree driver runs on the firmware model named by
# $RDMASTRESS_HCA, and that the model's record and faults work. It resets and
# rebinds the adapter, so nothing else may use the adapter meanwhile.
#
# row: quick icm-mthca mthca timeout=900 minutes=2
# row: full icm-mlx4 mlx4 timeout=900
# row: full icm-mlx5 mlx5 timeout=900

set -u

readonly KSFT_SKIP=4
readonly TIMEOUT=60 # seconds

hcactl=$(dirname "$0")/hcactl
number=0
failures=0

skip_all()
{
	echo "1..0 # SKIP $1"
	exit $KSFT_SKIP
}

# check TEST: runs the function and reports it under its own name.
check()
{
	number=$((number + 1))
	if output=$("$1" 2>&1); then
		echo "ok $number $1"
	else
		failures=$((failures + 1))
		{ echo "$output"; "$hcactl" stat; dmesg | tail -n 20; } 2>&1 | sed 's/^/# /'
		echo "not ok $number $1"
	fi
}

# eventually COMMAND...: retries until it succeeds or the time runs out.
eventually()
{
	deadline=$(($(date +%s) + TIMEOUT))
	until "$@"; do
		[ "$(date +%s)" -lt $deadline ] || return 1
		sleep 0.2
	done
}

# counter NAME: one number from "hcactl stat".
counter()
{
	"$hcactl" stat | sed -n "s/.*\"$1\":\([0-9]*\).*/\1/p"
}

# Starts the part of the kernel log that logged() searches.
mark_log()
{
	marker="hca smoke test $$, case $number"
	echo "$marker" >/dev/kmsg
}

logged()
{
	dmesg | sed -n "/$marker\$/,\$p" | grep -q "$1"
}

# Whether the adapter is registered and the MAD layer has made its QP.
is_up()
{
	[ -n "$(ls "$device/infiniband" 2>/dev/null)" ] && [ "$(counter qp)" -gt 0 ]
}

driver_probes()
{
	eventually is_up && [ "$(counter refused)" -eq 0 ]
}

port_is_active_and_has_addresses()
{
	set -- "$device"/infiniband/*/ports/1
	grep ACTIVE "$1/state" && grep -x 0x1 "$1/lid" && grep -x 0x10 "$1/sm_lid" &&
		grep '^fe80:.*:0101$' "$1/gids/0" && grep 0xffff "$1/pkeys/0"
}

record_is_not_empty()
{
	held=$(counter held)
	[ "$held" -gt 0 ] && [ "$(counter cq)" -gt 0 ] || return 1
	if [ "$RDMASTRESS_HCA" = mlx5 ]; then
		icm=$(counter icm)
		[ "$icm" -gt 0 ] && [ "$icm" -le "$held" ]
	else
		[ "$("$hcactl" pages | awk '{ sum += $2 } END { print sum }')" -eq "$held" ]
	fi
}

impossible_fault_is_refused()
{
	"$hcactl" fault refuse NO_SUCH_COMMAND 1 2>&1 | grep 'has no command'
}

overrun_reaches_the_log()
{
	mark_log
	cqn=$("$hcactl" fault overrun) || return 1
	eventually logged "$overrun_message.*${cqn#0x}"
}

fatal_error_reaches_the_log()
{
	mark_log
	"$hcactl" mark && "$hcactl" fault fatal && eventually logged "$fatal_message"
}

# Pages that were mapped since the mark can only belong to the new instance.
has_restarted()
{
	[ "$(counter mapped)" -ge "$held_at_start" ] && is_up
}

driver_recovers()
{
	eventually has_restarted
}

unbind_empties_the_record()
{
	"$hcactl" mark && echo "$address" >"$driver/unbind" || return 1
	[ "$(counter held)" -eq 0 ] && [ "$(counter unmapped)" -gt 0 ] &&
		[ "$(counter refused)" -eq 0 ] &&
		! "$hcactl" stat | grep '"objects":.*:[1-9]'
}

driver_binds_again()
{
	echo "$address" >"$driver/bind" && driver_probes &&
		[ "$(counter held)" -eq "$held_at_start" ]
}

echo "KTAP version 1"

case ${RDMASTRESS_HCA:-} in
mthca) overrun_message='CQ overrun on CQN' fatal_message='Catastrophic error detected' ;;
mlx4) overrun_message='CQ overrun on CQN' fatal_message='Internal error detected' ;;
mlx5) overrun_message='CQ error on CQN' fatal_message='Fatal error . detected' ;;
*) skip_all "RDMASTRESS_HCA does not name a firmware model" ;;
esac

address=$("$hcactl" device) || skip_all "there is no emulated adapter"
device=/sys/bus/pci/devices/$address
driver=$(readlink -f "$device/driver")

echo "1..9"
check driver_probes
held_at_start=$(counter held)
check port_is_active_and_has_addresses
check record_is_not_empty
check impossible_fault_is_refused
check overrun_reaches_the_log
check fatal_error_reaches_the_log
check driver_recovers
check unbind_empties_the_record
check driver_binds_again

[ $failures -eq 0 ]
