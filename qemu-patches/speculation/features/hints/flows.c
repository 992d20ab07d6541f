/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Gives each TCP segment the marks of its flow, where that is allowed. */
#include "qemu/osdep.h"
#include "migration/qemu-file-types.h"
#include "migration/qemu-file.h"
#include "qemu/bitmap.h"
#include "qemu/bswap.h"
#include "qemu/stats64.h"
#include "speculation/base/config.h"
#include "speculation/features/hints/flows.h"
#include "speculation/features/hints/hints.h"
#include "speculation/features/hints/shared.h"
#include "speculation/features/replica/status.h"
#include "speculation/features/rules/connections.h"
#include "speculation/hooks.h"

#define PORTS 65536
#define MAX_SHOWN_ADDRESSES 4096

static bool early_release;
static DECLARE_BITMAP(explicit_ports, PORTS);
static DECLARE_BITMAP(replica_ports, PORTS);
static GHashTable *shown_addresses; /* a set of segment_sender()'s keys */
static uint64_t mount_floor;
static Stat64 disk_floor;
static uint64_t early_packets, early_bytes, waited_packets;

static void ports_add(unsigned long *ports, const uint16List *list)
{
    for (; list; list = list->next) {
        set_bit(list->value, ports);
    }
}

void flows_init(void)
{
    shown_addresses = flow_table_new(g_free);
    ports_add(explicit_ports, spec_config->early_explicit);
    ports_add(replica_ports, spec_config->early_replica);
}

void flows_set_early_release(bool on)
{
    early_release = on;
}

/* A snapshot brings back unsynced writes whose marks have since committed. */
void flows_loaded(void)
{
    mount_floor = spec_output_marks().of[MARK_MOUNT];
}

void spec_hints_flushed_unseen(uint64_t mark)
{
    stat64_max(&disk_floor, mark);
}

/* Keeps a hint from going below @floor, which the guest does not know of. */
static void flows_raise(EarlyRequest *request, MarkSource source,
                        uint64_t floor)
{
    if (floor > request->committed.of[source]) {
        request->hinted.of[source] =
            MAX(request->hinted.of[source], MIN(floor, request->vm.of[source]));
    }
}

/* Without the page, the guest has not seen the marks rise. */
static bool flows_have_hints(void)
{
    return early_release && shared_has_page() && shared_table()->buckets;
}

bool spec_hints_learn_addresses(void)
{
    return spec_config->early_explicit && flows_have_hints();
}

bool spec_hints_have_table(void)
{
    return shared_table()->buckets;
}

/* Once the link is lost, the standby may be answering the same clients. */
static bool flows_have_standby(void)
{
    return replica_status.state == SPECULATION_REPLICATION_STATE_PROTECTED;
}

void spec_hints_advise(EarlyRequest *request)
{
    uint16_t port = be16_to_cpu(request->segment->flow.local_port);
    Marks vm = request->vm;

    request->past_explicit = test_bit(port, explicit_ports);
    request->past_replica =
        test_bit(port, replica_ports) && flows_have_standby();
    if (flows_have_hints()) {
        request->hinted = hint_table_marks(shared_table(), request->segment, vm,
                                           request->committed);
    }
    flows_raise(request, MARK_MOUNT, mount_floor);
    flows_raise(request, MARK_DISK, stat64_get(&disk_floor));
}

/* The packet has left, and no rollback can take it back. */
static void flows_note_shown(uint64_t nic, const Segment *segment, Marks vm)
{
    FlowKey key = { segment_sender(segment), nic };

    if (!spec_hints_learn_addresses() || vm.of[MARK_EXPLICIT] ||
        g_hash_table_contains(shown_addresses, &key)) {
        return;
    }
    if (g_hash_table_size(shown_addresses) == MAX_SHOWN_ADDRESSES) {
        g_hash_table_remove_all(shown_addresses);
    }
    g_hash_table_add(shown_addresses, g_memdup2(&key, sizeof(key)));
}

/*
 * A router that gets no answer for some seconds cuts off the services that run
 * ahead.  An answer for an address that all have seen tells nothing new.
 */
bool spec_hints_hold_neighbour_reply(SpecChannel *channel, uint64_t nic,
                                     SpecItem *item, Marks vm)
{
    Marks marks = vm;
    Segment reply;
    FlowKey key;

    if (!spec_hints_learn_addresses() ||
        !segment_parse_neighbour_reply(&reply, item->data + item->private,
                                       item->gate.bytes - item->private)) {
        return false;
    }
    key = (FlowKey){ segment_sender(&reply), nic };
    if (g_hash_table_contains(shown_addresses, &key)) {
        marks = (Marks){};
        if (!spec_config->early_replica || !flows_have_standby()) {
            marks.of[MARK_REPLICA] = vm.of[MARK_REPLICA];
        }
        /* A rollback finds what it must discard by this mark. */
        if (!marks_cover(spec_output_committed(), marks) ||
            spec_output_newest_of_flow(&key)) {
            marks = vm;
        }
    }
    if (spec_output_hold_flow(channel, &key, item, marks)) {
        flows_note_shown(nic, &reply, vm);
    }
    return true;
}

void spec_hints_note_segment(const EarlyRequest *request, size_t size,
                             bool has_left)
{
    if (has_left) {
        flows_note_shown(request->key.nic, request->segment, request->vm);
    }
    if (!marks_cover(spec_output_committed(), request->vm)) {
        early_packets += has_left;
        early_bytes += has_left ? size : 0;
        waited_packets += !has_left;
    }
}

/* A migration takes nothing back, and a rollback needs the present table. */
static int flows_put(QEMUFile *f, void *opaque, size_t size,
                     const VMStateField *field, JSONWriter *vmdesc)
{
    g_autoptr(GByteArray) bytes =
        early_flows_save(spec_connections(), speculation_state_file != NULL);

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
                   early_flows_take_over(spec_connections(), bytes, length)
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
    const EarlyFlows *early = spec_connections();

    info->early_packets = early_packets;
    info->early_bytes = early_bytes;
    info->waited_packets = waited_packets;
    info->early_connections = g_hash_table_size(early->flows) - early->doomed;
    info->reset_connections = early->resets;
}
