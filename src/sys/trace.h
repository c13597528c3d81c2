/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Kernel hooks, translated into one sort of event.
 *
 * A tracepoint takes its probe as an untyped pointer, and only C can check a
 * probe against the tracepoint's declaration. So the probes are in C, and do
 * nothing but pass their arguments on.
 */

#ifndef RDMASTRESS_TRACE_H
#define RDMASTRESS_TRACE_H

#include <linux/ftrace.h>
#include <linux/pgtable.h>
#include <linux/types.h>

enum rdmastress_event_kind {
	RDMASTRESS_SLAB_ALLOC,
	RDMASTRESS_SLAB_FREE,
	RDMASTRESS_PAGE_ALLOC,
	RDMASTRESS_PAGE_FREE,
	RDMASTRESS_VMAP_ALLOC,
	RDMASTRESS_VMAP_FREE,
	RDMASTRESS_PERCPU_ALLOC,
	RDMASTRESS_PERCPU_FREE,
	RDMASTRESS_BULK_CALL,
	RDMASTRESS_DMA_ALLOC,
	RDMASTRESS_DMA_MAP,
	RDMASTRESS_DMA_RELEASE,
	RDMASTRESS_DEFERRED_QUEUE,
	RDMASTRESS_DEFERRED_CANCEL,
	RDMASTRESS_DEFERRED_START,
	RDMASTRESS_DEFERRED_END,
	RDMASTRESS_WARNING,
	RDMASTRESS_OOPS,
	RDMASTRESS_MESSAGE,
	RDMASTRESS_EVENT_KINDS
};

/*
 * A function for each kind of event. The arguments fit in registers, so that a
 * probe can end with a jump to it.
 *
 * @context: as rdmastress_context() gives it
 * @object:  an address or a page frame number; for none, 0, or with DMA all ones
 * @size:    in bytes; for a timer, its expiry in jiffies
 * @site:    the return address of the allocator's caller, if known; for DMA, the device;
 *           for a work item or a timer, its function
 */
struct rdmastress_sink {
	void (*deliver[RDMASTRESS_EVENT_KINDS])(const struct rdmastress_sink *sink,
						unsigned long context, unsigned long object,
						unsigned long size, unsigned long site, gfp_t gfp);
};

enum rdmastress_hooks {
	RDMASTRESS_HOOKS_MEMORY,
	RDMASTRESS_HOOKS_BULK,
	RDMASTRESS_HOOKS_DMA,
	RDMASTRESS_HOOKS_DEFERRED,
	RDMASTRESS_HOOKS_TIMERS,
	RDMASTRESS_HOOKS_WARNINGS,
};

/* bindgen cannot evaluate the macros. */
static const gfp_t RDMASTRESS_GFP_HIGHMEM = __GFP_HIGHMEM;
static const gfp_t RDMASTRESS_GFP_MOVABLE = __GFP_MOVABLE;
static const gfp_t RDMASTRESS_GFP_COMP = __GFP_COMP;
static const gfp_t RDMASTRESS_GFP_NORETRY = __GFP_NORETRY;
static const gfp_t RDMASTRESS_GFP_DIRECT_RECLAIM = __GFP_DIRECT_RECLAIM;

/* Flags in the result of rdmastress_context(). A task's address has no low bits. */
#define RDMASTRESS_CONTEXT_KERNEL 1
#define RDMASTRESS_CONTEXT_HARDIRQ 2

struct pt_regs;
struct rdmastress_attachment;

static inline bool rdmastress_in_module_area(unsigned long address)
{
	return address >= MODULES_VADDR && address < MODULES_END;
}

/* The hook follows the ENDBR instruction, if there is one. */
static inline bool rdmastress_is_hook_of(unsigned long ip, const void *function)
{
	return ip - (unsigned long)function <= FTRACE_MCOUNT_MAX_OFFSET;
}

unsigned long rdmastress_context(void);
unsigned long rdmastress_task_context(void);
bool rdmastress_is_module_address(unsigned long address);
unsigned long rdmastress_probed_caller(struct pt_regs *regs);
u64 rdmastress_time_until(unsigned long expiry);
struct rdmastress_attachment *rdmastress_attach(enum rdmastress_hooks hooks,
						const struct rdmastress_sink *sink,
						const char **missing);
void rdmastress_detach(struct rdmastress_attachment *attachment);

#endif
