#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Runs on the host: the test of a worker that dies, in a guest that is expected
# to oops.

cd "${0%/*}/.." || exit

scripts/vm --patch selftests/bugs/made-up-faults.patch -- \
	'RDMASTRESS_TESTS=dead_worker selftests/faults.sh'
(($? == 123))
