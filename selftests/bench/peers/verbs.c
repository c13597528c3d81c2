// SPDX-License-Identifier: GPL-2.0
/* Usage: verbs cq|qp COUNT ROUNDS -- the loop of "cycle" on libibverbs, on the first device. */

#include <err.h>
#include <infiniband/verbs.h>
#include <stdlib.h>
#include <string.h>

#include "sizes.h"

static void *must(void *result, const char *what)
{
	if (!result)
		err(1, "%s", what);
	return result;
}

int main(int argc, char **argv)
{
	if (argc != 4)
		errx(2, "usage: verbs cq|qp COUNT ROUNDS");

	int qps = !strcmp(argv[1], "qp"), count = atoi(argv[2]), rounds = atoi(argv[3]);
	struct ibv_device **devices = must(ibv_get_device_list(NULL), "devices");
	struct ibv_context *context = must(ibv_open_device(must(devices[0], "device")), "open");
	struct ibv_pd *pd = must(ibv_alloc_pd(context), "PD");
	struct ibv_cq *cq = must(ibv_create_cq(context, CQE, NULL, NULL, 0), "CQ");
	void **objects = must(calloc(count, sizeof(*objects)), "memory");

	while (rounds--) {
		for (int i = 0; i < count; i++) {
			struct ibv_qp_init_attr qp = {
				.send_cq = cq, .recv_cq = cq, .cap = QP_CAP, .qp_type = IBV_QPT_RC,
			};

			objects[i] = qps ? must(ibv_create_qp(pd, &qp), "QP") :
					   must(ibv_create_cq(context, CQE, NULL, NULL, 0), "CQ");
		}
		for (int i = 0; i < count; i++) {
			if (qps ? ibv_destroy_qp(objects[i]) : ibv_destroy_cq(objects[i]))
				errx(1, "a destroy failed");
		}
	}
	return 0;
}
