/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The addresses of the hosts that rules name. */
#include "speculation/core/net/hosts.h"

#include <string.h>

Host *hosts_get(Hosts *hosts, const DnsName *name)
{
    Host *host;

    for (GSList *link = hosts->hosts; link; link = link->next) {
        host = link->data;
        if (g_str_equal(host->names->pdata[0], name->text)) {
            host->users++;
            return host;
        }
    }
    host = g_new(Host, 1);
    *host = (Host){
        .names = g_ptr_array_new_with_free_func(g_free),
        .addresses = g_array_new(false, false, sizeof(Address)),
        .users = 1,
    };
    g_ptr_array_add(host->names, g_strdup(name->text));
    hosts->hosts = g_slist_prepend(hosts->hosts, host);
    return host;
}

void hosts_put(Hosts *hosts, Host *host)
{
    if (--host->users) {
        return;
    }
    hosts->hosts = g_slist_remove(hosts->hosts, host);
    g_ptr_array_unref(host->names);
    g_array_unref(host->addresses);
    g_free(host);
    if (!hosts->hosts) {
        *hosts = (Hosts){};
    }
}

bool host_is_called(const Host *host, const DnsName *name)
{
    return g_ptr_array_find_with_equal_func(host->names, name->text,
                                            g_str_equal, NULL);
}

static bool packet_is_dns(const Packet *packet)
{
    return packet->kind == PACKET_UDP &&
           GUINT16_FROM_BE(packet->segment.flow.remote_port) == DNS_PORT;
}

bool packet_is_lookup(const Packet *packet, DnsQuestion *question)
{
    return packet_is_dns(packet) &&
           dns_parse_query(question, packet->data, packet->data_bytes);
}

static bool hosts_find_lookup(const Hosts *hosts, const Packet *packet,
                              DnsQuestion *question)
{
    if (hosts->hosts && packet_is_lookup(packet, question)) {
        for (GSList *link = hosts->hosts; link; link = link->next) {
            if (host_is_called(link->data, &question->name)) {
                return true;
            }
        }
    }
    return false;
}

bool hosts_are_looked_up(const Hosts *hosts, const Packet *packet)
{
    DnsQuestion question;

    return hosts_find_lookup(hosts, packet, &question);
}

void hosts_note_output(Hosts *hosts, const Packet *packet)
{
    DnsQuestion question;

    if (hosts_find_lookup(hosts, packet, &question)) {
        hosts->lookups[hosts->next_lookup++ % HOSTS_MAX_LOOKUPS] =
            (Lookup){ packet->segment.flow, question.id };
    }
}

static void host_learn_address(const Address *address, void *opaque)
{
    Host *host = opaque;

    if (host->addresses->len < HOST_MAX_ADDRESSES &&
        !addresses_contain(host->addresses, address)) {
        g_array_append_vals(host->addresses, address, 1);
    }
}

static void host_learn_alias(const DnsName *name, void *opaque)
{
    Host *host = opaque;

    if (host->names->len <= HOST_MAX_ALIASES && !host_is_called(host, name)) {
        g_ptr_array_add(host->names, g_strdup(name->text));
    }
}

static bool hosts_await(const Hosts *hosts, const struct specvm_flow *flow,
                        uint16_t id)
{
    for (int i = 0; i < HOSTS_MAX_LOOKUPS; i++) {
        const Lookup *lookup = &hosts->lookups[i];

        if (lookup->id == id && !memcmp(&lookup->flow, flow, sizeof(*flow))) {
            return true;
        }
    }
    return false;
}

bool hosts_note_input(Hosts *hosts, const Packet *packet)
{
    static const DnsAnswerOps learn = { host_learn_address, host_learn_alias };
    DnsQuestion question;

    if (!packet_is_dns(packet) ||
        !dns_parse_response(&question, packet->data, packet->data_bytes) ||
        !hosts_await(hosts, &packet->segment.flow, question.id)) {
        return false;
    }
    for (GSList *link = hosts->hosts; link; link = link->next) {
        if (host_is_called(link->data, &question.name)) {
            dns_foreach_answer(packet->data, packet->data_bytes, &learn,
                               link->data);
        }
    }
    return true;
}
