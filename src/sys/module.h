/* SPDX-License-Identifier: GPL-2.0 */
/* The loading and unloading of other modules. */

#ifndef RDMASTRESS_MODULE_H
#define RDMASTRESS_MODULE_H

#include <linux/notifier.h>

struct rdmastress_module_notifier {
	struct notifier_block block;
	/* @state is an enum module_state, and @module the address of a struct module. */
	void (*deliver)(const struct rdmastress_module_notifier *notifier, unsigned int state,
			unsigned long module);
};

unsigned long rdmastress_this_module(void);
int rdmastress_register_module_notifier(struct rdmastress_module_notifier *notifier);
void rdmastress_unregister_module_notifier(struct rdmastress_module_notifier *notifier);

#endif
