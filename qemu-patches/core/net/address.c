/* SPDX-License-Identifier: GPL-2.0-or-later */
/* An IP address, or a network of them. */
#include "speculation/core/net/address.h"

#include <arpa/inet.h>
#include <string.h>

static int version_bits(int ip_version)
{
    return ip_version == 4 ? 32 : 128;
}

Address address_of(int ip_version, const void *bytes)
{
    Address address = { .ip_version = ip_version,
                        .bits = version_bits(ip_version) };

    memcpy(address.bytes, bytes, address.bits / 8);
    return address;
}

bool address_parse(Address *address, const char *text)
{
    g_auto(GStrv) parts = g_strsplit(text, "/", 2);
    bool is_ipv6 = strchr(text, ':');
    uint8_t bytes[16];
    guint64 bits;

    if (!parts[0] ||
        inet_pton(is_ipv6 ? AF_INET6 : AF_INET, parts[0], bytes) != 1) {
        return false;
    }
    *address = address_of(is_ipv6 ? 6 : 4, bytes);
    if (parts[1]) {
        if (!g_ascii_string_to_unsigned(parts[1], 10, 0, address->bits, &bits,
                                        NULL)) {
            return false;
        }
        address->bits = bits;
    }
    return true;
}

char *address_format(const Address *address)
{
    char text[INET6_ADDRSTRLEN];

    inet_ntop(address->ip_version == 4 ? AF_INET : AF_INET6, address->bytes,
              text, sizeof(text));
    return address->bits == version_bits(address->ip_version)
               ? g_strdup(text)
               : g_strdup_printf("%s/%d", text, address->bits);
}

static bool network_contains(const Address *network, const Address *address)
{
    int whole = network->bits / 8, rest = network->bits % 8;

    return network->ip_version == address->ip_version &&
           !memcmp(network->bytes, address->bytes, whole) &&
           (!rest ||
            !((network->bytes[whole] ^ address->bytes[whole]) >> (8 - rest)));
}

bool addresses_contain(const GArray *networks, const Address *address)
{
    for (guint i = 0; i < networks->len; i++) {
        if (network_contains(&g_array_index(networks, Address, i), address)) {
            return true;
        }
    }
    return false;
}
