/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Gives each TCP segment the marks of its flow, where that is allowed. */
#include "qemu/osdep.h"
#include "migration/qemu-file-types.h"
#include "migration/qemu-file.h"
#include "qemu/bitmap.h"
#include "qemu/iov.h"
#include "qemu/timer.h"
#include "speculation/config.h"
#include "speculation/core/early-flows.h"
#include "speculation/hints.h"
#include "speculation/hooks.h"
#include "speculation/replica/status.h"
#include "flows.h"
#include "shared.h"

#define PORTS 65536
/* The longest headers that segment_parse() takes. */
#define HEADER_BYTES (SEGMENT_MAX_LINK_BYTES + 60 + 60)
/* Resets that are owed at about the same time share a pass over the table. */
#define WAKE_MS 1
#define MAX_SHOWN_ADDRESSES 4096

static bool early_release;
static EarlyFlows early;
static QEMUTimer *tick; /* NULL without the device */
static DECLARE_BITMAP(explicit_ports, PORTS);
static DECLARE_BITMAP(replica_ports, PORTS);
static GHashTable *shown_addresses; /* a set of segment_sender()'s keys */
static uint64_t mount_floor;
static uint64_t early_packets, early_bytes, waited_packets;

static int64_t flows_now_ms(void)
{
    return qemu_clock_get_ms(QEMU_CLOCK_VIRTUAL);
}

static void flows_tick(void *opaque)
{
    int64_t next_ms =
        early_flows_tick(&early, spec_output_committed(), flows_now_ms());

    if (next_ms != INT64_MAX) {
        timer_mod_anticipate(tick, next_ms);
    }
}

static void flows_wake(void)
{
    timer_mod_anticipate(tick, flows_now_ms() + WAKE_MS);
}

static void flows_send(const FlowKey *key, const Segment *segment,
                       bool to_guest)
{
    uint8_t frame[SEGMENT_MAX_BUILT_BYTES];
    size_t size = segment_build(segment, frame);

    if (to_guest) {
        spec_net_give_guest(key->nic, frame, size);
    } else {
        spec_net_give_peer(key->nic, frame, size);
    }
}

static const EarlyFlowsOps early_ops = {
    .send = flows_send,
    .doomed = spec_output_discard_flow,
    .wake = flows_wake,
};

static void ports_add(unsigned long *ports, const uint16List *list)
{
    for (; list; list = list->next) {
        set_bit(list->value, ports);
    }
}

