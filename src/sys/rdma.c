// SPDX-License-Identifier: GPL-2.0

#include <linux/if_arp.h>
#include <linux/if_infiniband.h>
#include <linux/if_vlan.h>
#include <linux/inetdevice.h>
#include <linux/module.h>
#include <linux/sched/signal.h>
#include <linux/timer.h>
#include <net/sock.h>
#include <rdma/ib_addr.h>
#include <rdma/ib_cache.h>

#include "rdma.h"

bool rdmastress_is_port_valid(const struct ib_device *device, u32 port)
{
	return rdma_is_port_valid(device, port);
}

u32 rdmastress_start_port(const struct ib_device *device)
{
	return rdma_start_port(device);
}

int rdmastress_gid_table_length(const struct ib_device *device, u32 port)
{
	return device->port_data[port].immutable.gid_tbl_len;
}

bool rdmastress_protocol_iwarp(const struct ib_device *device, u32 port)
{
	return rdma_protocol_iwarp(device, port);
}

bool rdmastress_protocol_roce(const struct ib_device *device, u32 port)
{
	return rdma_protocol_roce(device, port);
}

bool rdmastress_port_has_netdev(struct ib_device *device, u32 port, struct net *net,
				const char *name)
{
	struct net_device *netdev = dev_get_by_name(net, name);
	struct net_device *own = ib_device_get_netdev(device, port);
	bool found = netdev && netdev == own;
	union ib_gid gid;

	/* The core does not know of IPoIB interfaces. Their address ends with the port's GID. */
	if (netdev && netdev->type == ARPHRD_INFINIBAND && !rdma_query_gid(device, port, 0, &gid))
		found = !memcmp(netdev->dev_addr + INFINIBAND_ALEN - sizeof(gid), &gid, sizeof(gid));
	dev_put(own);
	dev_put(netdev);
	return found;
}

/* Copies IFNAMSIZ bytes to @name, and returns how often the carrier was lost. */
unsigned int rdmastress_netdev_info(const struct net_device *netdev, u8 *name)
{
	memcpy(name, netdev->name, IFNAMSIZ);
	return atomic_read(&netdev->carrier_down_count);
}

bool rdmastress_is_in_init_net(struct ib_device *device)
{
	return net_eq(rdma_dev_net(device), &init_net);
}

struct rdmastress_link rdmastress_port_link(struct ib_device *device, u32 port, struct net *net,
					    int ifindex)
{
	struct net_device *netdev = dev_get_by_index(net, ifindex);
	struct net_device *own = ib_device_get_netdev(device, port);
	struct rdmastress_link link = {};

	if (netdev)
		link.is_own = rdmastress_port_has_netdev(device, port, net, netdev->name);
	if (netdev && own) {
		guard(rcu)();
		link.is_vlan = rdma_vlan_dev_real_dev(netdev) == own;
		link.is_stacked = netdev_has_upper_dev_all_rcu(own, netdev) ||
				  netdev_has_upper_dev_all_rcu(netdev, own);
	}
	dev_put(own);
	dev_put(netdev);
	return link;
}

u32 rdmastress_ah_get_dlid(const struct rdma_ah_attr *attr)
{
	return rdma_ah_get_dlid(attr);
}

bool rdmastress_is_grh_required(const struct ib_device *device, u32 port)
{
	return rdma_is_grh_required(device, port);
}

enum rdma_ah_attr_type rdmastress_ah_find_type(struct ib_device *device, u32 port)
{
	return rdma_ah_find_type(device, port);
}

void rdmastress_ah_set_dlid(struct rdma_ah_attr *attr, u32 dlid)
{
	rdma_ah_set_dlid(attr, dlid);
}

struct resolution {
	struct completion done;
	int status;
};

static void resolved(int status, struct sockaddr *source, struct rdma_dev_addr *address,
		     void *context)
{
	struct resolution *resolution = context;

	resolution->status = status;
	complete(&resolution->done);
}

/* Stores the MAC address of the next hop in @mac, and returns the hop limit or an errno. */
int rdmastress_resolve_next_hop(const struct ib_gid_attr *from, const union ib_gid *to,
				unsigned int millis, u8 *mac)
{
	/* The core takes the namespace and the interface from the GID. */
	struct rdma_dev_addr address = { .net = &init_net, .sgid_attr = from };
	struct sockaddr_in6 source, destination;
	struct resolution resolution;
	int error;

	rdma_gid2ip((struct sockaddr *)&source, &from->gid);
	rdma_gid2ip((struct sockaddr *)&destination, to);
	init_completion(&resolution.done);
	error = rdma_resolve_ip((struct sockaddr *)&source, (struct sockaddr *)&destination,
				&address, millis, resolved, true, &resolution);
	if (error)
		return error;
	wait_for_completion(&resolution.done);
	if (resolution.status)
		return resolution.status;
	memcpy(mac, address.dst_dev_addr, ETH_ALEN);
	return address.hoplimit;
}

