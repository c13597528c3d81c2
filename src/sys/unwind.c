// SPDX-License-Identifier: GPL-2.0
/*
 * The ORC unwinder does a binary search for each frame, which costs several
 * times what an allocation does. But a return address nearly always implies the
 * size of its frame. So the sizes that ORC finds are cached, and the next walk
 * over the same code takes two loads for each frame.
 */

#include <linux/hash.h>
#include <linux/module.h>
#include <linux/stacktrace.h>
#include <linux/uaccess.h>

#include "trace.h"
#include "unwind.h"

/* Returns the new count. */
static __always_inline unsigned int add_frame(unsigned long *frames, unsigned int count,
					      unsigned long ip)
{
	if (count < RDMASTRESS_MODULE_FRAMES && rdmastress_in_module_area(ip) &&
	    !within_module_mem_type(ip, THIS_MODULE, MOD_TEXT))
		frames[count++] = ip;
	return count;
}

#ifdef CONFIG_UNWINDER_ORC

#include <asm/unwind.h>

/* An entry of the cache is one word: a return address, and below it the size of its frame. */
#define SIZE_BITS	16
/* In place of a size, for a frame whose callers are not of interest. */
#define OUTERMOST	1

static __always_inline u64 *ways(u64 *cache, unsigned long ip)
{
	return cache + hash_64(ip, RDMASTRESS_FRAME_CACHE_BITS);
}

/* Returns 0 if the size is not known. */
static __always_inline unsigned long cached_size(u64 *cache, unsigned long ip)
{
	u64 *way = ways(cache, ip);

	for (int i = 0; i < RDMASTRESS_FRAME_CACHE_WAYS; i++) {
		u64 size = READ_ONCE(way[i]) ^ (u64)ip << SIZE_BITS;

		if (likely(size < BIT(SIZE_BITS)))
			return size;
	}
	return 0;
}

static void cache_size(u64 *cache, unsigned long ip, unsigned long size)
{
	u64 *way = ways(cache, ip);
	int i = 0;

	if (size >= BIT(SIZE_BITS) || cached_size(cache, ip))
		return;
	while (i < RDMASTRESS_FRAME_CACHE_WAYS - 1 && READ_ONCE(way[i]))
		i++;
	WRITE_ONCE(way[i], (u64)ip << SIZE_BITS | size);
}

static bool is_irq_entry(unsigned long ip)
{
	unsigned long entries[] = { ip, 0 };

	return filter_irq_stacks(entries, ARRAY_SIZE(entries)) == 1;
}

/*
 * A function that calls alloca() or aligns its stack has a frame of varying
 * size. It then keeps a frame pointer, just below its return address or a copy.
 */
static bool has_frame_pointer(unsigned long bp, unsigned long sp, const struct unwind_state *caller)
{
	unsigned long highest = caller->sp - 2 * sizeof(long);

	if (bp < sp || bp > highest)
		return false;
	return bp == highest || READ_ONCE_NOCHECK(((unsigned long *)bp)[1]) == caller->ip;
}

static noinline unsigned int walk_and_cache(u64 *cache, unsigned long *frames)
{
	unsigned long varying_ip = 0;
	struct unwind_state state;
	unsigned int count = 0;

	unwind_start(&state, current, NULL, NULL);
	while (!unwind_done(&state)) {
		unsigned long ip = state.ip, sp = state.sp, bp = state.bp;
		enum stack_type stack = state.stack_info.type;

		count = add_frame(frames, count, ip);
		if (is_irq_entry(ip) || !unwind_next_frame(&state) || state.regs ||
		    state.stack_info.type != stack) {
			if (unwind_error(&state))
				break;
			cache_size(cache, ip, OUTERMOST);
			/* That is the frame in which each system call gets a random offset. */
			if (varying_ip && state.regs && user_mode(state.regs))
				cache_size(cache, varying_ip, OUTERMOST);
			break;
		}
		varying_ip = has_frame_pointer(bp, sp, &state) ? ip : 0;
		if (!varying_ip && !unwind_error(&state))
			cache_size(cache, ip, state.sp - sp);
	}
	return count;
}

/*
 * Fills @frames with the caller's return addresses that lie in other modules,
 * innermost first, and returns their number. The walk ends at the entry of an
 * interrupt, a softirq or an exception. It may end once it has @max of them,
 * but @frames must have room for RDMASTRESS_MODULE_FRAMES.
 *
 * @cache starts as zeros, and must be cleared when a module is loaded. This is
 * safe in any context, and with any contents of @cache.
 */
unsigned int rdmastress_module_frames(u64 *cache, unsigned long *frames, unsigned int max)
{
	unsigned long sp = (unsigned long)__builtin_dwarf_cfa();
	unsigned long ip = _RET_IP_;
	unsigned long limit = sp + THREAD_SIZE;
	unsigned int count = 0;

	pagefault_disable();
	for (;;) {
		unsigned long size = cached_size(cache, ip);

		count = add_frame(frames, count, ip);
		if (size == OUTERMOST || count == max)
			break;
		sp += size;
		if (!size || sp > limit)
			goto unknown;
		__get_kernel_nofault(&ip, (unsigned long *)sp - 1, unsigned long, unknown);
	}
	pagefault_enable();
	return count;

unknown:
	pagefault_enable();
	return walk_and_cache(cache, frames);
}

#else

/* Frame pointers are quick to follow as they are. */
unsigned int rdmastress_module_frames(u64 *cache, unsigned long *frames, unsigned int max)
{
	unsigned long entries[48];
	unsigned int depth = stack_trace_save(entries, ARRAY_SIZE(entries), 0);
	unsigned int count = 0;

	depth = filter_irq_stacks(entries, depth);
	for (unsigned int i = 0; i < depth; i++)
		count = add_frame(frames, count, entries[i]);
	return count;
}

#endif
