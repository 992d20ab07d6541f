/* SPDX-License-Identifier: GPL-2.0-or-later */
/* An IP address, or a network of them. */
#ifndef SPECULATION_CORE_NET_ADDRESS_H
#define SPECULATION_CORE_NET_ADDRESS_H

#include <glib.h>
#include <stdbool.h>
#include <stdint.h>

typedef struct Address {
    uint8_t ip_version;
    uint8_t bits; /* that count */
    uint8_t bytes[16];
} Address;

Address address_of(int ip_version, const void *bytes);

/* Takes "ADDRESS" and "ADDRESS/BITS". */
bool address_parse(Address *address, const char *text);

/* Free it with g_free(). */
char *address_format(const Address *address);

/* Whether one of @networks, an array of Address, contains @address. */
bool addresses_contain(const GArray *networks, const Address *address);

#endif
