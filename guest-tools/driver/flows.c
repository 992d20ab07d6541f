// SPDX-License-Identifier: GPL-2.0-or-later
/*
 * Publishes a hint for each TCP packet on its way out.
 *
 * Only here, after NAT, are both the packet's addresses on the wire and the
 * socket that made it known.  Since every packet renews its hint, the table is
 * just a cache of the flows in transit, and is never full.  The device reads a
 * hint some time after the packet was here, perhaps after it was evicted and
 * made anew for another socket.  So each bucket remembers what has left it, and
 * a new hint starts from there.
 */
#include <linux/bpf.h>
#include <linux/bpf_local_storage.h>
#include <linux/dma-mapping.h>
#include <linux/io.h>
#include <linux/ip.h>
#include <linux/netfilter.h>
#include <linux/netfilter_ipv4.h>
#include <linux/netfilter_ipv6.h>
#include <linux/tcp.h>
#include <net/inet_sock.h>
#include <net/ip.h>
#include <net/ipv6.h>

#include "driver.h"

#define SPECVM_BUCKETS		512
#define SPECVM_MIN_BUCKETS	8

/* What the device need not know of a bucket. */
struct specvm_bucket_state {
	spinlock_t lock;		/* also guards the bucket's hints */
	unsigned int victim;
	struct specvm_marks spilled;	/* covers its packets without a hint */
};

/* Constant while the hooks are registered. */
static struct {
	const struct specvm_tracker_state *state;
	const struct bpf_map *sockets;
	struct specvm_bucket *table;
	dma_addr_t table_dma;
	struct specvm_bucket_state *buckets;
	u32 count;
} flows;

/* The caller ends this with a second step of the sequence. */
static void specvm_hint_begin_replace(struct specvm_bucket_state *bucket,
				      struct specvm_hint *hint)
{
	struct specvm_marks marks = hint->marks;
	int source;

	/* It would never commit, and a flow without a hint means the same. */
	for (source = 0; source < SPECVM_SOURCES; source++)
		if (marks.of[source] == SPECVM_MARK_ALL)
			marks.of[source] = READ_ONCE(flows.state->page.latest.of[source]);
	specvm_marks_raise(&bucket->spilled, &marks);
	WRITE_ONCE(hint->sequence, hint->sequence + 1);
	/* The device reads the sequence before and after the rest. */
	virt_wmb();
}

static void specvm_hint_end_replace(struct specvm_hint *hint)
{
	/* See specvm_hint_begin_replace(). */
	virt_store_release(&hint->sequence, hint->sequence + 1);
}

static struct specvm_hint *specvm_hint_find(struct specvm_hint *hints,
					    const struct specvm_flow *flow)
{
	int i;

	for (i = 0; i < SPECVM_BUCKET_HINTS; i++)
		if (!memcmp(&hints[i].flow, flow, sizeof(*flow)))
			return &hints[i];
	return NULL;
}

static bool specvm_has_committed(const struct specvm_marks *marks)
{
	int source;

	for (source = 0; source < SPECVM_SOURCES; source++)
		if (marks->of[source] > READ_ONCE(flows.state->page.committed.of[source]))
			return false;
	return true;
}

/* Evicting a hint that has committed makes no later one wait. */
static struct specvm_hint *specvm_hint_victim(struct specvm_bucket_state *bucket,
					      struct specvm_hint *hints)
{
	struct specvm_hint *hint;
	int tries = SPECVM_BUCKET_HINTS;

	do {
		hint = &hints[bucket->victim++ % SPECVM_BUCKET_HINTS];
	} while (tries-- && !specvm_has_committed(&hint->marks));
	return hint;
}

