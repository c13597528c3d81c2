// SPDX-License-Identifier: GPL-2.0
/*
 * The loop of "cycle" and nothing else, as a baseline.
 *
 *     echo cq|qp COUNT ROUNDS >/sys/module/plain/parameters/run
 */

#include <linux/module.h>
#include <rdma/ib_verbs.h>

#include "sizes.h"

static struct ib_device *device;

static void *create(struct ib_pd *pd, struct ib_cq *cq)
{
	struct ib_qp_init_attr qp = {
		.send_cq = cq,
		.recv_cq = cq,
		.cap = QP_CAP,
		.sq_sig_type = IB_SIGNAL_REQ_WR,
		.qp_type = IB_QPT_RC,
		.port_num = 1,
	};

	if (cq)
		return ib_create_qp(pd, &qp);
	return ib_create_cq(device, NULL, NULL, NULL, &(struct ib_cq_init_attr){ .cqe = CQE });
}

/* Cycles QPs on @cq, or without one, CQs. */
static int cycle(struct ib_pd *pd, struct ib_cq *cq, unsigned int count, unsigned int rounds)
{
	void **objects __free(kvfree) = kvmalloc_array(count, sizeof(*objects), GFP_KERNEL);
	int err = objects ? 0 : -ENOMEM;

	while (!err && rounds--) {
		unsigned int held;

		for (held = 0; held < count; held++) {
			objects[held] = create(pd, cq);
			err = PTR_ERR_OR_ZERO(objects[held]);
			if (err)
				break;
		}
		for (unsigned int i = 0; i < held; i++) {
			if (cq)
				ib_destroy_qp(objects[i]);
			else
				ib_destroy_cq(objects[i]);
		}
	}
	return err;
}

static int run(const char *text, const struct kernel_param *parameter)
{
	unsigned int count, rounds;
	struct ib_pd *pd;
	struct ib_cq *cq;
	char object[3];
	int err;

	if (!device || sscanf(text, "%2s %u %u", object, &count, &rounds) != 3)
		return -EINVAL;
	if (!strcmp(object, "cq"))
		return cycle(NULL, NULL, count, rounds);

	pd = ib_alloc_pd(device, 0);
	if (IS_ERR(pd))
		return PTR_ERR(pd);
	cq = create(NULL, NULL);
	err = PTR_ERR_OR_ZERO(cq);
	if (!err) {
		err = cycle(pd, cq, count, rounds);
		ib_destroy_cq(cq);
	}
	ib_dealloc_pd(pd);
	return err;
}
module_param_call(run, run, NULL, NULL, 0200);

static int add_device(struct ib_device *added)
{
	device = added;
	return 0;
}

/* A run holds the same lock. */
static void remove_device(struct ib_device *removed, void *data)
{
	kernel_param_lock(THIS_MODULE);
	device = NULL;
	kernel_param_unlock(THIS_MODULE);
}

static struct ib_client client = { .name = "plain", .add = add_device, .remove = remove_device };
module_driver(client, ib_register_client, ib_unregister_client);

MODULE_DESCRIPTION("Creates and destroys RDMA objects, for comparison with rdmastress");
MODULE_LICENSE("GPL");
