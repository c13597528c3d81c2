/* SPDX-License-Identifier: GPL-2.0 */
/* Hooks at the start of functions that are known by name. */

#ifndef RDMASTRESS_ENTRY_H
#define RDMASTRESS_ENTRY_H

#include "driver.h"

struct rdmastress_entry_hook;

int rdmastress_find_function(const char *symbol, unsigned long *address);
bool rdmastress_can_hook(unsigned long function);
struct rdmastress_entry_hook *rdmastress_hook_entries(unsigned long *addresses,
						      unsigned int count,
						      const struct rdmastress_call_sink *sink);
void rdmastress_unhook_entries(struct rdmastress_entry_hook *hook);

#ifndef __BINDGEN__
#include <linux/ftrace.h>

struct rdmastress_entry_hook *hook_functions(unsigned long *addresses, unsigned int count,
					     ftrace_func_t handler, unsigned long flags,
					     const void *sink);
#endif

#endif
