#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Runs on the host: "make demo" with a warm cache gives a pass within a minute.
#
# row: bench demo host

cd "${0%/*}/../.." || exit

echo "KTAP version 1"
echo "1..1"
if report=$(make --silent demo) && [[ $report == *'ok 1 cycle obj=cq'* ]] && ((SECONDS <= 60)); then
	result=ok
else
	result='not ok'
fi
echo "# make demo, warm: $SECONDS s"
echo "$result 1 warm_demo_within_a_minute"
[[ $result == ok ]]
