// SPDX-License-Identifier: GPL-2.0

#include <linux/ftrace.h>
#include <linux/kprobes.h>
#include <linux/slab.h>

#include "entry.h"

struct rdmastress_entry_hook {
	struct ftrace_ops ops;
};

/*
 * Finds where a hook on "module:function" goes. kallsyms exports no look-up by
 * name, but a kprobe does one even if it is never armed.
 */
int rdmastress_find_function(const char *symbol, unsigned long *address)
{
	struct kprobe probe = { .symbol_name = symbol, .flags = KPROBE_FLAG_DISABLED };
	int err = register_kprobe(&probe);

	if (err)
		return err;
	*address = (unsigned long)probe.addr;
	unregister_kprobe(&probe);
	return 0;
}

/*
 * ftrace_location() is not exported. But taking a function out of an empty
 * filter fails with ENOENT if it could be hooked, and with EINVAL if not.
 */
bool rdmastress_can_hook(unsigned long function)
{
	struct ftrace_ops ops = {};
	int err = ftrace_set_filter_ip(&ops, function, 1, 0);

	ftrace_free_filter(&ops);
	return err != -EINVAL;
}

static void on_entry(unsigned long ip, unsigned long parent, struct ftrace_ops *ops,
		     struct ftrace_regs *regs)
{
	const struct rdmastress_call_sink *sink = ops->private;
	const unsigned long arguments[RDMASTRESS_CALL_ARGUMENTS] = {
		ftrace_regs_get_argument(regs, 0), ftrace_regs_get_argument(regs, 1),
		ftrace_regs_get_argument(regs, 2), ftrace_regs_get_argument(regs, 3),
		ftrace_regs_get_argument(regs, 4),
	};
	const struct rdmastress_call call = {
		.function = ip,
		.arguments = arguments,
		.site = parent,
	};

	sink->deliver(sink, &call);
}

struct rdmastress_entry_hook *hook_functions(unsigned long *addresses, unsigned int count,
					     ftrace_func_t handler, unsigned long flags,
					     const void *sink)
{
	struct rdmastress_entry_hook *hook = kzalloc(sizeof(*hook), GFP_KERNEL);
	int err;

	if (!hook)
		return ERR_PTR(-ENOMEM);
	hook->ops.func = handler;
	hook->ops.flags = FTRACE_OPS_FL_DYNAMIC | FTRACE_OPS_FL_PERMANENT | flags;
	hook->ops.private = (void *)sink;

	err = ftrace_set_filter_ips(&hook->ops, addresses, count, 0, 0) ?:
	      register_ftrace_function(&hook->ops);
	if (err) {
		ftrace_free_filter(&hook->ops);
		kfree(hook);
		return ERR_PTR(err);
	}
	return hook;
}

/* A call is delivered with five arguments, and the address of the hook as its function. */
struct rdmastress_entry_hook *rdmastress_hook_entries(unsigned long *addresses,
						      unsigned int count,
						      const struct rdmastress_call_sink *sink)
{
	return hook_functions(addresses, count, on_entry, 0, sink);
}

/*
 * Returns when no task is in a handler or in a stub of inject.c, nor on its way
 * to one. For a dynamic ftrace_ops the kernel waits for Tasks RCU, and nothing
 * sleeps between the hook and the stub's return.
 */
void rdmastress_unhook_entries(struct rdmastress_entry_hook *hook)
{
	unregister_ftrace_function(&hook->ops);
	ftrace_free_filter(&hook->ops);
	kfree(hook);
}
