/* SPDX-License-Identifier: GPL-2.0-or-later */
/* As much of DNS (RFC 1035) as it takes to follow a lookup.  All is untrusted.
 */
#ifndef SPECULATION_CORE_NET_DNS_H
#define SPECULATION_CORE_NET_DNS_H

#include "speculation/core/net/address.h"

#define DNS_PORT 53
#define DNS_MAX_NAME 253

/* In lower case, without a final dot, of letters, digits, '-' and '_'. */
typedef struct DnsName {
    char text[DNS_MAX_NAME + 1];
} DnsName;

typedef struct DnsQuestion {
    uint16_t id;
    DnsName name; /* without the "_http._tcp." or "_https._tcp." of SRV */
} DnsQuestion;

typedef struct DnsAnswerOps {
    void (*address)(const Address *address, void *opaque);

    /* The target of a CNAME or SRV record, which may be looked up next. */
    void (*alias)(const DnsName *name, void *opaque);
} DnsAnswerOps;

/* Returns false unless @text is a host's name, in any case. */
bool dns_name_parse(DnsName *name, const char *text);

/*
 * Returns false unless @message asks one question that a client asks before it
 * connects, and has nothing else but a short EDNS record.
 */
bool dns_parse_query(DnsQuestion *question, const uint8_t *message,
                     size_t size);

/* The question of a response.  Returns false if it is none. */
bool dns_parse_response(DnsQuestion *question, const uint8_t *message,
                        size_t size);

/* Visits a response's answers, up to the first that is cut or malformed. */
void dns_foreach_answer(const uint8_t *message, size_t size,
                        const DnsAnswerOps *ops, void *opaque);

#endif
