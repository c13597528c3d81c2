// SPDX-License-Identifier: GPL-2.0

#include "data.h"

int rdmastress_post_send(struct ib_qp *qp, const struct ib_send_wr *wr,
			 const struct ib_send_wr **bad_wr)
{
	return ib_post_send(qp, wr, bad_wr);
}

int rdmastress_post_recv(struct ib_qp *qp, const struct ib_recv_wr *wr,
			 const struct ib_recv_wr **bad_wr)
{
	return ib_post_recv(qp, wr, bad_wr);
}

int rdmastress_post_srq_recv(struct ib_srq *srq, const struct ib_recv_wr *wr,
			     const struct ib_recv_wr **bad_wr)
{
	return ib_post_srq_recv(srq, wr, bad_wr);
}

int rdmastress_poll_cq(struct ib_cq *cq, int num_entries, struct ib_wc *wc)
{
	return ib_poll_cq(cq, num_entries, wc);
}

int rdmastress_arm_cq(struct ib_cq *cq, enum ib_cq_notify_flags flags)
{
	return ib_req_notify_cq(cq, flags);
}

void *rdmastress_alloc_zeroed(size_t size)
{
	/* Compound, since siw passes single pages of it to TCP, which takes references. */
	return (void *)__get_free_pages(GFP_KERNEL | __GFP_ZERO | __GFP_COMP | __GFP_NOWARN |
					__GFP_RETRY_MAYFAIL, get_order(size));
}

void rdmastress_free_zeroed(void *memory, size_t size)
{
	free_pages((unsigned long)memory, get_order(size));
}

int rdmastress_dma_map(struct ib_device *device, void *memory, size_t size, u64 *address)
{
	*address = ib_dma_map_single(device, memory, size, DMA_BIDIRECTIONAL);
	return ib_dma_mapping_error(device, *address);
}

void rdmastress_dma_unmap(struct ib_device *device, u64 address, size_t size)
{
	ib_dma_unmap_single(device, address, size, DMA_BIDIRECTIONAL);
}

void rdmastress_dma_to_cpu(struct ib_device *device, u64 address, size_t size)
{
	ib_dma_sync_single_for_cpu(device, address, size, DMA_BIDIRECTIONAL);
}

void rdmastress_dma_to_device(struct ib_device *device, u64 address, size_t size)
{
	ib_dma_sync_single_for_device(device, address, size, DMA_BIDIRECTIONAL);
}

void rdmastress_sg_set(struct scatterlist *sg, void *memory, u64 address, u32 size, bool last)
{
	sg_set_buf(sg, memory, size);
	sg_dma_address(sg) = address;
	sg_dma_len(sg) = size;
	if (last)
		sg_mark_end(sg);
}
