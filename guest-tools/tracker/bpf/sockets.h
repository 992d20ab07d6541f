/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The hooks for sockets: marks for local peers, and hints for the gate.
 *
 * A packet from a NIC depends on nothing, since its sender has only seen
 * released output.  One from the loopback device carries the marks of its
 * ports.  Any other may be from any local sender under any name.
 */
#ifndef SPECVM_TRACKER_SOCKETS_H
#define SPECVM_TRACKER_SOCKETS_H

#include "tasks.h"

#define TCP_SYN 0x02
#define TCP_RST 0x04
#define TCP_ACK 0x10

struct tcp_header {
    __be16 source, destination;
    __be32 sequence, acknowledgement;
    __u8 offset, flags;
};

/* What a TCP socket's packets depend on.  The driver makes hints of it. */
struct {
    __uint(type, BPF_MAP_TYPE_SK_STORAGE);
    __uint(map_flags, BPF_F_NO_PREALLOC | BPF_F_CLONE);
    __type(key, int);
    __type(value, struct specvm_marks);
} socket_marks SEC(".maps");

/* @marks is NULL if the socket could not be given any. */
__noinline int hint_raise(struct specvm_marks *marks, struct task_state *task)
{
    struct dependency needs = {};

    if (!task) {
        return 0;
    }
    if (task->flags & TASK_RELAYS) {
        for_each_source(source) {
            needs.marks.of[source] = SPECVM_MARK_ALL;
        }
    } else if (!domain_read(task->domain, &needs)) {
        return 0;
    }
    if (!marks) {
        /* A later sender may succeed, and would start from nothing. */
        return domain_learn(FLOOR_DOMAIN, &needs, WAY_TCP, 0);
    }
    for_each_source(source) {
        if (needs.marks.of[source] > READ_ONCE(marks->of[source])) {
            mark_raise(&marks->of[source], needs.marks.of[source]);
        }
    }
    return 0;
}

static __always_inline struct specvm_marks *hint_of(struct sock *sk)
{
    return bpf_sk_storage_get(&socket_marks, sk, NULL,
                              BPF_SK_STORAGE_GET_F_CREATE);
}

/* The port of a sockaddr_in or sockaddr_in6. */
static __always_inline __u16 port_in(const void *address)
{
    __be16 family_and_port[2] = {};

    bpf_probe_read_kernel(family_and_port, sizeof(family_and_port), address);
    return bpf_ntohs(family_and_port[1]);
}

static __always_inline void give_to(struct task_state *task, enum way way,
                                    __u64 key)
{
    struct thing thing = { .key = key, .way = way };

    task_use(task, &thing, USE_GIVE);
}

/* For a call that may cause packets. */
static __always_inline void socket_write(struct task_state *task,
                                         struct sock *sk, struct thing *thing)
{
    describe_socket(sk, thing, true);
    task_use(task, thing, USE_WRITE);
    if (thing->way == WAY_TCP) {
        hint_raise(hint_of(sk), task);
    }
}

static __always_inline int socket_control(struct socket *socket)
{
    struct task_state *task = task_current();
    struct sock *sk = socket->sk;
    struct thing thing = {};

    if (task && sk) {
        socket_write(task, sk, &thing);
    }
    return 0;
}

/* Before Linux 6.5, sendfile and splice pass no socket hook. */
static __always_inline void socket_take_pages(struct file *file)
{
    struct task_state *task = task_current();
    struct socket *socket;
    struct sock *sk;

    if (!task || !(task->flags & (TASK_SENDS_FILE | TASK_RELAYS))) {
        return;
    }
    socket = bpf_sock_from_file(file);
    sk = socket ? socket->sk : NULL;
    if (sk && sk->sk_type == SOCK_STREAM && sk->sk_protocol == IPPROTO_TCP) {
        hint_raise(hint_of(sk), task);
    }
}

SEC("lsm/socket_sendmsg")
int BPF_PROG(on_send, struct socket *socket, struct msghdr *message)
{
    struct task_state *task = task_current();
    struct sock *sk = socket->sk;
    struct thing thing = {};
    __u16 port;

    if (!task || !sk) {
        return 0;
    }
    socket_write(task, sk, &thing);
    port = bpf_ntohs(sk->__sk_common.skc_dport);
    if (thing.way == WAY_UDP) {
        if (port) {
            give_to(task, WAY_UDP, key_of(SPACE_UDP_SENT, port));
        }
        if (message->msg_name) {
            port = port_in(message->msg_name);
            give_to(task, WAY_UDP, key_of(SPACE_UDP_SENT, port));
        }
    } else if (thing.way == WAY_TCP && !port) {
        /* Fast Open connects, and its ports are not known yet. */
        thing.way = WAY_OTHER_SOCKET;
        task_use(task, &thing, USE_WRITE);
    }
    return 0;
}

SEC("lsm/socket_recvmsg")
int BPF_PROG(on_receive, struct socket *socket)
{
    struct sock *sk = socket->sk;
    struct thing thing = {};

    if (!sk) {
        return 0;
    }
    describe_socket(sk, &thing, true);
    if (thing.way == WAY_UDP && !thing.detail) {
        thing.way = WAY_OTHER_SOCKET; /* it may be bound while this waits */
    }
    task_use(task_current(), &thing, USE_READ);
    return 0;
}

