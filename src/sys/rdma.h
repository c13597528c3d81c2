/* SPDX-License-Identifier: GPL-2.0 */
/* Macros and inline functions of the RDMA core, as functions for Rust. */

#ifndef RDMASTRESS_RDMA_H
#define RDMASTRESS_RDMA_H

#include <rdma/ib_verbs.h>
#include <rdma/rdma_cm.h>

enum rdmastress_kernel_caps {
	RDMASTRESS_SG_GAPS_REG = IBK_SG_GAPS_REG,
	RDMASTRESS_INTEGRITY_HANDOVER = IBK_INTEGRITY_HANDOVER,
};

bool rdmastress_is_port_valid(const struct ib_device *device, u32 port);
u32 rdmastress_start_port(const struct ib_device *device);
int rdmastress_gid_table_length(const struct ib_device *device, u32 port);
bool rdmastress_protocol_iwarp(const struct ib_device *device, u32 port);
bool rdmastress_protocol_roce(const struct ib_device *device, u32 port);
bool rdmastress_port_has_netdev(struct ib_device *device, u32 port, struct net *net,
				const char *name);
unsigned int rdmastress_netdev_info(const struct net_device *netdev, u8 *name);
bool rdmastress_is_in_init_net(struct ib_device *device);

/* How an interface is related to the one of a port. */
struct rdmastress_link {
	bool is_own;
	bool is_vlan;
	bool is_stacked;
};

struct rdmastress_link rdmastress_port_link(struct ib_device *device, u32 port, struct net *net,
					    int ifindex);
u32 rdmastress_ah_get_dlid(const struct rdma_ah_attr *attr);
bool rdmastress_is_grh_required(const struct ib_device *device, u32 port);
enum rdma_ah_attr_type rdmastress_ah_find_type(struct ib_device *device, u32 port);
void rdmastress_ah_set_dlid(struct rdma_ah_attr *attr, u32 dlid);
int rdmastress_resolve_next_hop(const struct ib_gid_attr *from, const union ib_gid *to,
				unsigned int millis, u8 *mac);

bool rdmastress_has_kernel_verbs(const struct ib_device *device);
const char *rdmastress_driver_name(const struct ib_device *device);
unsigned int rdmastress_device_refs(const struct ib_device *device);
unsigned int rdmastress_device_kobject_refs(const struct ib_device *device);
int rdmastress_netdev_refs(const struct net_device *netdev);
int rdmastress_in_device_refs(const struct net_device *netdev);
int rdmastress_upper_refs(struct net_device *netdev);
int rdmastress_ipoib_refs(struct ib_device *device);
bool rdmastress_ipoib_name(const struct ib_device *device, unsigned long cq_context,
			   u8 name[IFNAMSIZ]);
int rdmastress_net_refs(struct ib_device *device, const struct net_device *netdev);
unsigned long rdmastress_gid_refs_address(const struct ib_gid_attr *attr);
int rdmastress_pd_users(const struct ib_pd *pd);

int rdmastress_connect_within(struct rdma_cm_id *id, struct rdma_conn_param *param,
			      unsigned int millis);

#endif
