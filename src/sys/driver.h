/* SPDX-License-Identifier: GPL-2.0 */
/* Ways into a driver that do not make this module depend on it. */

#ifndef RDMASTRESS_DRIVER_H
#define RDMASTRESS_DRIVER_H

#include <linux/types.h>

#define RDMASTRESS_CALL_ARGUMENTS 8

struct file;
struct ib_device;

struct rdmastress_call {
	/* As given to rdmastress_hook_return(). */
	size_t function;
	const unsigned long *arguments;
	unsigned long result;
	unsigned long site;
};

struct rdmastress_call_sink {
	void (*deliver)(const struct rdmastress_call_sink *sink,
			const struct rdmastress_call *call);
	/* Asked by a return hook as a call begins. If false, its return costs nothing. */
	bool (*wants)(const struct rdmastress_call_sink *sink, size_t function,
		      unsigned long site);
	/* If set, told by a return hook of each call that it will deliver, as that begins. */
	void (*enter)(const struct rdmastress_call_sink *sink, const struct rdmastress_call *call);
};

struct rdmastress_return_hook;

struct rdmastress_return_hook *rdmastress_hook_return(const char *symbol, unsigned long address,
						      size_t function, int most_active,
						      const struct rdmastress_call_sink *sink);
unsigned long rdmastress_return_hook_missed(const struct rdmastress_return_hook *hook);
void rdmastress_unhook_return(struct rdmastress_return_hook *hook);
void rdmastress_canary(void);

bool rdmastress_peek(void *to, unsigned long from, size_t size);
unsigned long rdmastress_page_address(unsigned long first, unsigned long index);

struct file *rdmastress_sysfs_open(const char *name);
size_t rdmastress_file_size(const struct file *file);
ssize_t rdmastress_file_read(struct file *file, void *to, size_t size, loff_t offset);
void rdmastress_file_close(struct file *file);

bool rdmastress_parent_is_pci(const struct ib_device *device);
int rdmastress_mlx5_read_register(const struct ib_device *device, u16 id, void *data, int size);

#endif
