/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * speculation-share.  A job makes an offer of a point.  A thread for each other
 * QEMU sends that, and then serves its reads until it has gone.
 */
#include "qemu/osdep.h"
#include "qapi/error.h"
#include "qapi/qapi-commands-speculation-history.h"
#include "qemu/main-loop.h"
#include "speculation/base/blockers.h"
#include "speculation/base/clock.h"
#include "speculation/base/config.h"
#include "speculation/base/controller-link.h"
#include "speculation/features/history/archive/jobs.h"
#include "speculation/features/history/disks/view.h"
#include "speculation/features/history/forks/layer.h"
#include "speculation/features/history/forks/race.h"
#include "speculation/features/history/forks/template.h"
#include "speculation/features/history/keep/keep.h"
#include "speculation/features/history/keep/replace.h"

#define MAX_SOCKETS 256
/* After the last fork has gone, the next may soon need the template. */
#define LINGER_MS (120 * 1000)

typedef struct Offer {
    SpeculationShareUse use;
    uint64_t origin;
    Source *source;
    int template;
    GPtrArray *chunks; /* of Chunk: the pages that differ from it */
    GPtrArray *layers; /* for each disk; NULL if the other asks us */
} Offer;

typedef struct Share {
    Offer *offer;
    GArray *sockets;
    char *name;
    Keep *keep;
} Share;

typedef struct Peer {
    int socket;
    Offer *offer;
} Peer;

static unsigned peers; /* atomic */
static QEMUTimer linger_timer;

static void offer_clear(void *opaque)
{
    Offer *offer = opaque;

    g_clear_pointer(&offer->source, source_free);
    g_clear_pointer(&offer->layers, g_ptr_array_unref);
    g_ptr_array_unref(offer->chunks);
    if (offer->template >= 0) {
        close(offer->template);
    }
    points_retire_soon();
}

static void offer_unref(Offer *offer)
{
    g_atomic_rc_box_release_full(offer, offer_clear);
}

/* Serving */

static bool offer_send_disk(const Offer *offer, unsigned place, int socket)
{
    const PastDisk *disk = offer->source->disks->pdata[place];
    GPtrArray *layers = offer->layers ? offer->layers->pdata[place] : NULL;
    WireHeader header = { WIRE_DISK, 0, disk->size, disk->is_encrypted,
                          strlen(disk->name) };
    bool ok = wire_send(socket, header, disk->name, -1, NULL);

    for (guint i = 0; ok && layers && i < layers->len; i++) {
        ok = layer_send(layers->pdata[i], socket, NULL);
    }
    return ok;
}

static bool offer_send(const Offer *offer, int socket)
{
    bool ok =
        offer->template < 0 ||
        (wire_send_bytes(socket, (WireHeader){ WIRE_HEAD, 0, offer->origin },
                         offer->source->head, NULL) &&
         wire_send(socket, (WireHeader){ WIRE_TEMPLATE }, NULL, offer->template,
                   NULL));

    for (guint i = 0; ok && i < offer->source->disks->len; i++) {
        ok = offer_send_disk(offer, i, socket);
    }
    for (guint i = 0; ok && i < offer->chunks->len; i++) {
        ok = wire_send_chunk(socket, offer->chunks->pdata[i], NULL);
    }
    return ok && wire_send(socket, (WireHeader){ WIRE_END, 0, !offer->layers },
                           NULL, -1, NULL);
}

static bool offer_answer(const Offer *offer, const WireHeader *request,
                         int socket)
{
    const Source *source = offer->source;
    unsigned place = key_place(request->first);
    PastDisk *disk =
        place < source->disks->len ? source->disks->pdata[place] : NULL;
    uint64_t first = key_number(request->first);
    uint64_t blocks = disk ? DIV_ROUND_UP(disk->size, STORE_BLOCK) : 0;
    WireHeader reply = { WIRE_REPLY };
    g_autofree uint8_t *data = NULL;

    if (first >= blocks || !request->second) {
        return false;
    }
    reply.second = MIN(request->second, blocks - first);
    if (request->type == WIRE_READ) {
        reply.second = MIN(reply.second, CHUNK_BLOCKS);
        data = g_malloc(reply.second * STORE_BLOCK);
        reply.first = view_read(source->point, disk, first, reply.second, data);
        reply.length = reply.first ? 0 : reply.second * STORE_BLOCK;
    } else {
        reply.first = view_probe(source->point, disk, first, &reply.second);
    }
    return wire_send(socket, reply, data, -1, NULL);
}

