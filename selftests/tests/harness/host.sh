#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# The tests in selftests/host, of the parts of the module that call no kernel code.
#
# row: quick host build-env minutes=1

exec cargo test --locked --manifest-path "${0%/*}/../../host/Cargo.toml"
