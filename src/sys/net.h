/* SPDX-License-Identifier: GPL-2.0 */
/* Network namespaces, addresses, routes and netdevice events, for Rust. */

#ifndef RDMASTRESS_NET_H
#define RDMASTRESS_NET_H

#include <linux/in6.h>
#include <linux/notifier.h>

struct net;
struct net_device;
struct sockaddr;

typedef void (*rdmastress_address_fn)(void *data, int ifindex, const u8 *address,
				      size_t length);

struct net *rdmastress_get_current_net(void);
void rdmastress_put_net(struct net *net);
void rdmastress_for_each_address(struct net *net, rdmastress_address_fn fn, void *data);
void rdmastress_dev_put(struct net_device *netdev);

/* The result of a route lookup. IPv4 addresses are mapped to IPv6. */
struct rdmastress_route {
	int error;
	int ifindex;
	u32 mtu;
	struct in6_addr gateway;
};

struct rdmastress_route rdmastress_route_lookup(struct net *net, int ifindex,
						const struct in6_addr *from,
						const struct in6_addr *to);
int rdmastress_tcp_handshake(struct net *net, const struct sockaddr *from,
			     const struct sockaddr *to, unsigned int millis);
u32 rdmastress_route_generation(const struct net *net);
bool rdmastress_accepts_local(struct net *net, int ifindex);
bool rdmastress_is_address_usable(struct net *net, int ifindex, const struct in6_addr *address);
int rdmastress_ifindex_in(const struct net_device *netdev, const struct net *net);

enum rdmastress_netdev_event {
	RDMASTRESS_NETDEV_DOWN,
	RDMASTRESS_NETDEV_MTU,
	RDMASTRESS_NETDEV_MAC,
	RDMASTRESS_NETDEV_FAILOVER,
};

struct rdmastress_netdev_notifier {
	struct notifier_block block;
	void (*call)(const void *data, int ifindex, enum rdmastress_netdev_event event);
	const void *data;
	bool unregistering;
};

int rdmastress_netdev_notifier_register(struct net *net,
					struct rdmastress_netdev_notifier *notifier);
void rdmastress_netdev_notifier_unregister(struct net *net,
					   struct rdmastress_netdev_notifier *notifier);

#endif
