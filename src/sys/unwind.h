/* SPDX-License-Identifier: GPL-2.0 */
/* A stack walk that is quick enough for every allocation on the machine. */

#ifndef RDMASTRESS_UNWIND_H
#define RDMASTRESS_UNWIND_H

#include <linux/types.h>

#define RDMASTRESS_FRAME_CACHE_BITS 14
#define RDMASTRESS_FRAME_CACHE_WAYS 4
#define RDMASTRESS_FRAME_CACHE_WORDS \
	((1 << RDMASTRESS_FRAME_CACHE_BITS) + RDMASTRESS_FRAME_CACHE_WAYS)
#define RDMASTRESS_MODULE_FRAMES 16

unsigned int rdmastress_module_frames(u64 *cache, unsigned long *frames, unsigned int max);

#endif
