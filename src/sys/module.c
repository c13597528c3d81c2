// SPDX-License-Identifier: GPL-2.0

#include <linux/module.h>

#include "module.h"

unsigned long rdmastress_this_module(void)
{
	return (unsigned long)THIS_MODULE;
}

static int on_module_event(struct notifier_block *block, unsigned long state, void *module)
{
	const struct rdmastress_module_notifier *notifier =
		container_of(block, struct rdmastress_module_notifier, block);

	notifier->deliver(notifier, state, (unsigned long)module);
	return NOTIFY_OK;
}

int rdmastress_register_module_notifier(struct rdmastress_module_notifier *notifier)
{
	notifier->block.notifier_call = on_module_event;
	return register_module_notifier(&notifier->block);
}

/* Returns when no call can still be under way. */
void rdmastress_unregister_module_notifier(struct rdmastress_module_notifier *notifier)
{
	unregister_module_notifier(&notifier->block);
}
