/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * QEMU's own name for an RBD image or iSCSI LUN is its options as JSON.  Those
 * may have a password, and ids that libvirt numbers anew at each start.
 */
#include "qemu/osdep.h"

#include "block/block_int.h"
#include "qobject/qdict.h"
#include "qobject/qjson.h"
#include "qobject/qlist.h"
#include "qobject/qnum.h"
#include "qobject/qstring.h"
#include "speculation/state/disk/image/address.h"

#define ISCSI_PORT ":3260"

/* Empty if it is not given. */
static char *address_option(BlockDriverState *bs, const char *key)
{
    QNum *number = qobject_to(QNum, qdict_get(bs->options, key));

    return number ? qnum_to_string(number)
                  : g_strdup(qdict_get_try_str(bs->options, key) ?: "");
}

static char *address_of_iscsi(BlockDriverState *bs)
{
    g_autofree char *portal = address_option(bs, "portal");
    g_autofree char *target = address_option(bs, "target");
    g_autofree char *lun = address_option(bs, "lun");
    bool has_port = strchr(strrchr(portal, ']') ?: portal, ':');

    return g_strdup_printf("iscsi://%s%s/%s/%s", portal,
                           has_port ? "" : ISCSI_PORT, target,
                           *lun ? lun : "0");
}

/* What a file name has as mon_host. */
static void address_add_named_monitors(BlockDriverState *bs, GPtrArray *hosts)
{
    const char *json = qdict_get_try_str(bs->options, "=keyvalue-pairs");
    g_autoptr(QList) pairs =
        qobject_to(QList, qobject_from_json(json ?: "[]", NULL));

    while (pairs && qlist_size(pairs) >= 2) {
        g_autoptr(QString) key = qobject_to(QString, qlist_pop(pairs));
        g_autoptr(QString) value = qobject_to(QString, qlist_pop(pairs));

        if (key && value && !strcmp(qstring_get_str(key), "mon_host")) {
            g_auto(GStrv) each = g_strsplit(qstring_get_str(value), ";", -1);

            for (char **host = each; *host; host++) {
                g_ptr_array_add(hosts, g_strdup(*host));
            }
        }
    }
}

static int address_compare(const void *a, const void *b)
{
    return strcmp(*(char *const *)a, *(char *const *)b);
}

/* They tell one cluster from another. */
static char *address_monitors(BlockDriverState *bs)
{
    g_autoptr(GPtrArray) hosts = g_ptr_array_new_with_free_func(g_free);

    for (unsigned i = 0;; i++) {
        g_autofree char *host_key = g_strdup_printf("server.%u.host", i);
        g_autofree char *port_key = g_strdup_printf("server.%u.port", i);
        g_autofree char *host = address_option(bs, host_key);
        g_autofree char *port = address_option(bs, port_key);
        GString *both;

        if (!*host) {
            break;
        }
        both = g_string_new(NULL);
        g_string_printf(both, strchr(host, ':') ? "[%s]" : "%s", host);
        /* libvirt's word for the default. */
        if (strcmp(port, "0")) {
            g_string_append_printf(both, ":%s", port);
        }
        g_ptr_array_add(hosts, g_string_free(both, false));
    }
    address_add_named_monitors(bs, hosts);
    g_ptr_array_sort(hosts, address_compare);
    g_ptr_array_add(hosts, NULL);
    return g_strjoinv(";", (char **)hosts->pdata);
}

/* Takes @value, and adds nothing if that is empty. */
static void address_add_rbd_part(GString *name, const char *prefix, char *value)
{
    g_string_append(name, *value ? prefix : "");
    for (const char *c = value; *c; c++) {
        if (strchr("\\:/@=", *c)) {
            g_string_append_c(name, '\\');
        }
        g_string_append_c(name, *c);
    }
    g_free(value);
}

static char *address_of_rbd(BlockDriverState *bs)
{
    GString *name = g_string_new(NULL);

    address_add_rbd_part(name, "rbd:", address_option(bs, "pool"));
    address_add_rbd_part(name, "/", address_option(bs, "namespace"));
    address_add_rbd_part(name, "/", address_option(bs, "image"));
    address_add_rbd_part(name, "@", address_option(bs, "snapshot"));
    address_add_rbd_part(name, ":id=", address_option(bs, "user"));
    address_add_rbd_part(name, ":conf=", address_option(bs, "conf"));
    address_add_rbd_part(name, ":mon_host=", address_monitors(bs));
    return g_string_free(name, false);
}

char *address_of_node(BlockDriverState *bs)
{
    const char *driver = bs->drv ? bs->drv->format_name : "";

    if (!strcmp(driver, "rbd")) {
        return address_of_rbd(bs);
    }
    if (!strcmp(driver, "iscsi") || !strcmp(driver, "iser")) {
        return address_of_iscsi(bs);
    }
    return g_strdup(bs->filename);
}
