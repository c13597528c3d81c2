// SPDX-License-Identifier: GPL-2.0
/* Its static functions have the names of those in qp.c. Only twin() has the same length. */

#include <linux/slab.h>

void cq_cleanup_call(void), cq_twin_call(void), other_call(void);

static noinline void cleanup(void)
{
	cq_cleanup_call();
	other_call();
	other_call();
	other_call();
}

static noinline void twin(void)
{
	cq_twin_call();
}

void destroy_cq(void)
{
	cleanup();
	twin();
	kzalloc();
}
