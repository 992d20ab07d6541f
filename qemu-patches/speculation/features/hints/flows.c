/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Gives the classifier the guest's hints, and saves what has run ahead. */
#include "qemu/osdep.h"
#include "migration/qemu-file-types.h"
#include "migration/qemu-file.h"
#include "speculation/base/config.h"
#include "speculation/channels/net/packets.h"
#include "speculation/features/hints/flows.h"
#include "speculation/features/hints/shared.h"
#include "speculation/gate/source.h"
#include "speculation/hooks.h"

static Hints hints;

static void ports_add_all(Ports *ports, const uint16List *list)
{
    for (; list; list = list->next) {
        ports_add(ports, list->value);
    }
}

void flows_init(void)
{
    hints_init(&hints, shared_table());
    ports_add_all(&hints.past_explicit, spec_config->early_explicit);
    ports_add_all(&hints.past_replica, spec_config->early_replica);
    spec_classifier.hints = &hints;
}

void flows_set_enabled(bool enabled)
{
    hints.enabled = enabled;
}

void flows_raise_floor(MarkSource source, uint64_t mark)
{
    hints_raise_floor(&hints, source, mark);
}

/* A snapshot brings back unsynced writes whose marks have since committed. */
void flows_loaded(void)
{
    flows_raise_floor(MARK_MOUNT, spec_source_current(MARK_MOUNT));
}

/* A migration takes nothing back, and a rollback needs the present table. */
static int flows_put(QEMUFile *f, void *opaque, size_t size,
                     const VMStateField *field, JSONWriter *vmdesc)
{
    g_autoptr(GByteArray) bytes = early_flows_save(
        &spec_classifier.early, speculation_state_file != NULL);

    qemu_put_be32(f, bytes->len);
    qemu_put_buffer(f, bytes->data, bytes->len);
    return 0;
}

static int flows_get(QEMUFile *f, void *opaque, size_t size,
                     const VMStateField *field)
{
    uint32_t length = qemu_get_be32(f);
    g_autofree uint8_t *bytes = NULL;

    if (length > EARLY_FLOWS_MAX_SAVED_BYTES) {
        return -EINVAL;
    }
    bytes = g_malloc(length);
    if (qemu_get_buffer(f, bytes, length) != length) {
        return -EINVAL;
    }
    return speculation_is_restoring() ||
                   early_flows_take_over(&spec_classifier.early, bytes, length)
               ? 0
               : -EINVAL;
}

const VMStateInfo flows_vmstate_info = {
    .name = "early-flows",
    .get = flows_get,
    .put = flows_put,
};

void flows_query(SpeculationHintsInfo *info)
{
    const EarlyFlows *early = &spec_classifier.early;

    info->early_packets = hints.early_packets;
    info->early_bytes = hints.early_bytes;
    info->waited_packets = hints.waited_packets;
    info->early_connections = g_hash_table_size(early->flows) - early->doomed;
    info->reset_connections = early->resets;
}
