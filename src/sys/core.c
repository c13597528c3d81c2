// SPDX-License-Identifier: GPL-2.0

#include <linux/fs.h>
#include <linux/inetdevice.h>
#include <linux/kthread.h>
#include <linux/memory_hotplug.h>
#include <linux/module.h>
#include <linux/netdevice.h>
#include <linux/nsproxy.h>
#include <linux/utsname.h>
#include <net/addrconf.h>

#include "core.h"

/* Loading sets the "test" taint. The module! macro has no key for this. */
MODULE_INFO(test, "Y");

static int thread_main(void *data)
{
	rdmastress_thread_main(data);
	module_put_and_kthread_exit(0);
}

/* A thread pins the module until it returns, and for good if it dies. */
struct task_struct *rdmastress_thread_start(void *data, const char *name)
{
	struct task_struct *task = kthread_create(thread_main, data, "%s", name);

	if (IS_ERR(task))
		return task;

	__module_get(THIS_MODULE);
	wake_up_process(get_task_struct(task));
	return task;
}

bool rdmastress_task_is_exiting(const struct task_struct *task)
{
	return READ_ONCE(task->flags) & PF_EXITING;
}

bool rdmastress_task_is_running(const struct task_struct *task)
{
	return task_is_running(task);
}

void rdmastress_give_way(void)
{
	cond_resched_tasks_rcu_qs();
}

unsigned long rdmastress_pending_signals(void)
{
	return (READ_ONCE(current->pending.signal.sig[0]) |
		READ_ONCE(current->signal->shared_pending.signal.sig[0])) &
	       ~current->blocked.sig[0];
}

void rdmastress_init_completion(struct completion *completion)
{
	init_completion(completion);
}

bool rdmastress_can_inject_faults(void)
{
	return IS_ENABLED(CONFIG_FAILSLAB) || IS_ENABLED(CONFIG_FAIL_PAGE_ALLOC);
}

unsigned int rdmastress_swap_fail_nth(unsigned int nth)
{
#ifdef CONFIG_FAULT_INJECTION
	return xchg(&current->fail_nth, nth);
#else
	return nth;
#endif
}

void rdmastress_pin_module(void)
{
	__module_get(THIS_MODULE);
}

/* The VFS drops the reference after the last call. misc_open() serialises the callers. */
int rdmastress_own_file(struct file *file)
{
	static struct file_operations owned;

	if (file->f_op->owner)
		return 0;
	if (!try_module_get(THIS_MODULE))
		return -ENODEV;
	if (!owned.owner) {
		owned = *file->f_op;
		owned.owner = THIS_MODULE;
	}
	file->f_op = &owned;
	return 0;
}

const char *rdmastress_kernel_release(void)
{
	return init_utsname()->release;
}

ssize_t rdmastress_read_file(const char *path, u8 *buffer, size_t size)
{
	struct file *file;
	loff_t start = 0;
	ssize_t result;

	/* A task that closes its files as it exits has no root directory. */
	if (!current->fs)
		return -ENOENT;

	file = filp_open(path, O_RDONLY | O_NONBLOCK, 0);
	if (IS_ERR(file))
		return PTR_ERR(file);
	result = kernel_read(file, buffer, size, &start);
	filp_close(file, NULL);
	return result;
}

bool rdmastress_pfn_has_type(unsigned long pfn)
{
	const struct page *page = pfn_to_online_page(pfn);

	return page && page_has_type(page);
}

struct net *rdmastress_get_current_net(void)
{
	/* A task that closes its files as it exits has left its namespaces. */
	return get_net(current->nsproxy ? current->nsproxy->net_ns : &init_net);
}

void rdmastress_put_net(struct net *net)
{
	put_net(net);
}

void rdmastress_for_each_address(struct net *net, rdmastress_address_fn fn, void *data)
{
	const struct inet6_ifaddr *ifa6;
	const struct in_ifaddr *ifa;
	struct net_device *netdev;

	guard(rcu)();
	for_each_netdev_rcu(net, netdev) {
		struct inet6_dev *in6 = __in6_dev_get(netdev);
		struct in_device *in = __in_dev_get_rcu(netdev);

		if (in) {
			in_dev_for_each_ifa_rcu(ifa, in)
				fn(data, netdev->ifindex, (const u8 *)&ifa->ifa_local,
				   sizeof(ifa->ifa_local));
		}
		if (in6) {
			list_for_each_entry_rcu(ifa6, &in6->addr_list, if_list)
				fn(data, netdev->ifindex, ifa6->addr.s6_addr,
				   sizeof(ifa6->addr));
		}
	}
}

void rdmastress_dev_put(struct net_device *netdev)
{
	dev_put(netdev);
}
