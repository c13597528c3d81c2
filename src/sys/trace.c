// SPDX-License-Identifier: GPL-2.0

#include <linux/dma-mapping.h>
#include <linux/ftrace.h>
#include <linux/kdebug.h>
#include <linux/kprobes.h>
#include <linux/kthread.h>
#include <linux/mm.h>
#include <linux/slab.h>
#include <linux/tracepoint.h>
#include <trace/events/dma.h>
#include <trace/events/error_report.h>
#include <trace/events/kmem.h>
#include <trace/events/percpu.h>
#include <trace/events/printk.h>
#include <trace/events/timer.h>
#include <trace/events/vmalloc.h>
#include <trace/events/workqueue.h>

#include "core.h"
#include "trace.h"

struct probe {
	const char *name;
	void *function;
};

struct bulk_hook {
	struct kretprobe probe;
	const struct rdmastress_sink *sink;
};

struct rdmastress_attachment {
	const struct rdmastress_sink *sink;
	const struct probe *probes;
	unsigned int attached;
	struct ftrace_ops untraced;
	struct bulk_hook bulk[2];
	struct notifier_block oops;
};

static __always_inline unsigned long task_context(void)
{
	if (current->reclaim_state || current->flags & PF_MEMALLOC_PIN)
		return 0;
	return (unsigned long)current |
	       (current->flags & PF_KTHREAD ? RDMASTRESS_CONTEXT_KERNEL : 0);
}

/*
 * The task, or in an interrupt a number for the CPU, with flags. It is 0 in an
 * NMI, in direct reclaim, which works for the whole machine, and while pages are
 * faulted in to be pinned, which works for the process.
 */
static __always_inline unsigned long context(void)
{
	if (in_task())
		return task_context();
	if (in_nmi())
		return 0;
	return raw_smp_processor_id() << 2 | RDMASTRESS_CONTEXT_KERNEL |
	       (in_hardirq() ? RDMASTRESS_CONTEXT_HARDIRQ : 0);
}

unsigned long rdmastress_context(void)
{
	return context();
}

/* That of the current task, even in an interrupt. */
unsigned long rdmastress_task_context(void)
{
	return task_context();
}

bool rdmastress_is_module_address(unsigned long address)
{
	return rdmastress_in_module_area(address);
}

/*
 * For the entry handler of a kretprobe, returns the return address; or 0 if that
 * is known only at the return, since another return probe may have replaced it.
 */
unsigned long rdmastress_probed_caller(struct pt_regs *regs)
{
#if defined(CONFIG_X86) && defined(CONFIG_RETHOOK)
	if (llist_empty(&current->rethooks))
		return regs_get_kernel_stack_nth(regs, 0);
#endif
	return 0;
}

/* In nanoseconds, and 0 once @expiry has passed. */
u64 rdmastress_time_until(unsigned long expiry)
{
	return jiffies64_to_nsecs(max_t(long, expiry - jiffies, 0));
}

static __always_inline void emit(const struct rdmastress_sink *sink,
				 enum rdmastress_event_kind kind, unsigned long object,
				 unsigned long size, unsigned long site, gfp_t gfp)
{
	sink->deliver[kind](sink, context(), object, size, site, gfp);
}

