// SPDX-License-Identifier: GPL-2.0

#include <linux/args.h>
#include <linux/dma-mapping.h>
#include <linux/dmapool.h>
#include <linux/ftrace.h>
#include <linux/percpu.h>
#include <linux/skbuff.h>
#include <linux/slab.h>
#include <linux/vmalloc.h>

#include "inject.h"
#include "trace.h"

static notrace long return_null(void)
{
	return 0;
}

static notrace long return_mapping_error(void)
{
	return DMA_MAPPING_ERROR;
}

static notrace long return_enomem(void)
{
	return -ENOMEM;
}

/* What a driver gets when its adapter does not answer. The ICM ledger sees no refusal in that. */
static notrace long return_eio(void)
{
	return -EIO;
}

struct allocator {
	const void *function;
	long (*stub)(void);
	enum rdmastress_request request;
	/* The index of its gfp_t argument, or -1. */
	int gfp;
};

#define SPREAD(...) __VA_ARGS__
#define COUNT(...) COUNT_ARGS(__VA_ARGS__)
#define WITH_GFP(function, request, index, ...) \
	{ function, return_null, RDMASTRESS_REQUEST_##request, \
	  index + 0 * sizeof(function(__VA_ARGS__)) }

/*
 * @before and the rest stand for the arguments around the gfp_t. The call that
 * they make up is never run, but fails to compile if the signature has changed.
 */
