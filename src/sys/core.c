// SPDX-License-Identifier: GPL-2.0

#include <linux/delay.h>
#include <linux/fs.h>
#include <linux/inetdevice.h>
#include <linux/kthread.h>
#include <linux/memory_hotplug.h>
#include <linux/module.h>
#include <linux/netdevice.h>
#include <linux/nsproxy.h>
#include <linux/sched/signal.h>
#include <linux/suspend.h>
#include <linux/tracepoint.h>
#include <linux/utsname.h>
#include <net/addrconf.h>
#include <trace/events/signal.h>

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

void rdmastress_sleep_freezable(unsigned int millis)
{
	__set_current_state(TASK_IDLE | TASK_FREEZABLE);
	schedule_timeout(msecs_to_jiffies(millis));
}

/* The slack is that of fsleep(). */
void rdmastress_nap(unsigned int micros)
{
	usleep_range_idle(micros, micros + micros / 4);
}

void rdmastress_init_completion(struct completion *completion)
{
	init_completion(completion);
}

struct search {
	const char *name;
	struct tracepoint *found;
};

static void match(struct tracepoint *tracepoint, void *data)
{
	struct search *search = data;

	if (!strcmp(tracepoint->name, search->name))
		search->found = tracepoint;
}

/* Most of the tracepoints are not exported. */
struct tracepoint *rdmastress_find_tracepoint(const char *name)
{
	struct search search = { .name = name };

	for_each_kernel_tracepoint(match, &search);
	return search.found;
}

/* A task that has died of a signal counts as having SIGKILL pending. */
unsigned long rdmastress_pending_signals(const struct task_struct *task)
{
	if (READ_ONCE(task->flags) & PF_SIGNALED)
		return sigmask(SIGKILL);

	return (READ_ONCE(task->pending.signal.sig[0]) |
		READ_ONCE(task->signal->shared_pending.signal.sig[0])) &
	       ~READ_ONCE(task->blocked.sig[0]);
}

bool rdmastress_must_trap(void)
{
	return READ_ONCE(current->jobctl) & (JOBCTL_PENDING_MASK | JOBCTL_TRAP_FREEZE);
}

/* The sender holds the siglock of @task, so the probes of one process do not race. */
static void on_signal_generate(void *data, int sig, struct kernel_siginfo *info,
			       struct task_struct *task, int group, int result)
{
	struct rdmastress_signal_probe *probe = data;

	if (task->signal != probe->task->signal || sig < 1 || sig > BITS_PER_LONG)
		return;
	if (task->sighand->action[sig - 1].sa.sa_handler != SIG_IGN)
		WRITE_ONCE(probe->signals, probe->signals | sigmask(sig));
}

int rdmastress_attach_signal_probe(struct rdmastress_signal_probe *probe)
{
	check_trace_callback_type_signal_generate(on_signal_generate);

	probe->task = current;
	probe->tracepoint = rdmastress_find_tracepoint("signal_generate");
	if (!probe->tracepoint)
		return -ENOENT;
	return tracepoint_probe_register(probe->tracepoint, on_signal_generate, probe);
}

unsigned long rdmastress_probed_signals(const struct rdmastress_signal_probe *probe)
{
	return READ_ONCE(probe->signals);
}

void rdmastress_detach_signal_probe(struct rdmastress_signal_probe *probe)
{
	tracepoint_probe_unregister(probe->tracepoint, on_signal_generate, probe);
	tracepoint_synchronize_unregister();
}

/* The PM core serialises the calls of the notifier, which alone writes these. */
static bool suspending;
static unsigned int suspend_sequence;

static int on_pm_event(struct notifier_block *block, unsigned long event, void *unused)
{
	WRITE_ONCE(suspend_sequence, suspend_sequence + 1);
	WRITE_ONCE(suspending, event == PM_SUSPEND_PREPARE || event == PM_HIBERNATION_PREPARE ||
			       event == PM_RESTORE_PREPARE);
	return NOTIFY_OK;
}

static struct notifier_block pm_notifier = { .notifier_call = on_pm_event };

int rdmastress_register_pm_notifier(void)
{
	return register_pm_notifier(&pm_notifier);
}

void rdmastress_unregister_pm_notifier(void)
{
	unregister_pm_notifier(&pm_notifier);
}

bool rdmastress_is_suspending(void)
{
	return READ_ONCE(suspending);
}

unsigned int rdmastress_suspend_sequence(void)
{
	return READ_ONCE(suspend_sequence);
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
