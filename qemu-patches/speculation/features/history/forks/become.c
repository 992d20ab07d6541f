/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The other end of speculation-share: a fork, or a QEMU that exports disks. */
#include "qemu/osdep.h"
#include <poll.h>
#include "block/block_int.h"
#include "qapi/error.h"
#include "qapi/qapi-commands-speculation-history.h"
#include "qemu/bitmap.h"
#include "qemu/main-loop.h"
#include "system/block-backend.h"
#include "system/runstate.h"
#include "system/system.h"
#include "speculation/base/blockers.h"
#include "speculation/base/config.h"
#include "speculation/base/controller-link.h"
#include "speculation/features/history/archive/jobs.h"
#include "speculation/features/history/forks/become.h"
#include "speculation/features/history/keep/head.h"
#include "speculation/features/history/keep/replace.h"
#include "speculation/state/disk/disk.h"
#include "speculation/state/disk/disks.h"

/* A parent answers at once, unless its own storage stalls. */
#define PARENT_TIMEOUT_S 600

typedef struct Arrival {
    int socket;
    Inheritance got;
    GBytes *head;
    GPtrArray *chunks; /* of WireMessage */
} Arrival;

static const Inheritance *inheritance;
static bool has_begun;

const Inheritance *become_inheritance(void)
{
    return qatomic_load_acquire(&inheritance);
}

/* Receiving */

static uint64_t disk_blocks(const SharedDisk *disk)
{
    return DIV_ROUND_UP(disk->size, STORE_BLOCK);
}

static bool arrival_add_disk(Arrival *arrival, WireMessage *message,
                             Error **errp)
{
    g_autofree char *name = g_strndup(
        g_bytes_get_data(message->data, NULL) ?: "", message->header.length);
    SharedDisk *disk = g_new(SharedDisk, 1);

    *disk = (SharedDisk){
        .name = g_utf8_make_valid(name, -1),
        .place = arrival->got.disks->len,
        .size = message->header.first,
        .is_encrypted = message->header.second,
        .layers = layers_array_new(),
        .parent = -1,
    };
    g_ptr_array_add(arrival->got.disks, disk);
    return disk->size <= BDRV_MAX_LENGTH || wire_fail(errp);
}

static bool arrival_add_layer(Arrival *arrival, WireMessage *message,
                              Error **errp)
{
    GPtrArray *disks = arrival->got.disks;
    SharedDisk *disk = disks->len ? disks->pdata[disks->len - 1] : NULL;
    DiskLayer *layer;

    if (!disk) {
        return wire_fail(errp);
    }
    layer = layer_receive(message, disk_blocks(disk), errp);
    if (layer) {
        g_ptr_array_add(disk->layers, layer);
    }
    return layer;
}

static bool arrival_take(Arrival *arrival, WireMessage **owner, Error **errp)
{
    WireMessage *message = *owner;

    switch (message->header.type) {
    case WIRE_HEAD:
        g_clear_pointer(&arrival->head, g_bytes_unref);
        arrival->head = g_bytes_ref(message->data);
        arrival->got.origin = message->header.first;
        return true;
    case WIRE_TEMPLATE:
        if (arrival->got.template < 0) {
            arrival->got.template = message->fd;
            message->fd = -1;
        }
        return true;
    case WIRE_DISK:
        return arrival_add_disk(arrival, message, errp);
    case WIRE_LAYER:
        return arrival_add_layer(arrival, message, errp);
    default:
        g_ptr_array_add(arrival->chunks, g_steal_pointer(owner));
        return wire_chunk(message, errp);
    }
}

static Arrival *arrival_new(int socket)
{
    Arrival *arrival = g_new(Arrival, 1);

    *arrival = (Arrival){
        .socket = socket,
        .got = { .template = -1, .disks = g_ptr_array_new() },
        .chunks =
            g_ptr_array_new_with_free_func((GDestroyNotify)wire_message_free),
    };
    return arrival;
}

/* Waits until the other end has closed, or with @events has sent something. */
static bool socket_has_closed(int socket, short events)
{
    struct pollfd wanted = { socket, POLLRDHUP | events };
    char byte;

    RETRY_ON_EINTR(poll(&wanted, 1, -1));
    return !events || !recv(socket, &byte, 1, MSG_PEEK | MSG_DONTWAIT);
}

static void quit_now(void *opaque)
{
    qemu_system_shutdown_request(SHUTDOWN_CAUSE_HOST_ERROR);
}

/* A racer is of no use once its race is over, whatever has ended that. */
static void *quit_with_parent(void *socket)
{
    socket_has_closed(GPOINTER_TO_INT(socket), 0);
    aio_bh_schedule_oneshot(iohandler_get_aio_context(), quit_now, NULL);
    return NULL;
}