/* With @marks NULL, the packet depends on all that the VM does. */
static void specvm_flow_publish(const struct specvm_flow *flow,
				const struct specvm_marks *marks)
{
	u32 index = specvm_flow_hash(flow) & (flows.count - 1);
	struct specvm_bucket_state *bucket = &flows.buckets[index];
	struct specvm_hint *hints = flows.table[index].hints;
	struct specvm_hint *hint;

	spin_lock_bh(&bucket->lock);
	hint = specvm_hint_find(hints, flow);
	if (!marks) {
		specvm_marks_raise(&bucket->spilled, &flows.state->page.latest);
		if (hint) {
			specvm_hint_begin_replace(bucket, hint);
			memset(&hint->flow, 0, sizeof(hint->flow));
			specvm_hint_end_replace(hint);
		}
	} else if (hint) {
		specvm_marks_raise(&hint->marks, marks);
	} else {
		hint = specvm_hint_victim(bucket, hints);
		specvm_hint_begin_replace(bucket, hint);
		hint->flow = *flow;
		hint->marks = bucket->spilled;
		specvm_marks_raise(&hint->marks, marks);
		specvm_hint_end_replace(hint);
	}
	spin_unlock_bh(&bucket->lock);
}

/* The socket that made @skb, if all its data comes through system calls. */
static const struct sock *specvm_sender(const struct sk_buff *skb)
{
	const struct sock *sk = skb_to_full_sk(skb);

	if (skb->skb_iif || !sk || !sk_fullsock(sk) || !sk_is_tcp(sk))
		return NULL;
	if (sk->sk_kern_sock || READ_ONCE(sk->sk_user_data) ||
	    inet_csk(sk)->icsk_ulp_ops)
		return NULL;
	return sk;
}

/* The kernel's own lookup is not exported. */
static const struct specvm_marks *specvm_socket_marks(const struct sock *sk)
{
	struct bpf_local_storage *storage = rcu_dereference(sk->sk_bpf_storage);
	struct bpf_local_storage_elem *elem;

	if (!storage)
		return NULL;
	hlist_for_each_entry_rcu(elem, &storage->list, snode) {
		struct bpf_local_storage_map *map = rcu_dereference(SDATA(elem)->smap);

		if (map && &map->map == flows.sockets)
			return (const struct specvm_marks *)SDATA(elem)->data;
	}
	return NULL;
}

/* Returns false if the tracker cannot say what @skb depends on. */
static bool specvm_packet_marks(const struct sk_buff *skb, struct specvm_marks *marks)
{
	const struct sock *sk = specvm_sender(skb);
	const struct specvm_marks *own = sk ? specvm_socket_marks(sk) : NULL;

	if (!own)
		return false;
	specvm_marks_raise(marks, own);
	specvm_marks_raise(marks, &flows.state->floor);
	return true;
}

static void specvm_hint_segment(const struct sk_buff *skb, int offset,
				struct specvm_flow *flow)
{
	struct specvm_marks marks = {};
	const struct tcphdr *tcp;
	struct tcphdr copy;

	tcp = skb_header_pointer(skb, offset, sizeof(copy), &copy);
	if (!tcp)
		return;
	flow->local_port = tcp->source;
	flow->remote_port = tcp->dest;

	/*
	 * A bare ACK adds nothing to what its flow has said.  Those of closed
	 * sockets would spoil a bucket at the end of every connection.
	 */
	if (specvm_packet_marks(skb, &marks))
		specvm_flow_publish(flow, &marks);
	else if (tcp->syn || skb->len > offset + __tcp_hdrlen(tcp))
		specvm_flow_publish(flow, NULL);
}

static unsigned int specvm_hook_ipv4(void *priv, struct sk_buff *skb,
				     const struct nf_hook_state *state)
{
	const struct iphdr *ip = ip_hdr(skb);

	/* The device takes no hint for a fragment. */
	if (ip->protocol == IPPROTO_TCP && !ip_is_fragment(ip) &&
	    !(state->out->flags & IFF_LOOPBACK)) {
		struct specvm_flow flow = {
			.local = { ip->saddr },
			.remote = { ip->daddr },
			.ip_version = 4,
		};

		specvm_hint_segment(skb, skb_network_offset(skb) + ip_hdrlen(skb), &flow);
	}
	return NF_ACCEPT;
}

