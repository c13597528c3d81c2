#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Usage: oops.sh PATCH COMMAND...
#
# Runs on the host: a test in a guest that is expected to oops.

cd "${0%/*}/.." || exit

scripts/vm --patch "selftests/bugs/$1" -- "${*:2}"
(($? == 123))
