/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The addresses of the hosts that rules name.  They come from the answers to
 * the guest's own lookups, since a name can have other addresses for each who
 * asks.  Not thread-safe.
 */
#ifndef SPECULATION_CORE_NET_HOSTS_H
#define SPECULATION_CORE_NET_HOSTS_H

#include "speculation/core/net/dns.h"
#include "speculation/core/net/segment.h"

/* Further ones are not learnt. */
#define HOST_MAX_ADDRESSES 256
#define HOST_MAX_ALIASES 16
/* The answer to an older one teaches nothing. */
#define HOSTS_MAX_LOOKUPS 256

typedef struct Host {
    GPtrArray *names;  /* of strings: its own, then its aliases */
    GArray *addresses; /* of Address */
    unsigned users;
} Host;

typedef struct Lookup {
    struct specvm_flow flow;
    uint16_t id;
} Lookup;

/* All zero is a table without hosts. */
typedef struct Hosts {
    GSList *hosts;
    Lookup lookups[HOSTS_MAX_LOOKUPS];
    unsigned next_lookup;
} Hosts;

/* All users of a name share what is learnt of it, until the last has gone. */
Host *hosts_get(Hosts *hosts, const DnsName *name);
void hosts_put(Hosts *hosts, Host *host);

bool host_is_called(const Host *host, const DnsName *name);

/* Whether @packet is a lookup, and of what. */
bool packet_is_lookup(const Packet *packet, DnsQuestion *question);

/* Whether @packet looks up one of the hosts. */
bool hosts_are_looked_up(const Hosts *hosts, const Packet *packet);

/* @packet leaves the guest. */
void hosts_note_output(Hosts *hosts, const Packet *packet);

/*
 * The guest has received @packet, whose segment is turned.  Returns whether it
 * answers a lookup that has left.
 */
bool hosts_note_input(Hosts *hosts, const Packet *packet);

#endif