static unsigned int specvm_hook_ipv6(void *priv, struct sk_buff *skb,
				     const struct nf_hook_state *state)
{
	const struct ipv6hdr *ip = ipv6_hdr(skb);
	struct specvm_flow flow = { .ip_version = 6 };
	u8 protocol = ip->nexthdr;
	__be16 fragment;
	int offset;

	if (state->out->flags & IFF_LOOPBACK)
		return NF_ACCEPT;

	/* The hop-by-hop header of BIG TCP never reaches the wire. */
	offset = ipv6_skip_exthdr(skb, skb_network_offset(skb) + sizeof(*ip),
				  &protocol, &fragment);
	if (offset >= 0 && protocol == IPPROTO_TCP && !fragment) {
		memcpy(flow.local, &ip->saddr, sizeof(flow.local));
		memcpy(flow.remote, &ip->daddr, sizeof(flow.remote));
		specvm_hint_segment(skb, offset, &flow);
	}
	return NF_ACCEPT;
}

static const struct nf_hook_ops specvm_hooks[] = {
	{
		.hook = specvm_hook_ipv4,
		.pf = NFPROTO_IPV4,
		.hooknum = NF_INET_POST_ROUTING,
		.priority = NF_IP_PRI_LAST,
	},
	{
		.hook = specvm_hook_ipv6,
		.pf = NFPROTO_IPV6,
		.hooknum = NF_INET_POST_ROUTING,
		.priority = NF_IP6_PRI_LAST,
	},
};

static int __net_init specvm_net_init(struct net *net)
{
	return nf_register_net_hooks(net, specvm_hooks, ARRAY_SIZE(specvm_hooks));
}

static void __net_exit specvm_net_exit(struct net *net)
{
	nf_unregister_net_hooks(net, specvm_hooks, ARRAY_SIZE(specvm_hooks));
}

static struct pernet_operations specvm_net_ops = {
	.init = specvm_net_init,
	.exit = specvm_net_exit,
};

static int specvm_flows_alloc(struct device *device)
{
	u32 i;

	/* A smaller table only makes more flows wait. */
	for (flows.count = SPECVM_BUCKETS; ; flows.count /= 2) {
		if (flows.count < SPECVM_MIN_BUCKETS)
			return -ENOMEM;
		flows.table = dma_alloc_coherent(device, flows.count * sizeof(*flows.table),
						 &flows.table_dma, GFP_KERNEL | __GFP_NOWARN);
		if (flows.table)
			break;
	}
	flows.buckets = kvcalloc(flows.count, sizeof(*flows.buckets), GFP_KERNEL);
	if (!flows.buckets)
		return -ENOMEM;
	for (i = 0; i < flows.count; i++)
		spin_lock_init(&flows.buckets[i].lock);
	return 0;
}

static void specvm_flows_free(struct device *device)
{
	/* Hooks may still run after they were unregistered. */
	synchronize_net();
	if (flows.table)
		dma_free_coherent(device, flows.count * sizeof(*flows.table),
				  flows.table, flows.table_dma);
	kvfree(flows.buckets);
	memset(&flows, 0, sizeof(flows));
}

void specvm_flows_announce(struct specvm_device *dev)
{
	if (!flows.table)
		return;
	writeq(flows.count, dev->regs + SPECVM_REG_BUCKETS);
	writeq(flows.table_dma, dev->regs + SPECVM_REG_TABLE);
}

int specvm_flows_start(struct specvm_device *dev,
		       const struct specvm_tracker_state *state,
		       const struct bpf_map *sockets)
{
	int ret;

	flows.state = state;
	flows.sockets = sockets;
	ret = specvm_flows_alloc(&dev->pdev->dev) ?:
	      register_pernet_subsys(&specvm_net_ops);
	if (ret)
		specvm_flows_free(&dev->pdev->dev);
	else
		specvm_flows_announce(dev);
	return ret;
}

void specvm_flows_stop(struct specvm_device *dev)
{
	writeq(0, dev->regs + SPECVM_REG_TABLE);
	readq(dev->regs + SPECVM_REG_TABLE);
	unregister_pernet_subsys(&specvm_net_ops);
	specvm_flows_free(&dev->pdev->dev);
}