static bool share_drop_templates(void *opaque, SpeculationJobState *result,
                                 Error **errp)
{
    if (!qatomic_read(&peers)) {
        template_drop();
        points_retire_soon();
    }
    return true;
}

static void share_lingered(void *opaque)
{
    job_submit_quietly(share_drop_templates, NULL);
}

static void share_linger(void *opaque)
{
    if (!linger_timer.cb) {
        spec_timer_init(&linger_timer, SCALE_MS, share_lingered, NULL);
    }
    timer_mod(&linger_timer, spec_now_ms() + LINGER_MS);
}

static void share_leave(void)
{
    if (!qatomic_dec_fetch(&peers)) {
        aio_bh_schedule_oneshot(iohandler_get_aio_context(), share_linger,
                                NULL);
    }
}

static void *peer_thread(void *opaque)
{
    g_autofree Peer *peer = opaque;
    bool ok;

    wire_set_timeout(peer->socket, 0);
    ok = offer_send(peer->offer, peer->socket);
    if (peer->offer->layers) {
        g_clear_pointer(&peer->offer, offer_unref);
    }
    while (ok) {
        g_autoptr(WireMessage) request = wire_receive(peer->socket, NULL);

        ok = request && peer->offer &&
             offer_answer(peer->offer, &request->header, peer->socket);
    }
    g_clear_pointer(&peer->offer, offer_unref);
    close(peer->socket);
    share_leave();
    return NULL;
}

/* The job */

static Source *share_find_source(Share *share, Error **errp)
{
    KeepLabel label = { SPECULATION_POINT_KIND_FORK };
    char *name;
    Keep *keep;
    g_autoptr(Pin) point = NULL;

    if (share->name) {
        return source_find(share->name, errp);
    }
    keep = share->keep ?: keep_new_of_present(&label, errp);
    point = keep ? keep_finish(keep, &name, errp) : NULL;
    return point
               ? source_new(pin_new(point->store, point->id, true), name, errp)
               : NULL;
}

static bool share_make_offer(Share *share, Error **errp)
{
    Offer *offer = share->offer;

    offer->source = share_find_source(share, errp);
    if (!offer->source || offer->use == SPECULATION_SHARE_USE_EXPORT) {
        return offer->source;
    }
    offer->template = template_get_ram(offer->source, offer->chunks, errp);
    return offer->template >= 0 &&
           (offer->use == SPECULATION_SHARE_USE_RACE ||
            (offer->layers = template_get_disks(offer->source, errp)));
}

static void share_free(Share *share)
{
    for (guint i = 0; i < share->sockets->len; i++) {
        close(g_array_index(share->sockets, int, i));
    }
    g_array_unref(share->sockets);
    offer_unref(share->offer);
    g_free(share->name);
    g_free(share);
}

G_DEFINE_AUTOPTR_CLEANUP_FUNC(Share, share_free)

static bool share_run(void *opaque, SpeculationJobState *result, Error **errp)
{
    g_autoptr(Share) share = opaque;
    bool ok;

    qatomic_inc(&peers);
    ok = share_make_offer(share, errp);
    for (guint i = 0; ok && i < share->sockets->len; i++) {
        Peer peer = { g_array_index(share->sockets, int, i),
                      g_atomic_rc_box_acquire(share->offer) };
        QemuThread thread;

        qatomic_inc(&peers);
        qemu_thread_create(&thread, "spec-share", peer_thread,
                           g_memdup2(&peer, sizeof(peer)),
                           QEMU_THREAD_DETACHED);
    }
    if (ok) {
        g_array_set_size(share->sockets, 0);
        result->point = g_strdup(share->offer->source->name);
    }
    share_leave();
    return ok;
}

