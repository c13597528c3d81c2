// SPDX-License-Identifier: GPL-2.0

#include <linux/cred.h>
#include <linux/delay.h>
#include <linux/fs.h>
#include <linux/kthread.h>
#include <linux/memory_hotplug.h>
#include <linux/mm.h>
#include <linux/module.h>
#include <linux/pid_namespace.h>
#include <linux/sched/signal.h>
#include <linux/suspend.h>
#include <linux/tracepoint.h>
#include <linux/utsname.h>
#include <trace/events/signal.h>

#include "core.h"

/* Loading sets the "test" taint. The module! macro has no key for this. */
MODULE_INFO(test, "Y");

static int thread_main(void *data)
{
	rdmastress_thread_main(data);
	module_put_and_kthread_exit(0);
}

/*
 * Returns the task with a reference for the caller. The thread pins the module
 * until it returns, and permanently if it oopses.
 */
struct task_struct *rdmastress_thread_start(void *data, const char *name)
{
	struct task_struct *task = kthread_create(thread_main, data, "%s", name);

	if (IS_ERR(task))
		return task;

	__module_get(THIS_MODULE);
	wake_up_process(get_task_struct(task));
	return task;
}

bool rdmastress_in_own_thread(void)
{
	return in_task() && kthread_func(current) == thread_main;
}

/* @pid is in the caller's namespace. 0 stands for the caller, with its process group. */
bool rdmastress_get_processes(struct rdmastress_processes *processes, pid_t pid)
{
	struct task_struct *task;

	guard(rcu)();
	task = pid ? pid_task(find_vpid(pid), PIDTYPE_TGID) : current;
	if (!task || (task->flags & PF_KTHREAD))
		return false;
	processes->root = get_task_pid(task, PIDTYPE_TGID);
	if (!processes->root)
		return false;
	processes->group = pid ? NULL : get_task_pid(task, PIDTYPE_PGID);
	return true;
}

void rdmastress_put_processes(const struct rdmastress_processes *processes)
{
	put_pid(processes->root);
	put_pid(processes->group);
}

/* Tells whether the caller is one of @processes, and not an interrupt of one. */
bool rdmastress_in_processes(const struct rdmastress_processes *processes)
{
	struct task_struct *task = current;

	/* Kernel threads are in the process group that init starts in. */
	if (!in_task() || (task->flags & PF_KTHREAD))
		return false;
	guard(rcu)();
	if (processes->group && task_pgrp(task) == processes->group)
		return true;
	/* The parent of a task that has been released may be gone. */
	for (; task->pid && pid_alive(task); task = rcu_dereference(task->real_parent)) {
		if (task_tgid(task) == processes->root)
			return true;
	}
	return false;
}

bool rdmastress_task_is_exiting(const struct task_struct *task)
{
	return READ_ONCE(task->flags) & PF_EXITING;
}

bool rdmastress_task_is_running(const struct task_struct *task)
{
	return task_is_running(task);
}

/* @limit is in bytes, and is U64_MAX if the process may pin any amount. */
bool rdmastress_locked_memory(pid_t pid, u64 *pinned_pages, u64 *limit)
{
	struct task_struct *process, *thread;
	const struct cred *cred;
	bool found = false;

	guard(rcu)();
	process = pid_task(find_pid_ns(pid, &init_pid_ns), PIDTYPE_TGID);
	if (!process)
		return false;
	/* The first thread may have exited before the others. */
	for_each_thread(process, thread) {
		task_lock(thread);
		found = thread->mm;
		if (found)
			*pinned_pages = atomic64_read(&thread->mm->pinned_vm);
		task_unlock(thread);
		if (found)
			break;
	}
	if (!found)
		return false;

	cred = __task_cred(thread);
	*limit = task_rlimit(thread, RLIMIT_MEMLOCK);
	if (*limit == RLIM_INFINITY ||
	    (cred->user_ns == &init_user_ns && cap_raised(cred->cap_effective, CAP_IPC_LOCK)))
		*limit = U64_MAX;
	return true;
}

void rdmastress_cond_resched(void)
{
	cond_resched_tasks_rcu_qs();
}

void rdmastress_sleep_freezable(unsigned int millis)
{
	__set_current_state(TASK_IDLE | TASK_FREEZABLE);
	schedule_timeout(msecs_to_jiffies(millis));
}

/* The slack is that of fsleep(). */
void rdmastress_usleep_idle(unsigned int micros)
{
	usleep_range_idle(micros, micros + micros / 4);
}

void rdmastress_init_completion(struct completion *completion)
{
	init_completion(completion);
}

struct tracepoint_search {
	const char *name;
	struct tracepoint *found;
};

static void match_tracepoint(struct tracepoint *tracepoint, void *data)
{
	struct tracepoint_search *search = data;

	if (!strcmp(tracepoint->name, search->name))
		search->found = tracepoint;
}

/* Most tracepoints are not exported, so they are looked up by name. */
struct tracepoint *rdmastress_find_tracepoint(const char *name)
{
	struct tracepoint_search search = { .name = name };

	for_each_kernel_tracepoint(match_tracepoint, &search);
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

/* Whether a group stop, ptrace or the cgroup freezer waits for the caller. */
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

void rdmastress_pin_module(void)
{
	__module_get(THIS_MODULE);
}

/*
 * Gives @file operations that this module owns, so that the VFS drops the module
 * reference after ->release() has returned. misc_open() serialises the callers.
 */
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

/* Whether the page has a type, such as slab, page table or free in the buddy allocator. */
bool rdmastress_pfn_has_type(unsigned long pfn)
{
	const struct page *page = pfn_to_online_page(pfn);

	return page && page_has_type(page);
}