void flows_init(void)
{
    early_flows_init(&early, &early_ops);
    shown_addresses = flow_table_new(g_free);
    tick = timer_new_ms(QEMU_CLOCK_VIRTUAL, flows_tick, NULL);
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

void flows_roll_back(uint64_t id)
{
    early_flows_roll_back(&early, id);
}

/* Without the page, the guest has not seen the marks rise. */
static bool flows_have_hints(void)
{
    return early_release && shared_has_page() && shared_table()->buckets;
}

static bool flows_learn_addresses(void)
{
    return spec_config->early_explicit && flows_have_hints();
}

bool spec_hints_watch_packets(void)
{
    return tick && (spec_output_holds_flows() ||
                    !early_flows_is_empty(&early) || flows_learn_addresses());
}

/* Once the link is lost, the standby may be answering the same clients. */
static bool flows_have_standby(void)
{
    return replica_status.state == SPECULATION_REPLICATION_STATE_PROTECTED;
}

/* Returns false if the segment must be dropped. */
static bool flows_decide(const FlowKey *key, const Segment *segment, Marks vm,
                         Marks *marks)
{
    uint16_t port = be16_to_cpu(segment->flow.local_port);
    EarlyRequest request = {
        .key = *key,
        .segment = segment,
        .past_explicit = test_bit(port, explicit_ports),
        .past_replica = test_bit(port, replica_ports) && flows_have_standby(),
        .vm = vm,
        .hinted = vm,
        .committed = spec_output_committed(),
        .now_ms = flows_now_ms(),
    };

    if (flows_have_hints()) {
        request.hinted =
            hint_table_marks(shared_table(), segment, vm, request.committed);
    }
    if (mount_floor > request.committed.of[MARK_MOUNT]) {
        request.hinted.of[MARK_MOUNT] = MAX(
            request.hinted.of[MARK_MOUNT], MIN(mount_floor, vm.of[MARK_MOUNT]));
    }
    return early_flows_outgoing(&early, &request, marks);
}

/* The packet has left, and no rollback can take it back. */
static void flows_note_shown(uint64_t nic, const Segment *segment, Marks vm)
{
    FlowKey key = { segment_sender(segment), nic };

    if (!flows_learn_addresses() || vm.of[MARK_EXPLICIT] ||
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
static void flows_hold_neighbour_reply(SpecChannel *channel, uint64_t nic,
                                       SpecItem *item, const Segment *reply)
{
    FlowKey key = { segment_sender(reply), nic };
    Marks vm = spec_channel_marks(channel);
    Marks marks = vm;

    if (g_hash_table_contains(shown_addresses, &key)) {
        marks = (Marks){};
        if (!spec_config->early_replica || !flows_have_standby()) {
            marks.of[MARK_REPLICA] = vm.of[MARK_REPLICA];
        }
        /* A rollback finds what it must discard by this mark. */
        if (!marks_cover(spec_output_committed(), marks) ||
            spec_output_holds_flow(&key)) {
            marks = vm;
        }
    }
    if (spec_output_hold_flow(channel, &key, item, marks)) {
        flows_note_shown(nic, reply, vm);
    }
}

static void flows_hold_segment(SpecChannel *channel, uint64_t nic,
                               SpecItem *item, const Segment *segment,
                               size_t size)
{
    FlowKey key = { segment->flow, nic };
    Marks vm = spec_channel_marks(channel);
    Marks marks;
    bool has_left;

    if (!flows_decide(&key, segment, vm, &marks)) {
        g_free(item);
        return;
    }
    has_left = spec_output_hold_flow(channel, &key, item, marks);
    if (has_left) {
        flows_note_shown(nic, segment, vm);
    }
    if (!marks_cover(spec_output_committed(), vm)) {
        early_packets += has_left;
        early_bytes += has_left ? size : 0;
        waited_packets += !has_left;
    }
}

bool spec_hints_hold(SpecChannel *channel, uint64_t nic, SpecItem *item,
                     size_t offset)
{
    /* Our copy: the guest could change its own after we have looked. */
    const uint8_t *frame = item->data + offset;
    size_t size = item->gate.bytes - offset;
    Segment segment;

    if (!shared_table()->buckets && !spec_hints_watch_packets()) {
        return false;
    }
    if (segment_parse(&segment, frame, size)) {
        flows_hold_segment(channel, nic, item, &segment, size);
        return true;
    }
    if (flows_learn_addresses() &&
        segment_parse_neighbour_reply(&segment, frame, size)) {
        flows_hold_neighbour_reply(channel, nic, item, &segment);
        return true;
    }
    return false;
}

void spec_hints_received(uint64_t nic, const struct iovec *iov, int iovcnt,
                         size_t offset)
{
    uint8_t headers[HEADER_BYTES];
    Segment segment;

    if (early.doomed && segment_parse(&segment, headers,
                                      iov_to_buf(iov, iovcnt, offset, headers,
                                                 sizeof(headers)))) {
        early_flows_incoming(&early, nic, &segment);
    }
}

/* A migration takes nothing back, and a rollback needs the present table. */
static int flows_put(QEMUFile *f, void *opaque, size_t size,
                     const VMStateField *field, JSONWriter *vmdesc)
{
    g_autoptr(GByteArray) bytes =
        early_flows_save(&early, speculation_state_file != NULL);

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
                   early_flows_take_over(&early, bytes, length)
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
    info->early_packets = early_packets;
    info->early_bytes = early_bytes;
    info->waited_packets = waited_packets;
    info->early_connections = g_hash_table_size(early.flows) - early.doomed;
    info->reset_connections = early.resets;
}
