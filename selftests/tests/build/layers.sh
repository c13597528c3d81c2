#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Runs on the host: scripts/check-layers finds each way of importing a later layer.
#
# row: quick layers build-env

# The tests are called by name.
# shellcheck disable=SC2317

# shellcheck source=selftests/common/ktap.sh
. "${0%/*}/../../common/ktap.sh"

# checks STATUS FILE TEXT: require that status for a crate in which FILE holds TEXT.
checks()
{
	rm -rf "$tmp/crate"
	mkdir -p "$tmp/crate/middle"
	printf 'mod %s;\n' low middle high >"$tmp/crate/root.rs"
	printf '%s\n' "$3" >"$tmp/crate/$2"
	exits "$1" "$selftests/../scripts/check-layers" "$tmp/crate/root.rs"
}

earlier_layers_may_be_imported()
{
	checks 0 middle.rs 'use crate::{low::{high, Item}, middle::inner};'
	checks 0 middle/inner.rs 'use super::high; // crate::high is not used'
}

later_layers_and_the_root_may_not()
{
	checks 1 middle.rs $'use crate::{\n    low::{a, b},\n    high::Item,\n};'
	says 'middle.rs:1: middle must not depend on high'
	checks 1 middle.rs 'fn f() { crate::high::g() }'
	checks 1 middle.rs 'use super::high;'
	checks 1 middle/inner.rs 'use super::super::high::Item;'
	checks 1 middle.rs 'use crate::GLOBAL;'
}

run_plan earlier_layers_may_be_imported later_layers_and_the_root_may_not
