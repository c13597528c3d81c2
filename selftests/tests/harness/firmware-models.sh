#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# The unit tests of the firmware models. --release shares the dependencies that scripts/vm builds.
#
# row: quick firmware-models build-env

exec cargo test --release --locked --manifest-path "${0%/*}/../../hca/Cargo.toml"
