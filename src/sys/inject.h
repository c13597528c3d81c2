/* SPDX-License-Identifier: GPL-2.0 */
/* Hooks that can make a request fail, by sending it to a stub as livepatch would. */

#ifndef RDMASTRESS_INJECT_H
#define RDMASTRESS_INJECT_H

#include "entry.h"

enum rdmastress_request {
	RDMASTRESS_REQUEST_MEMORY,
	RDMASTRESS_REQUEST_DMA,
	RDMASTRESS_REQUEST_COMMAND,
};

/*
 * @fails is asked about each request that is allowed to fail.
 *
 * @context:     as rdmastress_context() gives it
 * @interrupted: in a softirq, the same for the task under it; or else 0
 * @caller:      where the request returns to
 */
struct rdmastress_failure_sink {
	bool (*fails)(const struct rdmastress_failure_sink *sink, enum rdmastress_request request,
		      unsigned long context, unsigned long interrupted, unsigned long caller);
};

/* rdmastress_unhook_entries() removes either. */
struct rdmastress_entry_hook *
rdmastress_hook_allocators(const struct rdmastress_failure_sink *sink);
struct rdmastress_entry_hook *
rdmastress_hook_command(unsigned long function, const struct rdmastress_failure_sink *sink);

#endif
