#!/bin/sh
# SPDX-License-Identifier: GPL-2.0
#
# The second guest's part in pair.sh, as one word for a row of the suites.

exec "${0%/*}/pair.sh" peer
