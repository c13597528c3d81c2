// SPDX-License-Identifier: GPL-2.0

#include <linux/inetdevice.h>
#include <linux/netdevice.h>
#include <linux/nsproxy.h>
#include <net/addrconf.h>
#include <net/ip6_route.h>
#include <net/route.h>
#include <net/sock.h>

#include "net.h"

struct net *rdmastress_get_current_net(void)
{
	/* A task that closes its files as it exits has left its namespaces. */
	return get_net(current->nsproxy ? current->nsproxy->net_ns : &init_net);
}

void rdmastress_put_net(struct net *net)
{
	put_net(net);
}

void rdmastress_for_each_address(struct net *net, rdmastress_address_fn fn, void *data)
{
	const struct inet6_ifaddr *ifa6;
	const struct in_ifaddr *ifa;
	struct net_device *netdev;

	guard(rcu)();
	for_each_netdev_rcu(net, netdev) {
		struct inet6_dev *in6 = __in6_dev_get(netdev);
		struct in_device *in = __in_dev_get_rcu(netdev);

		if (in) {
			in_dev_for_each_ifa_rcu(ifa, in)
				fn(data, netdev->ifindex, (const u8 *)&ifa->ifa_local,
				   sizeof(ifa->ifa_local));
		}
		if (in6) {
			list_for_each_entry_rcu(ifa6, &in6->addr_list, if_list)
				fn(data, netdev->ifindex, ifa6->addr.s6_addr,
				   sizeof(ifa6->addr));
		}
	}
}

void rdmastress_dev_put(struct net_device *netdev)
{
	dev_put(netdev);
}

static struct rdmastress_route route_lookup4(struct net *net, __be32 from, __be32 to)
{
	struct flowi4 flow = { .saddr = from, .daddr = to };
	struct rtable *rt = ip_route_output_key(net, &flow);
	struct rdmastress_route route = {};

	if (IS_ERR(rt)) {
		route.error = PTR_ERR(rt);
		return route;
	}
	scoped_guard(rcu)
		route.ifindex = dst_dev_rcu(&rt->dst)->ifindex;
	route.mtu = dst_mtu(&rt->dst);
	if (rt->rt_gw_family == AF_INET)
		ipv6_addr_set_v4mapped(rt->rt_gw4, &route.gateway);
	else if (rt->rt_gw_family == AF_INET6)
		route.gateway = rt->rt_gw6;
	ip_rt_put(rt);
	return route;
}

static struct rdmastress_route route_lookup6(struct net *net, int ifindex,
					     const struct in6_addr *from,
					     const struct in6_addr *to)
{
	struct rdmastress_route route = { .error = -EAFNOSUPPORT };
#if IS_BUILTIN(CONFIG_IPV6)
	struct flowi6 flow = { .saddr = *from, .daddr = *to };
	struct dst_entry *dst;

	/* With ipv6.disable=1 there are no tables to look in. */
	if (!ipv6_mod_enabled())
		return route;
	if (rt6_need_strict(to))
		flow.flowi6_oif = ifindex;
	dst = ip6_route_output(net, NULL, &flow);
	route.error = dst->error;
	if (!route.error) {
		scoped_guard(rcu)
			route.ifindex = dst_dev_rcu(dst)->ifindex;
		route.mtu = dst_mtu(dst);
		route.gateway = dst_rt6_info(dst)->rt6i_gateway;
	}
	dst_release(dst);
#endif
	return route;
}

/* @ifindex is the scope of a link-local address. */
struct rdmastress_route rdmastress_route_lookup(struct net *net, int ifindex,
						const struct in6_addr *from,
						const struct in6_addr *to)
{
	if (ipv6_addr_v4mapped(to))
		return route_lookup4(net, from->s6_addr32[3], to->s6_addr32[3]);
	return route_lookup6(net, ifindex, from, to);
}

