/* SPDX-License-Identifier: GPL-2.0 */
/* Macros and inline functions of the core kernel, as functions for Rust. */

#ifndef RDMASTRESS_CORE_H
#define RDMASTRESS_CORE_H

#include <linux/types.h>

struct completion;
struct file;
struct task_struct;
struct tracepoint;

/* Implemented in Rust: the body of every thread. */
void rdmastress_thread_main(void *data);

struct pid;

/* A process and its descendants, and the members of @group unless that is NULL. */
struct rdmastress_processes {
	struct pid *root;
	struct pid *group;
};

bool rdmastress_get_processes(struct rdmastress_processes *processes, pid_t pid);
void rdmastress_put_processes(const struct rdmastress_processes *processes);
bool rdmastress_in_processes(const struct rdmastress_processes *processes);

struct task_struct *rdmastress_thread_start(void *data, const char *name);
bool rdmastress_in_own_thread(void);
bool rdmastress_task_is_exiting(const struct task_struct *task);
bool rdmastress_task_is_running(const struct task_struct *task);
bool rdmastress_locked_memory(pid_t pid, u64 *pinned_pages, u64 *limit);
void rdmastress_cond_resched(void);
void rdmastress_sleep_freezable(unsigned int millis);
void rdmastress_usleep_idle(unsigned int micros);
void rdmastress_init_completion(struct completion *completion);

struct tracepoint *rdmastress_find_tracepoint(const char *name);

/* Records the signals that are sent to the process of @task, even those that are dropped. */
struct rdmastress_signal_probe {
	struct tracepoint *tracepoint;
	const struct task_struct *task;
	unsigned long signals;
};

unsigned long rdmastress_pending_signals(const struct task_struct *task);
bool rdmastress_must_trap(void);
int rdmastress_attach_signal_probe(struct rdmastress_signal_probe *probe);
unsigned long rdmastress_probed_signals(const struct rdmastress_signal_probe *probe);
void rdmastress_detach_signal_probe(struct rdmastress_signal_probe *probe);

int rdmastress_register_pm_notifier(void);
void rdmastress_unregister_pm_notifier(void);
bool rdmastress_is_suspending(void);
unsigned int rdmastress_suspend_sequence(void);

void rdmastress_pin_module(void);
int rdmastress_own_file(struct file *file);
const char *rdmastress_kernel_release(void);
ssize_t rdmastress_read_file(const char *path, u8 *buffer, size_t size);
bool rdmastress_pfn_has_type(unsigned long pfn);

#endif
