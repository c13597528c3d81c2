// SPDX-License-Identifier: GPL-2.0

#include <linux/file.h>
#include <linux/fs.h>
#include <linux/kprobes.h>
#include <linux/memory_hotplug.h>
#include <linux/mlx5/driver.h>
#include <linux/mount.h>
#include <linux/pci.h>
#include <linux/uaccess.h>
#include <rdma/ib_verbs.h>

#include "driver.h"
#include "trace.h"

struct rdmastress_return_hook {
	struct kretprobe probe;
	const struct rdmastress_call_sink *sink;
	size_t function;
};

static int on_entry(struct kretprobe_instance *instance, struct pt_regs *regs)
{
	struct rdmastress_return_hook *hook =
		container_of(get_kretprobe(instance), typeof(*hook), probe);
	unsigned long *arguments = (unsigned long *)instance->data;
	unsigned long site = rdmastress_probed_caller(regs);

	if (site && !hook->sink->wants(hook->sink, hook->function, site))
		return 1;
	for (int i = 0; i < RDMASTRESS_CALL_ARGUMENTS; i++)
		arguments[i] = regs_get_kernel_argument(regs, i);
	if (hook->sink->enter) {
		const struct rdmastress_call call = {
			.function = hook->function,
			.arguments = arguments,
		};

		hook->sink->enter(hook->sink, &call);
	}
	return 0;
}

static int on_return(struct kretprobe_instance *instance, struct pt_regs *regs)
{
	struct rdmastress_return_hook *hook =
		container_of(get_kretprobe(instance), typeof(*hook), probe);
	const struct rdmastress_call call = {
		.function = hook->function,
		.arguments = (unsigned long *)instance->data,
		.result = regs_return_value(regs),
		.site = instruction_pointer(regs),
	};

	hook->sink->deliver(hook->sink, &call);
	return 0;
}

/* @symbol is "module:function", and must outlive the hook. It is used if @address is 0. */
struct rdmastress_return_hook *rdmastress_hook_return(const char *symbol, unsigned long address,
						      size_t function, int most_active,
						      const struct rdmastress_call_sink *sink)
{
	struct rdmastress_return_hook *hook = kzalloc(sizeof(*hook), GFP_KERNEL);
	int err;

	if (!hook)
		return ERR_PTR(-ENOMEM);
	hook->sink = sink;
	hook->function = function;
	hook->probe.kp.symbol_name = address ? NULL : symbol;
	hook->probe.kp.addr = (kprobe_opcode_t *)address;
	hook->probe.entry_handler = on_entry;
	hook->probe.handler = on_return;
	hook->probe.data_size = RDMASTRESS_CALL_ARGUMENTS * sizeof(unsigned long);
	hook->probe.maxactive = most_active;

	err = register_kretprobe(&hook->probe);
	if (err) {
		kfree(hook);
		return ERR_PTR(err);
	}
	return hook;
}

unsigned long rdmastress_return_hook_missed(const struct rdmastress_return_hook *hook)
{
	return READ_ONCE(hook->probe.nmissed) + READ_ONCE(hook->probe.kp.nmissed);
}

/* Returns when no handler can still be using the sink. */
void rdmastress_unhook_return(struct rdmastress_return_hook *hook)
{
	unregister_kretprobe(&hook->probe);
	kfree(hook);
}

/* Something to hook and then call, to learn whether hooks fire. */
noinline void rdmastress_canary(void)
{
	barrier();
}

bool rdmastress_peek(void *to, unsigned long from, size_t size)
{
	return !copy_from_kernel_nofault(to, (const void *)from, size);
}

/* Returns 0 unless that is a page of RAM. With a vmemmap, @first may be any number. */
unsigned long rdmastress_page_address(unsigned long first, unsigned long index)
{
	struct page *page = (struct page *)first + index;

	if (!IS_ENABLED(CONFIG_SPARSEMEM_VMEMMAP) || pfn_to_online_page(page_to_pfn(page)) != page)
		return 0;
	return (unsigned long)page_address(page);
}

/* Through a private mount, since a kernel thread need not see one at /sys. */
struct file *rdmastress_sysfs_open(const char *name)
{
	struct file_system_type *sysfs = get_fs_type("sysfs");
	struct vfsmount *mount;
	struct file *file;

	if (!sysfs)
		return ERR_PTR(-ENODEV);
	mount = vfs_kern_mount(sysfs, SB_KERNMOUNT, sysfs->name, NULL);
	if (IS_ERR(mount))
		return ERR_CAST(mount);
	file = file_open_root_mnt(mount, name, O_RDONLY, 0);
	mntput(mount);
	return file;
}

size_t rdmastress_file_size(const struct file *file)
{
	return i_size_read(file_inode(file));
}

ssize_t rdmastress_file_read(struct file *file, void *to, size_t size, loff_t offset)
{
	return kernel_read(file, to, size, &offset);
}

void rdmastress_file_close(struct file *file)
{
	fput(file);
}

bool rdmastress_parent_is_pci(const struct ib_device *device)
{
	return device->dev.parent && dev_is_pci(device->dev.parent);
}

int rdmastress_mlx5_read_register(const struct ib_device *device, u16 id, void *data, int size)
{
	struct device *parent = device->dev.parent;
	typeof(&mlx5_access_reg) access;
	int err;

	/* mlx5_core keeps the mlx5_core_dev of a PCI function as its driver data. */
	if (!rdmastress_parent_is_pci(device) || strcmp(dev_driver_string(parent), "mlx5_core"))
		return -EOPNOTSUPP;
	access = symbol_get(mlx5_access_reg);
	if (!access)
		return -ENOENT;
	err = access(dev_get_drvdata(parent), data, size, data, size, id, 0, false, false);
	symbol_put(mlx5_access_reg);
	return err;
}
