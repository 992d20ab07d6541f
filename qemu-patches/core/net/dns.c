/* SPDX-License-Identifier: GPL-2.0-or-later */
/* DNS queries and their answers. */
#include "speculation/core/net/dns.h"

#include "speculation/core/bytes.h"

#define MAX_LABEL 63
#define POINTER_BITS 0xc0
#define FLAG_RESPONSE 0x8000
#define OPCODE_BITS 0x7800
#define CLASS_INTERNET 1
#define SRV_NUMBERS_BYTES 6
/* Room for a cookie (RFC 7873) and a client's subnet (RFC 7871). */
#define MAX_EDNS_OPTIONS 68

enum {
    TYPE_A = 1,
    TYPE_CNAME = 5,
    TYPE_AAAA = 28,
    TYPE_SRV = 33,
    TYPE_OPT = 41,
    TYPE_HTTPS = 65,
};

typedef struct Message {
    const uint8_t *start;
    size_t size;
    ByteReader rest; /* after the question */
    uint16_t flags;
    uint16_t answers, authorities, additions;
    uint16_t type; /* of the question */
} Message;

static bool label_append(DnsName *name, const char *label, size_t length)
{
    size_t used = strlen(name->text);

    if (!length || length > MAX_LABEL ||
        used + !!used + length > DNS_MAX_NAME) {
        return false;
    }
    if (used) {
        name->text[used++] = '.';
    }
    for (size_t i = 0; i < length; i++) {
        if (!g_ascii_isalnum(label[i]) && label[i] != '-' && label[i] != '_') {
            return false;
        }
        name->text[used++] = g_ascii_tolower(label[i]);
    }
    name->text[used] = '\0';
    return true;
}

bool dns_name_parse(DnsName *name, const char *text)
{
    size_t length;

    name->text[0] = '\0';
    for (;; text += length + 1) {
        length = strcspn(text, ".");
        if (!label_append(name, text, length)) {
            return false;
        }
        if (!text[length] || !text[length + 1]) {
            /* A last label of digits makes it a mistyped address. */
            return strspn(text, "0123456789") < length;
        }
    }
}

/* Pointers must lead back, to before @limit, which makes them end. */
static bool name_read(const Message *message, ByteReader *reader, size_t limit,
                      DnsName *name)
{
    ByteReader elsewhere;
    uint8_t length;

    name->text[0] = '\0';
    while ((length = bytes_get(reader, 1))) {
        const uint8_t *label;

        if ((length & POINTER_BITS) == POINTER_BITS) {
            size_t to = (length & ~POINTER_BITS) << 8 | bytes_get(reader, 1);

            if (reader->overrun || to >= limit) {
                return false;
            }
            limit = to;
            elsewhere = (ByteReader){ .at = message->start + to,
                                      .left = message->size - to };
            reader = &elsewhere;
        } else if (!(label = bytes_take(reader, length)) ||
                   !label_append(name, (const char *)label, length)) {
            return false;
        }
    }
    return !reader->overrun;
}

/* apt asks for these before it connects. */
static bool name_strip_service(DnsName *name)
{
    static const char *const services[] = { "_http._tcp.", "_https._tcp." };

    for (size_t i = 0; i < G_N_ELEMENTS(services); i++) {
        if (g_str_has_prefix(name->text, services[i])) {
            const char *host = name->text + strlen(services[i]);

            memmove(name->text, host, strlen(host) + 1);
            return true;
        }
    }
    return false;
}

static bool message_open(Message *message, DnsQuestion *question,
                         const uint8_t *bytes, size_t size)
{
    ByteReader *reader = &message->rest;
    uint16_t questions;

    *message = (Message){ .start = bytes,
                          .size = size,
                          .rest = { .at = bytes, .left = size } };
    question->id = bytes_get_be16(reader);
    message->flags = bytes_get_be16(reader);
    questions = bytes_get_be16(reader);
    message->answers = bytes_get_be16(reader);
    message->authorities = bytes_get_be16(reader);
    message->additions = bytes_get_be16(reader);
    if (questions != 1 || message->flags & OPCODE_BITS ||
        !name_read(message, reader, 0, &question->name)) {
        return false;
    }
    message->type = bytes_get_be16(reader);
    if (bytes_get_be16(reader) != CLASS_INTERNET) {
        return false;
    }
    if (message->type == TYPE_SRV) {
        return name_strip_service(&question->name);
    }
    return message->type == TYPE_A || message->type == TYPE_AAAA ||
           message->type == TYPE_CNAME || message->type == TYPE_HTTPS;
}

/* Takes what follows a record's name.  Returns its type, or 0. */
static uint16_t record_read(ByteReader *reader, ByteReader *data)
{
    uint16_t type = bytes_get_be16(reader);

    bytes_take(reader, 2 + 4); /* class, and time to live */
    *data = (ByteReader){ .left = bytes_get_be16(reader) };
    data->at = bytes_take(reader, data->left);
    return reader->overrun ? 0 : type;
}

bool dns_parse_query(DnsQuestion *question, const uint8_t *bytes, size_t size)
{
    Message message;
    ByteReader options;

    if (!message_open(&message, question, bytes, size) ||
        message.flags & FLAG_RESPONSE || message.answers ||
        message.authorities || message.additions > 1) {
        return false;
    }
    if (message.additions &&
        (bytes_get(&message.rest, 1) ||
         record_read(&message.rest, &options) != TYPE_OPT ||
         options.left > MAX_EDNS_OPTIONS)) {
        return false;
    }
    return !message.rest.left;
}

bool dns_parse_response(DnsQuestion *question, const uint8_t *bytes,
                        size_t size)
{
    Message message;

    return message_open(&message, question, bytes, size) &&
           message.flags & FLAG_RESPONSE;
}

void dns_foreach_answer(const uint8_t *bytes, size_t size,
                        const DnsAnswerOps *ops, void *opaque)
{
    DnsQuestion question;
    Message message;

    if (!message_open(&message, &question, bytes, size)) {
        return;
    }
    while (message.answers--) {
        size_t start = size - message.rest.left;
        ByteReader data;
        uint16_t type;
        DnsName name;

        if (!name_read(&message, &message.rest, start, &name) ||
            !(type = record_read(&message.rest, &data))) {
            return;
        }
        if ((type == TYPE_A && data.left == 4) ||
            (type == TYPE_AAAA && data.left == 16)) {
            Address address = address_of(type == TYPE_A ? 4 : 6, data.at);

            ops->address(&address, opaque);
        } else if (type == TYPE_CNAME || type == TYPE_SRV) {
            start = data.at - bytes;
            bytes_take(&data, type == TYPE_SRV ? SRV_NUMBERS_BYTES : 0);
            if (name_read(&message, &data, start, &name) && name.text[0]) {
                ops->alias(&name, opaque);
            }
        }
    }
}