#define GFP_AFTER(function, request, before, ...) \
	WITH_GFP(function, request, COUNT before, SPREAD before, GFP_KERNEL, ##__VA_ARGS__)
#define GFP_FIRST(function, request, ...) WITH_GFP(function, request, 0, GFP_KERNEL, __VA_ARGS__)
#define NO_GFP(function, request, stub) { function, stub, RDMASTRESS_REQUEST_##request, -1 }

/* What comes with a size depends on the kernel's version and configuration. */
#ifdef PASS_KMALLOC_PARAMS
#define SIZE		PASS_TOKEN_PARAMS(0, (kmalloc_token_t){})
#define BUCKET_SIZE	PASS_KMALLOC_PARAMS(0, NULL, (kmalloc_token_t){})
#else
#define SIZE		0
#define BUCKET_SIZE	PASS_BUCKET_PARAMS(0, NULL)
#endif

static const struct allocator allocators[] = {
	GFP_AFTER(__kmalloc_cache_noprof, MEMORY, (NULL), 0),
	GFP_AFTER(__kmalloc_cache_node_noprof, MEMORY, (NULL), 0, 0),
	GFP_AFTER(__kmalloc_noprof, MEMORY, (SIZE)),
	GFP_AFTER(__kmalloc_node_noprof, MEMORY, (BUCKET_SIZE), 0),
	GFP_AFTER(__kmalloc_node_track_caller_noprof, MEMORY, (BUCKET_SIZE), 0, 0),
	GFP_AFTER(__kmalloc_large_noprof, MEMORY, (0)),
	GFP_AFTER(__kmalloc_large_node_noprof, MEMORY, (0), 0),
#ifdef kvmalloc_node_align_noprof
	GFP_AFTER(__kvmalloc_node_noprof, MEMORY, (BUCKET_SIZE, 1), 0),
#else
	GFP_AFTER(__kvmalloc_node_noprof, MEMORY, (BUCKET_SIZE), 0),
#endif
	GFP_AFTER(kmem_cache_alloc_noprof, MEMORY, (NULL)),
	GFP_AFTER(kmem_cache_alloc_node_noprof, MEMORY, (NULL), 0),
	GFP_AFTER(kmem_cache_alloc_lru_noprof, MEMORY, (NULL, NULL)),
	GFP_AFTER(__alloc_skb, MEMORY, (0), 0, 0),
#ifdef CONFIG_NUMA
	GFP_FIRST(alloc_pages_noprof, MEMORY, 0),
#endif
#ifdef __alloc_pages
	GFP_FIRST(__alloc_pages_noprof, MEMORY, 0, 0, NULL),
#else
	GFP_AFTER(alloc_pages_node_noprof, MEMORY, (0), 0),
#endif
	GFP_AFTER(pcpu_alloc_noprof, MEMORY, (0, 0, false)),
	GFP_AFTER(__vmalloc_noprof, MEMORY, (0)),
	NO_GFP(vmalloc_noprof, MEMORY, return_null),
	NO_GFP(vmalloc_node_noprof, MEMORY, return_null),
	NO_GFP(vmalloc_user_noprof, MEMORY, return_null),
	NO_GFP(vzalloc_noprof, MEMORY, return_null),
	NO_GFP(vzalloc_node_noprof, MEMORY, return_null),

	GFP_AFTER(dma_alloc_attrs, DMA, (NULL, 0, NULL), 0),
	GFP_AFTER(dma_pool_alloc, DMA, (NULL), NULL),
	NO_GFP(dma_map_page_attrs, DMA, return_mapping_error),
	NO_GFP(dma_map_resource, DMA, return_mapping_error),
	NO_GFP(dma_map_sg_attrs, DMA, return_null),
	NO_GFP(dma_map_sgtable, DMA, return_enomem),
};

static void ask(struct ftrace_ops *ops, struct ftrace_regs *regs, enum rdmastress_request request,
		unsigned long caller, long (*stub)(void))
{
	const struct rdmastress_failure_sink *sink = ops->private;
	unsigned long interrupted = 0;

	if (in_serving_softirq() && !in_hardirq() && !in_nmi())
		interrupted = rdmastress_task_context();
	if (sink->fails(sink, request, rdmastress_context(), interrupted, caller))
		ftrace_regs_set_instruction_pointer(regs, (unsigned long)stub);
}

static void on_allocator(unsigned long ip, unsigned long parent, struct ftrace_ops *ops,
			 struct ftrace_regs *regs)
{
	for (int i = 0; i < ARRAY_SIZE(allocators); i++) {
		const struct allocator *allocator = &allocators[i];

		if (!rdmastress_is_hook_of(ip, allocator->function))
			continue;
		if (allocator->gfp < 0 ||
		    !(ftrace_regs_get_argument(regs, allocator->gfp) & (__force u32)__GFP_NOFAIL))
			ask(ops, regs, allocator->request, parent, allocator->stub);
		return;
	}
}

static void on_command(unsigned long ip, unsigned long parent, struct ftrace_ops *ops,
		       struct ftrace_regs *regs)
{
	ask(ops, regs, RDMASTRESS_REQUEST_COMMAND, parent, return_eio);
}

/* Fails with EBUSY if one of @functions is already redirected, by a live patch or by this module. */
static struct rdmastress_entry_hook *attach(unsigned long *functions, unsigned int count,
					    ftrace_func_t handler,
					    const struct rdmastress_failure_sink *sink)
{
	unsigned long flags = FTRACE_OPS_FL_IPMODIFY;

	if (!IS_ENABLED(CONFIG_HAVE_DYNAMIC_FTRACE_WITH_ARGS))
		flags |= FTRACE_OPS_FL_SAVE_REGS;
	return hook_functions(functions, count, handler, flags, sink);
}

struct rdmastress_entry_hook *
rdmastress_hook_allocators(const struct rdmastress_failure_sink *sink)
{
	unsigned long functions[ARRAY_SIZE(allocators)];

	for (int i = 0; i < ARRAY_SIZE(allocators); i++)
		functions[i] = (unsigned long)allocators[i].function;
	return attach(functions, ARRAY_SIZE(functions), on_allocator, sink);
}

/* @function must return an errno as an int, and have done nothing if that is EIO. */
struct rdmastress_entry_hook *
rdmastress_hook_command(unsigned long function, const struct rdmastress_failure_sink *sink)
{
	return attach(&function, 1, on_command, sink);
}