/* The parent may take long to get ready. */
static bool arrival_receive(Arrival *arrival, Error **errp)
{
    wire_set_timeout(arrival->socket, 0);
    for (;;) {
        g_autoptr(WireMessage) message = wire_receive(arrival->socket, errp);

        if (message && message->header.type == WIRE_END) {
            for (guint i = 0; i < arrival->got.disks->len; i++) {
                SharedDisk *disk = arrival->got.disks->pdata[i];

                disk->parent = message->header.first ? arrival->socket : -1;
            }
            wire_set_timeout(arrival->socket, PARENT_TIMEOUT_S);
            return true;
        }
        if (!message || !arrival_take(arrival, &message, errp)) {
            return false;
        }
    }
}

/* A fork */

static bool become_map_ram(Arrival *arrival, Error **errp)
{
    g_autoptr(GPtrArray) rams = spec_ram_list();
    uint64_t offset = 0;

    for (guint i = 0; i < rams->len; i++) {
        SpecRam *ram = rams->pdata[i];

        if (!ram_map_use_template(&ram->map, arrival->got.template, offset,
                                  errp)) {
            return false;
        }
        offset += template_room(ram->pages);
    }
    if (lseek(arrival->got.template, 0, SEEK_END) != offset) {
        return wire_fail(errp);
    }
    for (guint i = 0; i < arrival->chunks->len; i++) {
        const Chunk *chunk = wire_chunk(arrival->chunks->pdata[i], NULL);

        for (size_t index = 0; index < chunk->count; index++) {
            if (!chunk_write_ram(chunk, index, rams, errp)) {
                return false;
            }
        }
    }
    return true;
}

static void become_block_changes(BlockDriverState *top)
{
    static Error *reason;

    if (!reason) {
        error_setg(&reason, "a fork's disk has no image, and ends with it. Use "
                            "'specvm keep' and 'specvm export'");
    }
    bdrv_op_block(top, BLOCK_OP_TYPE_EXTERNAL_SNAPSHOT, reason);
    bdrv_op_block(top, BLOCK_OP_TYPE_MIRROR_SOURCE, reason);
    bdrv_op_block(top, BLOCK_OP_TYPE_RESIZE, reason);
}

/*
 * Below a raw top node, which is the one that a management layer knows.  For
 * UEFI's variables, a newer libvirt has no such node, and never names the file.
 */
static bool become_attach_disk(SharedDisk *disk, BlockBackend *blk,
                               Error **errp)
{
    BlockDriverState *top = blk_bs(blk), *bs;
    bool is_bare = top->drv->protocol_name, ok;

    if (!is_bare && strcmp(top->drv->format_name, "raw")) {
        error_setg(errp, "its disk '%s' has to be raw", disk->name);
        return false;
    }
    disk->own = layer_new(disk_blocks(disk), disk->is_encrypted, errp);
    bs = disk->own ? shared_disk_open(disk, NULL, errp) : NULL;
    if (!bs) {
        return false;
    }
    ok = bdrv_try_change_aio_context(bs, bdrv_get_aio_context(top), NULL,
                                     errp) >= 0 &&
         bdrv_replace_child_bs(is_bare ? (BdrvChild *)blk_root(blk) : top->file,
                               bs, errp) >= 0;
    if (ok) {
        become_block_changes(is_bare ? bs : top);
    }
    bdrv_unref(bs);
    if (ok && !is_bare) {
        bdrv_graph_wrlock();
        bdrv_refresh_limits(top, NULL, &error_abort);
        bdrv_graph_wrunlock();
    }
    return ok;
}

static bool become_step_load(void *opaque, Error **errp)
{
    g_autoptr(GPtrArray) backends = disks_list();
    Arrival *arrival = opaque;
    GPtrArray *disks = arrival->got.disks;
    g_autoptr(Checkpoint) checkpoint = NULL;
    CheckpointLoad load = {};

    if (!runstate_check(RUN_STATE_PRELAUNCH)) {
        error_setg(errp, "this VM has run. Start it with -S");
        return false;
    }
    if (!arrival->head || arrival->got.template < 0) {
        return wire_fail(errp);
    }
    checkpoint = head_decode(arrival->head, SUCCESSOR_FORK, errp);
    if (!checkpoint || (disks->len != backends->len && !wire_fail(errp)) ||
        !become_map_ram(arrival, errp)) {
        return false;
    }
    for (guint i = 0; i < disks->len; i++) {
        if (!become_attach_disk(disks->pdata[i], backends->pdata[i], errp)) {
            return false;
        }
    }
    if (!checkpoint_load(g_steal_pointer(&checkpoint), &load, errp)) {
        return false;
    }
    arrival->got.description = g_bytes_ref(head_own_description());
    qatomic_store_release(&inheritance, &arrival->got);
    vm_start();
    checkpoint_finish_load(&load);
    spec_disk_command_end();
    return true;
}

