#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Usage: planted.sh TEST, on a kernel with the matching patch from bugs/.
#
# One command of the program leads to the line that allocates what is leaked.
#
# row: full work-leak rxe patch=made-up-work-item-leak step=2 -- work_item_leak
# row: full socket-leak rxe patch=rxe-qp-socket-leak step=2 -- qp_socket_leak
# row: full rare-leak rxe patch=made-up-rare-cq-leak step=2 -- rare_cq_leak
# row: full program-check rxe patch=made-up-work-item-leak timeout=1800 -- leak_in_a_whole_check

# The tests are called by name.
# shellcheck disable=SC2317

# shellcheck source=selftests/common/lib.sh
. "${0%/*}/../../common/lib.sh"
# shellcheck source=selftests/common/source-lines.sh
. "${0%/*}/../../common/source-lines.sh"

work_item_leak()
{
	names_line "$(planted_line made-up-work-item-leak rxe_verbs.c 'counters = kzalloc')" cycle obj=qp
}

qp_socket_leak()
{
	names_line "$(planted_line rxe-qp-socket-leak rxe_qp.c sock_create_kern)" cycle obj=qp
}

rare_cq_leak()
{
	names_line "$(planted_line made-up-rare-cq-leak rxe_verbs.c 'stamp = kmalloc')" cycle
}

# The group user would add the known faults of rxe.
leak_in_a_whole_check()
{
	names_line "$(planted_line made-up-work-item-leak rxe_verbs.c 'counters = kzalloc')" check skip=user
}

run_tests "${1:?name a test}"
