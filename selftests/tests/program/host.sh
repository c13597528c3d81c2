#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# The tests in tools/, of the parts of the program that need no module.
#
# row: quick program-host build-env minutes=1

exec "${0%/*}/../../../scripts/program" test
