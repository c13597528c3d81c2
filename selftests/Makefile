# SPDX-License-Identifier: GPL-2.0
#
# For a copy of this directory in the kernel's tools/testing/selftests. These are the
# programs that are safe on a real machine.

TEST_PROGS := control.sh cycle.sh reports.sh
TEST_FILES := common

include ../lib.mk
