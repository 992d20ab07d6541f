/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Packets, written as hexadecimal digits with single spaces between bytes. */
#ifndef TESTS_CORE_HEX_H
#define TESTS_CORE_HEX_H

#include <glib.h>
#include <stdint.h>

static inline GByteArray *from_hex(const char *hex)
{
    GByteArray *bytes = g_byte_array_new();

    while (*hex) {
        uint8_t byte;

        hex += *hex == ' ';
        byte = g_ascii_xdigit_value(hex[0]) << 4 | g_ascii_xdigit_value(hex[1]);
        g_byte_array_append(bytes, &byte, 1);
        hex += 2;
    }
    return bytes;
}

#endif
