// SPDX-License-Identifier: GPL-2.0
/*
 * A driver for src/source/tests.rs, which finds each call by the name of its callee.
 * A function that it looks into is followed by another, which gives it its length.
 */

#include <linux/slab.h>

void early_call(void), first_call(void), second_call(void), other_call(void);
void qp_cleanup_call(void), qp_twin_call(void);

static always_inline void init_counters(void)
{
	kzalloc();
}

void create_qp(void)
{
	first_call();
	second_call();
	init_counters();
}

static noinline void cleanup(void)
{
	qp_cleanup_call();
}

static noinline void twin(void)
{
	qp_twin_call();
}

void destroy_qp(void)
{
	cleanup();
	twin();
}

void __init init_qps(void)
{
	early_call();
}

void __init init_more(void)
{
	other_call();
}