#define emit_alloc(sink, kind, object, size, site, gfp) \
	emit(sink, RDMASTRESS_##kind, (unsigned long)(object), size, site, gfp)
#define emit_object(sink, kind, object) emit_alloc(sink, kind, object, 0, 0, 0)

static void on_kmalloc(void *sink, unsigned long site, const void *ptr, size_t asked,
		       size_t given, gfp_t gfp, int node)
{
	/* What ksize() will say. @given includes the red zones of KASAN and slab_debug. */
	emit_alloc(sink, SLAB_ALLOC, ptr, kmalloc_size_roundup(asked), site, gfp);
}

static void on_kmem_cache_alloc(void *sink, unsigned long site, const void *ptr,
				struct kmem_cache *cache, gfp_t gfp, int node)
{
	emit_alloc(sink, SLAB_ALLOC, ptr, kmem_cache_size(cache), site, gfp);
}

static void on_kfree(void *sink, unsigned long site, const void *ptr)
{
	emit_alloc(sink, SLAB_FREE, ptr, 0, site, 0);
}

static void on_kmem_cache_free(void *sink, unsigned long site, const void *ptr,
			       const struct kmem_cache *cache)
{
	emit_alloc(sink, SLAB_FREE, ptr, 0, site, 0);
}

static void on_mm_page_alloc(void *sink, struct page *page, unsigned int order, gfp_t gfp,
			     int migratetype)
{
	emit_alloc(sink, PAGE_ALLOC, page ? page_to_pfn(page) : 0, PAGE_SIZE << order, 0, gfp);
}

static void on_mm_page_free(void *sink, struct page *page, unsigned int order)
{
	emit_alloc(sink, PAGE_FREE, page_to_pfn(page), PAGE_SIZE << order, 0, 0);
}

static void on_alloc_vmap_area(void *sink, unsigned long addr, unsigned long size,
			       unsigned long align, unsigned long start, unsigned long end,
			       int failed)
{
	emit_alloc(sink, VMAP_ALLOC, failed ? 0 : addr, size, 0, 0);
}

static void on_free_vmap_area_noflush(void *sink, unsigned long addr, unsigned long lazy,
				      unsigned long lazy_max)
{
	emit_object(sink, VMAP_FREE, addr);
}

static void on_percpu_alloc_percpu(void *sink, unsigned long site, bool reserved, bool atomic,
				   size_t size, size_t align, void *base, int offset,
				   void __percpu *ptr, size_t given, gfp_t gfp)
{
	emit_alloc(sink, PERCPU_ALLOC, base + offset, size * num_possible_cpus(), site, gfp);
}

static void on_percpu_free_percpu(void *sink, void *base, int offset, void __percpu *ptr)
{
	emit_object(sink, PERCPU_FREE, base + offset);
}

/* Neither kfree_rcu() nor a bulk call passes a tracepoint. */
static void on_untraced_call(unsigned long ip, unsigned long parent, struct ftrace_ops *ops,
			     struct ftrace_regs *regs)
{
	/* kvfree_call_rcu(head, object), or kmem_cache_free_bulk(cache, count, objects). */
	unsigned long second = ftrace_regs_get_argument(regs, 1);
	void **objects = (void **)ftrace_regs_get_argument(regs, 2);

	if (rdmastress_is_hook_of(ip, kvfree_call_rcu)) {
		emit_object(ops->private, SLAB_FREE, second);
	} else if (rdmastress_is_hook_of(ip, kmem_cache_free_bulk)) {
		while (second--)
			emit_object(ops->private, SLAB_FREE, *objects++);
	} else if (rdmastress_in_module_area(parent)) {
		emit_alloc(ops->private, BULK_CALL, 0, 0, parent, 0);
	}
}

#define BULK_ARGUMENTS 5

/* Only the calls of modules are followed to their return. */
static int on_bulk_entry(struct kretprobe_instance *instance, struct pt_regs *regs)
{
	unsigned long *arguments = (unsigned long *)instance->data;
	unsigned long site = rdmastress_probed_caller(regs);

	for (int i = 0; i < BULK_ARGUMENTS; i++)
		arguments[i] = regs_get_kernel_argument(regs, i);
	return site && !rdmastress_in_module_area(site);
}

static const struct rdmastress_sink *bulk_sink(struct kretprobe_instance *instance)
{
	return container_of(get_kretprobe(instance), struct bulk_hook, probe)->sink;
}

/* kmem_cache_alloc_bulk(cache, gfp, count, objects) gives all of them or none. */
static int on_slab_bulk_return(struct kretprobe_instance *instance, struct pt_regs *regs)
{
	const unsigned long *arguments = (unsigned long *)instance->data;
	void **objects = (void **)arguments[3];
	unsigned long site = instruction_pointer(regs);

	if (!rdmastress_in_module_area(site))
		return 0;
	/* The result is a bool or, in older kernels, a count. The bits above it are undefined. */
	if (!(regs_return_value(regs) &
	      GENMASK(BITS_PER_TYPE(kmem_cache_alloc_bulk_noprof(NULL, 0, 0, NULL)) - 1, 0)))
		return 0;
	for (size_t i = 0; i < arguments[2]; i++)
		emit_alloc(bulk_sink(instance), SLAB_ALLOC, objects[i],
			   kmem_cache_size((struct kmem_cache *)arguments[0]), site,
			   (__force gfp_t)arguments[1]);
	return 0;
}

/* alloc_pages_bulk(gfp, node, nodes, count, pages) fills as many as it can. */
static int on_pages_bulk_return(struct kretprobe_instance *instance, struct pt_regs *regs)
{
	const unsigned long *arguments = (unsigned long *)instance->data;
	struct page **pages = (struct page **)arguments[4];
	unsigned long site = instruction_pointer(regs);

	if (!rdmastress_in_module_area(site))
		return 0;
	for (int i = 0; i < (int)arguments[3]; i++)
		if (pages[i])
			emit_alloc(bulk_sink(instance), PAGE_ALLOC, page_to_pfn(pages[i]), PAGE_SIZE,
				   site, (__force gfp_t)arguments[0]);
	return 0;
}

#define emit_dma(sink, kind, dev, addr, size) \
	emit_alloc(sink, DMA_##kind, addr, size, (unsigned long)(dev), 0)

static void on_dma_alloc(void *sink, struct device *dev, void *cpu, dma_addr_t addr, size_t size,
			 enum dma_data_direction dir, gfp_t gfp, unsigned long attrs)
{
	emit_dma(sink, ALLOC, dev, cpu ? addr : DMA_MAPPING_ERROR, size);
}

static void on_dma_free(void *sink, struct device *dev, void *cpu, dma_addr_t addr, size_t size,
			enum dma_data_direction dir, unsigned long attrs)
{
	emit_dma(sink, RELEASE, dev, cpu ? addr : DMA_MAPPING_ERROR, 0);
}

#define on_dma_alloc_pages on_dma_alloc
#define on_dma_free_pages on_dma_free

static void on_dma_alloc_sgt(void *sink, struct device *dev, struct sg_table *sgt, size_t size,
			     enum dma_data_direction dir, gfp_t gfp, unsigned long attrs)
{
	emit_dma(sink, ALLOC, dev, sg_dma_address(sgt->sgl), size);
}

static void on_dma_free_sgt(void *sink, struct device *dev, struct sg_table *sgt, size_t size,
			    enum dma_data_direction dir)
{
	emit_dma(sink, RELEASE, dev, sg_dma_address(sgt->sgl), 0);
}

static void on_dma_map_phys(void *sink, struct device *dev, phys_addr_t phys, dma_addr_t addr,
			    size_t size, enum dma_data_direction dir, unsigned long attrs)
{
	emit_dma(sink, MAP, dev, addr, size);
}

static void on_dma_unmap_phys(void *sink, struct device *dev, dma_addr_t addr, size_t size,
			      enum dma_data_direction dir, unsigned long attrs)
{
	emit_dma(sink, RELEASE, dev, addr, size);
}

/* A list is one mapping, known by its first address. */
static void on_dma_map_sg(void *sink, struct device *dev, struct scatterlist *list, int given,
			  int mapped, enum dma_data_direction dir, unsigned long attrs)
{
	struct scatterlist *sg;
	size_t size = 0;
	int i;

	for_each_sg(list, sg, mapped, i)
		size += sg_dma_len(sg);
	emit_dma(sink, MAP, dev, sg_dma_address(list), size);
}

static void on_dma_unmap_sg(void *sink, struct device *dev, struct scatterlist *list, int given,
			    enum dma_data_direction dir, unsigned long attrs)
{
	emit_dma(sink, RELEASE, dev, given ? sg_dma_address(list) : DMA_MAPPING_ERROR, 0);
}

static void on_workqueue_queue_work(void *sink, int cpu, struct pool_workqueue *pwq,
				    struct work_struct *work)
{
	emit_alloc(sink, DEFERRED_QUEUE, work, 0, (unsigned long)work->func, 0);
}

static void on_workqueue_execute_start(void *sink, struct work_struct *work)
{
	emit_object(sink, DEFERRED_START, work);
}

static void on_workqueue_execute_end(void *sink, struct work_struct *work, work_func_t function)
{
	emit_object(sink, DEFERRED_END, work);
}

/* The timer of a delayed work item only queues that, so the item's function is given. */
static void on_timer_start(void *sink, struct timer_list *timer, unsigned long expiry)
{
	void *function = timer->function;

	if (function == delayed_work_timer_fn)
		function = container_of(timer, struct delayed_work, timer)->work.func;
	else if (function == kthread_delayed_work_timer_fn)
		function = container_of(timer, struct kthread_delayed_work, timer)->work.func;
	emit_alloc(sink, DEFERRED_QUEUE, timer, expiry, (unsigned long)function, 0);
}

static void on_timer_cancel(void *sink, struct timer_list *timer)
{
	emit_object(sink, DEFERRED_CANCEL, timer);
}

static void on_timer_expire_entry(void *sink, struct timer_list *timer, unsigned long clock)
{
	emit_object(sink, DEFERRED_START, timer);
}

static void on_timer_expire_exit(void *sink, struct timer_list *timer)
{
	emit_object(sink, DEFERRED_END, timer);
}

static void on_error_report_end(void *sink, enum error_detector detector, unsigned long id)
{
	emit_alloc(sink, WARNING, 0, 0, id, 0);
}

static void on_console(void *sink, const char *text, size_t length)
{
	emit_alloc(sink, MESSAGE, text, length, 0, 0);
}

static int on_die(struct notifier_block *block, unsigned long reason, void *data)
{
	struct rdmastress_attachment *attachment =
		container_of(block, struct rdmastress_attachment, oops);
	const struct die_args *args = data;

	if (reason == DIE_OOPS)
		emit_alloc(attachment->sink, OOPS, 0, 0, instruction_pointer(args->regs), 0);
	return NOTIFY_DONE;
}

/* The sizeof makes the compiler check the probe's type, and generates no code. */
#define PROBE(name) \
	{ #name, (void *)on_##name + 0 * sizeof((check_trace_callback_type_##name(on_##name), 0)) }

/* Frees and ends are attached first, so that none is missed for something that was seen. */
static const struct probe *const probes[] = {
	[RDMASTRESS_HOOKS_MEMORY] = (const struct probe[]) {
		PROBE(kfree), PROBE(kmem_cache_free), PROBE(mm_page_free),
		PROBE(free_vmap_area_noflush), PROBE(percpu_free_percpu),
		PROBE(kmalloc), PROBE(kmem_cache_alloc), PROBE(mm_page_alloc),
		PROBE(alloc_vmap_area), PROBE(percpu_alloc_percpu), {}
	},
	[RDMASTRESS_HOOKS_BULK] = (const struct probe[]) { {} },
	[RDMASTRESS_HOOKS_DMA] = (const struct probe[]) {
		PROBE(dma_free), PROBE(dma_free_pages), PROBE(dma_free_sgt),
		PROBE(dma_unmap_phys), PROBE(dma_unmap_sg),
		PROBE(dma_alloc), PROBE(dma_alloc_pages), PROBE(dma_alloc_sgt),
		PROBE(dma_map_phys), PROBE(dma_map_sg), {}
	},
	[RDMASTRESS_HOOKS_DEFERRED] = (const struct probe[]) {
		PROBE(workqueue_execute_end), PROBE(timer_expire_exit),
		PROBE(workqueue_execute_start), PROBE(timer_expire_entry),
		PROBE(timer_cancel), PROBE(workqueue_queue_work), PROBE(timer_start), {}
	},
	[RDMASTRESS_HOOKS_TIMERS] = (const struct probe[]) {
		PROBE(timer_cancel), PROBE(timer_start), {}
	},
	[RDMASTRESS_HOOKS_WARNINGS] = (const struct probe[]) {
		PROBE(error_report_end), PROBE(console), {}
	},
};

/* Unlike a kprobe, this cannot miss a call from an interrupt that comes during another. */
static int hook_untraced_calls(struct rdmastress_attachment *attachment)
{
	unsigned long functions[] = {
		(unsigned long)kvfree_call_rcu,
		(unsigned long)kmem_cache_free_bulk,
		(unsigned long)kmem_cache_alloc_bulk_noprof,
		(unsigned long)alloc_pages_bulk_noprof,
	};
	struct ftrace_ops *ops = &attachment->untraced;
	int err;

	ops->func = on_untraced_call;
	ops->flags = FTRACE_OPS_FL_PERMANENT;
	ops->private = (void *)attachment->sink;

	err = ftrace_set_filter_ips(ops, functions, ARRAY_SIZE(functions), 0, 0) ?:
	      register_ftrace_function(ops);
	if (err) {
		ftrace_free_filter(ops);
		ops->func = NULL;
	}
	return err;
}

static int hook_bulk_return(struct bulk_hook *hook, const struct rdmastress_sink *sink,
			    const char *symbol, kretprobe_handler_t handler)
{
	int err;

	hook->sink = sink;
	hook->probe.kp.symbol_name = symbol;
	hook->probe.entry_handler = on_bulk_entry;
	hook->probe.handler = handler;
	hook->probe.data_size = BULK_ARGUMENTS * sizeof(unsigned long);

	err = register_kretprobe(&hook->probe);
	if (err)
		hook->sink = NULL;
	return err;
}

/* On failure, @missing names the hook that could not be attached. */
struct rdmastress_attachment *rdmastress_attach(enum rdmastress_hooks hooks,
						const struct rdmastress_sink *sink,
						const char **missing)
{
	struct rdmastress_attachment *attachment = kzalloc(sizeof(*attachment), GFP_KERNEL);
	const struct probe *probe;
	int err = 0;

	if (!attachment)
		return ERR_PTR(-ENOMEM);
	attachment->sink = sink;
	attachment->probes = probes[hooks];

	if (hooks == RDMASTRESS_HOOKS_MEMORY) {
		*missing = "ftrace";
		err = hook_untraced_calls(attachment);
	} else if (hooks == RDMASTRESS_HOOKS_BULK) {
		*missing = "the bulk allocators";
		err = hook_bulk_return(&attachment->bulk[0], sink, "kmem_cache_alloc_bulk_noprof",
				       on_slab_bulk_return) ?:
		      hook_bulk_return(&attachment->bulk[1], sink, "alloc_pages_bulk_noprof",
				       on_pages_bulk_return);
	} else if (hooks == RDMASTRESS_HOOKS_WARNINGS) {
		attachment->oops.notifier_call = on_die;
		err = register_die_notifier(&attachment->oops);
	}

	for (probe = attachment->probes; !err && probe->name; probe++) {
		struct tracepoint *tracepoint = rdmastress_find_tracepoint(probe->name);

		*missing = probe->name;
		err = tracepoint ?
		      tracepoint_probe_register(tracepoint, probe->function, (void *)sink) :
		      -ENOENT;
		attachment->attached += !err;
	}

	if (err) {
		rdmastress_detach(attachment);
		return ERR_PTR(err);
	}
	return attachment;
}

/* Returns when no probe can still be using the sink. */
void rdmastress_detach(struct rdmastress_attachment *attachment)
{
	while (attachment->attached--) {
		const struct probe *probe = &attachment->probes[attachment->attached];

		tracepoint_probe_unregister(rdmastress_find_tracepoint(probe->name),
					    probe->function, (void *)attachment->sink);
	}
	if (attachment->untraced.func) {
		unregister_ftrace_function(&attachment->untraced);
		ftrace_free_filter(&attachment->untraced);
	}
	for (int i = 0; i < ARRAY_SIZE(attachment->bulk); i++)
		if (attachment->bulk[i].sink)
			unregister_kretprobe(&attachment->bulk[i].probe);
	if (attachment->oops.notifier_call)
		unregister_die_notifier(&attachment->oops);
	tracepoint_synchronize_unregister();
	kfree(attachment);
}