/* The socket stays open, which tells the parent that its template is in use.
 */
static bool become_run(void *opaque, SpeculationJobState *result, Error **errp)
{
    Arrival *arrival = opaque;
    QemuThread thread;
    bool ok;

    job_set_socket(arrival->socket);
    /* Whoever has started this QEMU ahead has gone. */
    if (socket_has_closed(arrival->socket, POLLIN)) {
        quit_with_parent(GINT_TO_POINTER(arrival->socket));
    }
    ok = arrival_receive(arrival, errp) &&
         job_on_main(become_step_load, arrival, errp);
    job_set_socket(-1);
    if (ok && arrival->got.origin) {
        qemu_thread_create(&thread, "spec-racer", quit_with_parent,
                           GINT_TO_POINTER(arrival->socket),
                           QEMU_THREAD_DETACHED);
    }
    g_clear_pointer(&arrival->chunks, g_ptr_array_unref);
    g_clear_pointer(&arrival->head, g_bytes_unref);
    return ok;
}

SpeculationJob *qmp_speculation_become(const char *fd, Error **errp)
{
    int socket;

    if (!spec_qmp_check_object(errp)) {
        return NULL;
    }
    if (!spec_config->fork || has_begun) {
        error_setg(errp, "Only a new VM with fork=on can become a fork");
        return NULL;
    }
    socket = spec_take_socket(fd, errp);
    has_begun = socket >= 0;
    return has_begun ? job_submit(become_run, arrival_new(socket),
                                  g_strdup("become a fork"))
                     : NULL;
}

GArray *become_list_changes(void)
{
    GArray *keys = g_array_new(false, false, sizeof(uint64_t));
    g_autoptr(GPtrArray) rams = spec_ram_list();

    for (guint i = 0; i < rams->len; i++) {
        SpecRam *ram = rams->pdata[i];
        g_autofree unsigned long *copies = bitmap_new(ram->pages);

        ram_map_find_copies(&ram->map, 0, ram->pages, copies);
        for (size_t page = 0;
             (page = find_next_bit(copies, ram->pages, page)) < ram->pages;
             page++) {
            uint64_t key = key_of_ram(i, page);

            g_array_append_val(keys, key);
        }
    }
    for (guint i = 0; i < inheritance->disks->len; i++) {
        layer_list(((SharedDisk *)inheritance->disks->pdata[i])->own, i, keys);
    }
    return keys;
}

static bool become_allow(const char *what, Error **errp)
{
    if (!inheritance) {
        error_setg(errp, "Cannot %s before this VM has become a fork", what);
    }
    return inheritance;
}

/* Now, while a fork that is started ahead has nothing to do. */
static void become_describe(Notifier *notifier, void *data)
{
    head_own_description();
}

void become_init(void)
{
    static Notifier machine_done = { .notify = become_describe };

    if (spec_config->fork) {
        /* No session for disks that are about to be replaced. */
        spec_disk_command_begin();
        spec_blocker_add(SPEC_ACTION_BEGIN, become_allow);
        qemu_add_machine_init_done_notifier(&machine_done);
    }
}

/* Without a machine */

SpeculationPointDiskList *qmp_speculation_open_point(const char *fd,
                                                     Error **errp)
{
    g_autoptr(SpeculationPointDiskList) list = NULL;
    SpeculationPointDiskList **tail = &list;
    int socket = spec_take_socket(fd, errp);
    Arrival *arrival = socket < 0 ? NULL : arrival_new(socket);

    if (!arrival || !arrival_receive(arrival, errp)) {
        return NULL;
    }
    for (guint i = 0; i < arrival->got.disks->len; i++) {
        g_autofree char *node = g_strdup_printf("point%u", i);
        SharedDisk *disk = arrival->got.disks->pdata[i];
        BlockDriverState *bs = shared_disk_open(disk, node, errp);
        SpeculationPointDisk *info;

        if (!bs) {
            return NULL;
        }
        bdrv_set_monitor_owned(bs);
        info = g_new(SpeculationPointDisk, 1);
        *info = (SpeculationPointDisk){ g_steal_pointer(&node),
                                        g_strdup(disk->name), disk->size,
                                        disk->is_encrypted };
        QAPI_LIST_APPEND(tail, info);
    }
    return g_steal_pointer(&list);
}
