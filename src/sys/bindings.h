/* SPDX-License-Identifier: GPL-2.0 */
/* The input of bindgen. */

#include <linux/in.h>
#include <linux/in6.h>
#include <rdma/ib_cache.h>
#include <rdma/ib_cm.h>
#include <rdma/ib_verbs.h>
#include <rdma/rdma_cm.h>
#include <rdma/restrack.h>
#include <rdma/rw.h>

#include "core.h"
#include "data.h"
#include "driver.h"
#include "entry.h"
#include "inject.h"
#include "module.h"
#include "net.h"
#include "rdma.h"
#include "trace.h"
#include "unwind.h"
