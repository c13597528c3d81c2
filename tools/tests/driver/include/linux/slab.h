/* SPDX-License-Identifier: GPL-2.0 */

#define always_inline	inline __attribute__((always_inline))
#define noinline	__attribute__((noinline))
#define __init		__attribute__((section(".init.text")))

void slab_alloc(void);

static always_inline void kzalloc(void)
{
	slab_alloc();
}