SEC("lsm/socket_connect")
int BPF_PROG(on_connect, struct socket *socket, void *address)
{
    struct task_state *task = task_current();
    struct sock *sk = socket->sk;
    struct thing thing = {};

    if (task && sk) {
        socket_write(task, sk, &thing);
        if (thing.way == WAY_TCP) {
            give_to(task, WAY_TCP, key_of(SPACE_TCP_CONNECT, port_in(address)));
        }
    }
    return 0;
}

SEC("lsm/socket_listen")
int BPF_PROG(on_listen, struct socket *socket)
{
    return socket_control(socket);
}

SEC("lsm/socket_setsockopt")
int BPF_PROG(on_setsockopt, struct socket *socket)
{
    return socket_control(socket);
}

SEC("lsm/socket_shutdown")
int BPF_PROG(on_shutdown, struct socket *socket)
{
    return socket_control(socket);
}

SEC("lsm/socket_accept")
int BPF_PROG(on_accept, struct socket *socket)
{
    struct sock *sk = socket->sk;
    struct thing thing = {};

    if (!sk) {
        return 0;
    }
    describe_socket(sk, &thing, true);
    task_use(task_current(), &thing, USE_READ);
    if (thing.way == WAY_TCP) {
        hint_of(sk); /* for a listener that is older than the tracker */
    }
    return 0;
}

SEC("lsm/unix_stream_connect")
int BPF_PROG(on_unix_connect, struct sock *client, struct sock *listener,
             struct sock *server)
{
    struct task_state *task = task_current();
    struct thing thing = {};

    thing_set(&thing, WAY_UNIX, address_of(listener));
    task_use(task, &thing, USE_READ);
    give_to(task, WAY_UNIX,
            key_of(WAY_UNIX, address_of(client) + address_of(server)));
    return 0;
}

SEC("lsm/unix_may_send")
int BPF_PROG(on_unix_send, struct socket *sender, struct socket *receiver)
{
    struct thing thing = {};

    thing_set(&thing, WAY_UNIX, address_of(receiver->sk));
    task_use(task_current(), &thing, USE_READ);
    return 0;
}

static __always_inline bool is_nic(struct net_device *device)
{
    return device->dev.parent && !device->rtnl_link_ops;
}

static __always_inline bool is_loopback(struct net_device *device)
{
    return device->flags & IFF_LOOPBACK;
}

/* Whatever has this @port may be about to hear anything from @peer_port. */
__noinline int distrust_end(__u16 port, __u16 peer_port)
{
    object_raise_to_latest(tcp_key(port, peer_port));
    object_raise_to_latest(key_of(SPACE_TCP_LISTEN, port));
    return object_raise_to_latest(key_of(WAY_UDP, port));
}

#define DISTRUST(connection, direction)                                     \
    distrust_end(                                                           \
        bpf_ntohs(FETCH(connection, tuplehash[direction].tuple.src.u.all)), \
        bpf_ntohs(FETCH(connection, tuplehash[direction].tuple.dst.u.all)))

/*
 * Under NAT, the two ends know each other by different ports.  A packet has
 * lost its conntrack entry by the time that it reaches a socket's hook.
 */
SEC("tp_btf/netif_rx")
int BPF_PROG(on_local_packet, struct sk_buff *packet)
{
    struct nf_conn *connection = (void *)(packet->_nfct & ~NFCT_INFOMASK);

    if (connection && is_loopback(packet->dev) &&
        FETCH(connection, status) & IPS_NAT_MASK) {
        DISTRUST(connection, 0);
        DISTRUST(connection, 1);
    }
    return 0;
}

static __always_inline void receive_segment(struct sock *sk,
                                            struct sk_buff *packet)
{
    struct tcp_header header = {};
    __u64 connection, listener;
    __u16 port;

    bpf_probe_read_kernel(&header, sizeof(header), packet->data);
    port = bpf_ntohs(header.destination);
    connection = tcp_key(port, bpf_ntohs(header.source));
    listener = key_of(SPACE_TCP_LISTEN, port);

    /* A reset can tell of a listener that has gone. */
    if (!is_loopback(packet->dev) || header.flags & TCP_RST) {
        object_raise_to_latest(connection);
        if (sk->__sk_common.skc_state == BPF_TCP_LISTEN) {
            object_raise_to_latest(listener);
        }
    } else if ((header.flags & (TCP_SYN | TCP_ACK)) == TCP_SYN) {
        object_forward(key_of(SPACE_TCP_CONNECT, port), listener);
        object_forward(listener, connection);
    }
}

/* Runs in the network's context, on behalf of no task. */
SEC("lsm/socket_sock_rcv_skb")
int BPF_PROG(on_packet, struct sock *sk, struct sk_buff *packet)
{
    __u16 family = sk->__sk_common.skc_family, port = sk->__sk_common.skc_num;

    if (family != AF_INET && family != AF_INET6) {
        return 0;
    }
    if (sk->sk_protocol == IPPROTO_TCP) {
        if (!is_nic(packet->dev) && sk->sk_type == SOCK_STREAM) {
            receive_segment(sk, packet);
        }
    } else if (sk->sk_protocol == IPPROTO_UDP) {
        /* A local broadcast or multicast arrives as if from the NIC. */
        if (is_nic(packet->dev) || is_loopback(packet->dev)) {
            object_forward(key_of(SPACE_UDP_SENT, port), key_of(WAY_UDP, port));
        } else {
            object_raise_to_latest(key_of(WAY_UDP, port));
        }
    }
    return 0;
}

#endif
