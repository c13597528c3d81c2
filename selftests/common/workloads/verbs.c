// SPDX-License-Identifier: GPL-2.0
/*
 * Usage: verbs DEVICE loop OBJECTS COUNT ROUNDS
 *        verbs DEVICE pile OBJECTS RATE
 *        verbs DEVICE busy OBJECTS RATE SLOTS
 *
 * An application of libibverbs. OBJECTS is a list such as cq,qp of pd, cq, qp, srq, mr and ah.
 *
 * loop  In each round, create COUNT of each kind and destroy them, as "cycle" does.
 * pile  Until killed, create RATE objects a second, and keep them.
 * busy  Until killed, choose one of SLOTS at random, RATE times a second, and destroy its object
 *       or give it one. About half of the slots are in use.
 *
 * pile and busy print "ready" once they have made their first object.
 */

#include <err.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "../../bench/peers/sizes.h"

#define MR_BYTES 8192
#define NSEC_PER_SEC 1000000000L

enum kind { PD, CQ, QP, SRQ, MR, AH, KINDS };

static const char *const names[KINDS] = { "pd", "cq", "qp", "srq", "mr", "ah" };
static enum kind kinds[KINDS];
static int kind_count;

static struct ibv_context *context;
static struct ibv_pd *pd;
static struct ibv_cq *cq;

static _Noreturn void usage(void)
{
	errx(2, "usage: verbs DEVICE loop OBJECTS COUNT ROUNDS | pile OBJECTS RATE | busy OBJECTS RATE SLOTS");
}

static void *must(void *result, const char *what)
{
	if (!result)
		err(1, "%s", what);
	return result;
}

static int positive(const char *text)
{
	int number = atoi(text);

	if (number <= 0)
		usage();
	return number;
}

static void parse_kinds(char *list)
{
	for (char *name; (name = strsep(&list, ","));) {
		enum kind kind = 0;

		while (kind < KINDS && strcmp(name, names[kind]))
			kind++;
		if (kind == KINDS || kind_count == KINDS)
			usage();
		kinds[kind_count++] = kind;
	}
}

static void open_device(const char *name)
{
	struct ibv_device **device = must(ibv_get_device_list(NULL), "devices");

	while (*device && strcmp(ibv_get_device_name(*device), name))
		device++;
	if (!*device)
		errx(1, "no device %s", name);
	context = must(ibv_open_device(*device), name);
	pd = must(ibv_alloc_pd(context), "pd");
	cq = must(ibv_create_cq(context, CQE, NULL, NULL, 0), "cq");
}

/* The address of port 1 itself. On Ethernet that is its IPv4 GID, which needs no neighbour. */
static struct ibv_ah_attr *own_address(void)
{
	static struct ibv_ah_attr address;
	struct ibv_port_attr port;

	if (address.port_num)
		return &address;
	if (ibv_query_port(context, 1, &port))
		errx(1, "cannot query the port");
	address = (struct ibv_ah_attr){ .port_num = 1, .dlid = port.lid ?: 1, .grh.hop_limit = 1 };
	if (port.link_layer != IBV_LINK_LAYER_ETHERNET)
		return &address;

	address.is_global = 1;
	for (int i = 0; i < port.gid_tbl_len && i <= UINT8_MAX; i++) {
		address.grh.sgid_index = i;
		if (!ibv_query_gid(context, 1, i, &address.grh.dgid) &&
		    !address.grh.dgid.global.subnet_prefix && address.grh.dgid.global.interface_id)
			return &address;
	}
	errx(1, "the port has no IPv4 address");
}

static void *try_create(enum kind kind)
{
	struct ibv_qp_init_attr qp = { .send_cq = cq, .recv_cq = cq, .cap = QP_CAP, .qp_type = IBV_QPT_RC };
	struct ibv_srq_init_attr srq = { .attr = { .max_wr = 4, .max_sge = 1 } };
	void *buffer;

	switch (kind) {
	case PD:
		return ibv_alloc_pd(context);
	case CQ:
		return ibv_create_cq(context, CQE, NULL, NULL, 0);
	case QP:
		return ibv_create_qp(pd, &qp);
	case SRQ:
		return ibv_create_srq(pd, &srq);
	case MR:
		buffer = mmap(NULL, MR_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
		return buffer == MAP_FAILED ? NULL : ibv_reg_mr(pd, buffer, MR_BYTES, IBV_ACCESS_LOCAL_WRITE);
	default:
		return ibv_create_ah(pd, own_address());
	}
}

static int try_destroy(enum kind kind, void *object)
{
	void *buffer;

	switch (kind) {
	case PD:
		return ibv_dealloc_pd(object);
	case CQ:
		return ibv_destroy_cq(object);
	case QP:
		return ibv_destroy_qp(object);
	case SRQ:
		return ibv_destroy_srq(object);
	case MR:
		buffer = ((struct ibv_mr *)object)->addr;
		return ibv_dereg_mr(object) ?: munmap(buffer, MR_BYTES);
	default:
		return ibv_destroy_ah(object);
	}
}

static void *create(enum kind kind)
{
	return must(try_create(kind), names[kind]);
}

static void destroy(enum kind kind, void *object)
{
	if (try_destroy(kind, object))
		errx(1, "cannot destroy a %s", names[kind]);
}

/* Wait for the next of RATE moments a second. Those that were missed follow at once. */
static void pace(int rate)
{
	static struct timespec next;

	if (!next.tv_sec) {
		puts("ready");
		fflush(stdout);
		clock_gettime(CLOCK_MONOTONIC, &next);
	}
	next.tv_nsec += NSEC_PER_SEC / rate;
	next.tv_sec += next.tv_nsec / NSEC_PER_SEC;
	next.tv_nsec %= NSEC_PER_SEC;
	while (clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &next, NULL) == EINTR)
		;
}

static void loop(int count, int rounds)
{
	void **objects = must(calloc(count, sizeof(*objects)), "memory");

	while (rounds--) {
		for (int k = 0; k < kind_count; k++) {
			for (int i = 0; i < count; i++)
				objects[i] = create(kinds[k]);
			for (int i = 0; i < count; i++)
				destroy(kinds[k], objects[i]);
		}
	}
}

static _Noreturn void pile(int rate)
{
	for (int k = 0;; k = (k + 1) % kind_count) {
		create(kinds[k]);
		pace(rate);
	}
}

static _Noreturn void busy(int rate, int slots)
{
	void **objects = must(calloc(slots, sizeof(*objects)), "memory");

	srandom(getpid());
	for (;;) {
		int slot = random() % slots;
		enum kind kind = kinds[slot % kind_count];

		if (objects[slot]) {
			destroy(kind, objects[slot]);
			objects[slot] = NULL;
		} else {
			objects[slot] = create(kind);
		}
		pace(rate);
	}
}

int main(int argc, char **argv)
{
	if (argc < 5)
		usage();
	parse_kinds(argv[3]);
	open_device(argv[1]);

	if (argc == 6 && !strcmp(argv[2], "loop"))
		loop(positive(argv[4]), positive(argv[5]));
	else if (argc == 5 && !strcmp(argv[2], "pile"))
		pile(positive(argv[4]));
	else if (argc == 6 && !strcmp(argv[2], "busy"))
		busy(positive(argv[4]), positive(argv[5]));
	else
		usage();
	return 0;
}
