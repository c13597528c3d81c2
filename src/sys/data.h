/* SPDX-License-Identifier: GPL-2.0 */
/* Macros and inline functions of the data path, as functions for Rust. */

#ifndef RDMASTRESS_DATA_H
#define RDMASTRESS_DATA_H

#include <rdma/ib_verbs.h>

int rdmastress_post_send(struct ib_qp *qp, const struct ib_send_wr *wr,
			 const struct ib_send_wr **bad_wr);
int rdmastress_post_recv(struct ib_qp *qp, const struct ib_recv_wr *wr,
			 const struct ib_recv_wr **bad_wr);
int rdmastress_post_srq_recv(struct ib_srq *srq, const struct ib_recv_wr *wr,
			     const struct ib_recv_wr **bad_wr);
int rdmastress_poll_cq(struct ib_cq *cq, int num_entries, struct ib_wc *wc);
int rdmastress_arm_cq(struct ib_cq *cq, enum ib_cq_notify_flags flags);
void *rdmastress_alloc_zeroed(size_t size);
void rdmastress_free_zeroed(void *memory, size_t size);
int rdmastress_dma_map(struct ib_device *device, void *memory, size_t size, u64 *address);
void rdmastress_dma_unmap(struct ib_device *device, u64 address, size_t size);
void rdmastress_dma_to_cpu(struct ib_device *device, u64 address, size_t size);
void rdmastress_dma_to_device(struct ib_device *device, u64 address, size_t size);
void rdmastress_sg_set(struct scatterlist *sg, void *memory, u64 address, u32 size, bool last);

#endif
