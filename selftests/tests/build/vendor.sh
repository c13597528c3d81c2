#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Usage: vendor.sh STOCK VENDOR, with bugs/mock-vendor-stack.patch and --no-load
#
# STOCK and VENDOR are the module, built against the kernel's headers and with RDMA_DIR=.

# The tests are called by name.
# shellcheck disable=SC2317

# shellcheck source=selftests/common/lib.sh
. "${0%/*}/../../common/lib.sh"

stock=$1 vendor=$2

# is_refused MODULE MESSAGE
is_refused()
{
	mark_log
	exits 1 insmod "$1"
	logged "$2" || fail "not logged: $2"
	[[ ! -e $node ]]
}

other_layout_is_refused()
{
	is_refused "$stock" 'struct ib_device of the loaded ib_core .* make RDMA_DIR='
}

own_layout_works()
{
	insmod "$vendor"
	stress pass 'cycle obj=qp count=64'
	rmmod rdmastress
}

unverifiable_core_needs_trust()
{
	objcopy --remove-section=.BTF "$(modinfo -n ib_core)" "$tmp/ib_core.ko"
	grep -oE '^(rdma|ib|iw)_\w+' /proc/modules | xargs rmmod
	insmod "$tmp/ib_core.ko"
	modprobe rdma_cm
	is_refused "$vendor" 'no BTF .* trust_core=1'
	insmod "$vendor" trust_core=1
}

run_plan other_layout_is_refused own_layout_works unverifiable_core_needs_trust