/* Opens a TCP connection and closes it. Gives -EINPROGRESS if nothing answers within @millis. */
int rdmastress_tcp_handshake(struct net *net, const struct sockaddr *from,
			     const struct sockaddr *to, unsigned int millis)
{
	int length = to->sa_family == AF_INET ? sizeof(struct sockaddr_in) :
						sizeof(struct sockaddr_in6);
	struct socket *socket;
	int error;

	error = sock_create_kern(net, to->sa_family, SOCK_STREAM, IPPROTO_TCP, &socket);
	if (error)
		return error;
	WRITE_ONCE(socket->sk->sk_sndtimeo, msecs_to_jiffies(millis));
	/* A kernel socket does not hold its namespace, so it must not outlive this call. */
	sock_no_linger(socket->sk);
	/* The type of these addresses differs between kernels. */
	error = kernel_bind(socket, (void *)from, length) ?:
		kernel_connect(socket, (void *)to, length, 0);
	sock_release(socket);
	return error;
}

u32 rdmastress_route_generation(const struct net *net)
{
	u32 generation = rt_genid_ipv4(net);

#if IS_BUILTIN(CONFIG_IPV6)
	/* Deleting an IPv6 route does not change the generation ID. */
	if (ipv6_mod_enabled())
		generation += rt_genid_ipv6(net) +
			      data_race(net->ipv6.rt6_stats->fib_discarded_routes);
#endif
	return generation;
}

/* Whether __fib_validate_source() lets in a packet from another interface of this host. */
bool rdmastress_accepts_local(struct net *net, int ifindex)
{
	struct net_device *netdev;
	struct in_device *in;

	guard(rcu)();
	netdev = dev_get_by_index_rcu(net, ifindex);
	in = netdev ? __in_dev_get_rcu(netdev) : NULL;
	return in && IN_DEV_ACCEPT_LOCAL(in) && IN_DEV_RPFILTER(in) != 1;
}

bool rdmastress_is_address_usable(struct net *net, int ifindex, const struct in6_addr *address)
{
	const struct net_device *netdev;

	guard(rcu)();
	netdev = dev_get_by_index_rcu(net, ifindex);
	if (!netdev || !netif_running(netdev))
		return false;
	if (ipv6_addr_v4mapped(address))
		return true;
	return IS_BUILTIN(CONFIG_IPV6) && ipv6_chk_addr(net, address, netdev, 1);
}

int rdmastress_ifindex_in(const struct net_device *netdev, const struct net *net)
{
	return net_eq(dev_net(netdev), net) ? netdev->ifindex : 0;
}

static int netdev_event(struct notifier_block *block, unsigned long event, void *info)
{
	struct rdmastress_netdev_notifier *notifier = container_of(block, typeof(*notifier), block);
	const struct net_device *netdev = netdev_notifier_info_to_dev(info);
	enum rdmastress_netdev_event translated;

	if (READ_ONCE(notifier->unregistering))
		return NOTIFY_DONE;

	switch (event) {
	case NETDEV_CHANGE:
		if (netif_carrier_ok(netdev))
			return NOTIFY_DONE;
		fallthrough;
	case NETDEV_GOING_DOWN:
		translated = RDMASTRESS_NETDEV_DOWN;
		break;
	case NETDEV_CHANGEMTU:
		translated = RDMASTRESS_NETDEV_MTU;
		break;
	case NETDEV_CHANGEADDR:
		translated = RDMASTRESS_NETDEV_MAC;
		break;
	case NETDEV_BONDING_FAILOVER:
		translated = RDMASTRESS_NETDEV_FAILOVER;
		break;
	default:
		return NOTIFY_DONE;
	}
	notifier->call(notifier->data, netdev->ifindex, translated);
	return NOTIFY_OK;
}

/*
 * The global chain would need pernet_ops_rwsem. A namespace that is being
 * destroyed holds that while it waits for the users of its RDMA devices.
 */
int rdmastress_netdev_notifier_register(struct net *net,
					struct rdmastress_netdev_notifier *notifier)
{
	notifier->block.notifier_call = netdev_event;
	return register_netdevice_notifier_net(net, &notifier->block);
}

void rdmastress_netdev_notifier_unregister(struct net *net,
					   struct rdmastress_netdev_notifier *notifier)
{
	/* Unregistering replays NETDEV_GOING_DOWN for every interface, which must be ignored. */
	WRITE_ONCE(notifier->unregistering, true);
	unregister_netdevice_notifier_net(net, &notifier->block);
}