static bool share_take_sockets(Share *share, strList *fds, Error **errp)
{
    for (; fds; fds = fds->next) {
        int socket = spec_take_socket(fds->value, errp);

        if (socket < 0) {
            return false;
        }
        g_array_append_val(share->sockets, socket);
    }
    if (share->sockets->len > MAX_SOCKETS) {
        error_setg(errp, "at most %d at once", MAX_SOCKETS);
    }
    return share->sockets->len <= MAX_SOCKETS;
}

static void racers_dismiss(void *opaque)
{
    g_autoptr(GSList) sockets = opaque;

    for (GSList *link = sockets; link; link = link->next) {
        shutdown(GPOINTER_TO_INT(link->data), SHUT_RDWR);
        close(GPOINTER_TO_INT(link->data));
    }
}

static int racers_slot = -1;

/* The winner would wipe it out, even after its commit. */
static bool racers_allow_begin(const char *what, Error **errp)
{
    Speculation *each;

    QTAILQ_FOREACH(each, &spec_open, next) {
        if (each->is_undecided && each->slots[racers_slot]) {
            error_setg(errp, "Cannot %s during a race. Wait for its end", what);
            return false;
        }
    }
    return true;
}

/* They quit when the speculation has closed. */
static void racers_note(Speculation *speculation, GArray *sockets)
{
    if (racers_slot < 0) {
        racers_slot = spec_open_add_slot(racers_dismiss);
        spec_blocker_add(SPEC_ACTION_BEGIN, racers_allow_begin);
    }
    for (guint i = 0; i < sockets->len; i++) {
        speculation->slots[racers_slot] = g_slist_prepend(
            speculation->slots[racers_slot],
            GINT_TO_POINTER(qemu_dup(g_array_index(sockets, int, i))));
    }
}

static bool share_keep_beginning(Share *share, uint64_t id, Error **errp)
{
    Speculation *speculation = spec_open_find(id, errp);

    if (!speculation || (share->offer->use == SPECULATION_SHARE_USE_RACE &&
                         !replace_check(errp))) {
        return false;
    }
    if (share->offer->use == SPECULATION_SHARE_USE_RACE) {
        for (Speculation *later = speculation;
             (later = QTAILQ_NEXT(later, next));) {
            if (later->owner == SPECULATION_OWNER_OPERATOR) {
                error_setg(errp, "another speculation has begun. Try again");
                return false;
            }
        }
        share->offer->origin = race_origin(speculation);
        racers_note(speculation, share->sockets);
    }
    share->keep = keep_new(speculation,
                           &(KeepLabel){ SPECULATION_POINT_KIND_FORK }, errp);
    return share->keep;
}

SpeculationJob *qmp_speculation_share(SpeculationShareUse use, strList *fds,
                                      const char *name, bool has_speculation,
                                      uint64_t id, Error **errp)
{
    ERRP_GUARD();
    const char *verb = SpeculationShareUse_str(use);
    g_autofree char *action =
        name ? g_strdup_printf("%s '%s'", verb, name) : g_strdup(verb);
    g_autoptr(Share) share = NULL;

    if (!spec_qmp_check_object(errp) || !jobs_check_room(errp)) {
        return NULL;
    }
    if (has_speculation ? !!name : use == SPECULATION_SHARE_USE_RACE) {
        error_setg(errp, "A race needs 'speculation', which excludes 'name'");
        return NULL;
    }
    share = g_new(Share, 1);
    *share = (Share){ g_atomic_rc_box_new(Offer),
                      g_array_new(false, false, sizeof(int)), g_strdup(name) };
    *share->offer = (Offer){ .use = use,
                             .template = -1,
                             .chunks = g_ptr_array_new_with_free_func(g_free) };
    if (!share_take_sockets(share, fds, errp) ||
        (has_speculation && !share_keep_beginning(share, id, errp))) {
        error_prepend(errp, "Cannot %s: ", action);
        return NULL;
    }
    return job_submit(share_run, g_steal_pointer(&share),
                      g_steal_pointer(&action));
}