bool rdmastress_has_kernel_verbs(const struct ib_device *device)
{
	return device->kverbs_provider;
}

const char *rdmastress_driver_name(const struct ib_device *device)
{
	return module_name(device->ops.owner);
}

unsigned int rdmastress_device_refs(const struct ib_device *device)
{
	return refcount_read(&device->refcount);
}

unsigned int rdmastress_device_kobject_refs(const struct ib_device *device)
{
	return kref_read(&device->dev.kobj.kref);
}

int rdmastress_netdev_refs(const struct net_device *netdev)
{
	return netdev_refcnt_read(netdev);
}

int rdmastress_in_device_refs(const struct net_device *netdev)
{
	const struct in_device *in_dev;

	guard(rcu)();
	in_dev = __in_dev_get_rcu(netdev);
	return in_dev ? refcount_read(&in_dev->refcnt) : -ENOENT;
}

static int add_refs(struct net_device *netdev, struct netdev_nested_priv *priv)
{
	*(int *)priv->data += netdev_refcnt_read(netdev);
	return 0;
}

/* The sum of the references to all interfaces that are stacked on @netdev. */
int rdmastress_upper_refs(struct net_device *netdev)
{
	int refs = 0;
	struct netdev_nested_priv priv = { .data = &refs };

	guard(rcu)();
	netdev_walk_all_upper_dev_rcu(netdev, add_refs, &priv);
	return refs;
}

/* IPoIB is not stacked on anything, but gives its interfaces the parent of their device. */
int rdmastress_ipoib_refs(struct ib_device *device)
{
	struct net_device *netdev;
	int refs = 0;

	guard(rcu)();
	for_each_netdev_rcu(rdma_dev_net(device), netdev)
		if (netdev->type == ARPHRD_INFINIBAND && netdev->dev.parent == device->dev.parent)
			refs += netdev_refcnt_read(netdev) + rdmastress_upper_refs(netdev);
	return refs;
}

/* Finds the IPoIB interface that has given @cq_context to its CQs. Safe in any context. */
bool rdmastress_ipoib_name(const struct ib_device *device, unsigned long cq_context,
			   u8 name[IFNAMSIZ])
{
	struct net_device *netdev;
	struct net *net;

	guard(rcu)();
	for_each_net_rcu(net) {
		for_each_netdev_rcu(net, netdev) {
			const struct rdma_netdev *rdma = netdev_priv(netdev);

			/* A bond of such interfaces has their type, but no parent. */
			if (netdev->type == ARPHRD_INFINIBAND && netdev->dev.parent &&
			    netdev->dev.parent == device->dev.parent &&
			    (unsigned long)READ_ONCE(rdma->clnt_priv) == cq_context) {
				memcpy(name, netdev->name, IFNAMSIZ);
				return true;
			}
		}
	}
	return false;
}

/*
 * The references to the namespace of @netdev, or of @device if @netdev is NULL.
 * Those of sockets are left out, since any program on the machine changes them.
 */
int rdmastress_net_refs(struct ib_device *device, const struct net_device *netdev)
{
	struct net *net;
	int refs;

	guard(rcu)();
	net = netdev ? dev_net_rcu(netdev) : rdma_dev_net(device);
	refs = ns_ref_read(net);
	/* The kernel does not count references to the initial namespace. */
	return refs > 1 ? refs - sock_inuse_get(net) : refs;
}

/*
 * The first members of struct ib_gid_table_entry, which is private to the core.
 * The caller verifies that the address it gets holds a reference count.
 */
struct gid_entry {
	struct kref kref;
	struct work_struct work;
	struct ib_gid_attr attr;
};

unsigned long rdmastress_gid_refs_address(const struct ib_gid_attr *attr)
{
	return (unsigned long)attr - offsetof(struct gid_entry, attr);
}

int rdmastress_pd_users(const struct ib_pd *pd)
{
	return atomic_read(&pd->usecnt);
}

struct rdmastress_alarm {
	struct timer_list timer;
	struct task_struct *task;
};

static void send_alarm(struct timer_list *timer)
{
	struct rdmastress_alarm *alarm = container_of(timer, typeof(*alarm), timer);

	send_sig(SIGALRM, alarm->task, 1);
}

/*
 * Calls rdma_connect() from a kernel thread, and ends any interruptible wait
 * inside it after @millis, by sending the thread a signal.
 */
int rdmastress_connect_within(struct rdma_cm_id *id, struct rdma_conn_param *param,
			      unsigned int millis)
{
	struct rdmastress_alarm alarm = { .task = current };
	int result;

	allow_kernel_signal(SIGALRM);
	timer_setup_on_stack(&alarm.timer, send_alarm, 0);
	mod_timer(&alarm.timer, jiffies + msecs_to_jiffies(millis));
	result = rdma_connect(id, param);
	timer_delete_sync(&alarm.timer);
	timer_destroy_on_stack(&alarm.timer);
	/* This also discards the signal, if it was sent. */
	disallow_signal(SIGALRM);
	return result;
}
