/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * Seeded random histories of writes, flushes, nested speculations, worker turns
 * and storage errors, with a power cut before every write and sync.  The guest
 * and the other worker also run in the middle of a worker's turn.
 *
 * After recovery there must be one flush, no earlier than the last that was
 * reported durable, at which all disks stand: each sector holds what it held
 * then, or what a committed write put there before the next flush.
 *
 * Disks without flags must do so as they are, and no write of ours may look
 * like another program's.  Some histories write through at times, and some
 * grow.
 *
 * Half way through, a stream starts.  Once its copy is complete, whatever is
 * taken from it must bring a standby to the committed state.
 *
 * "-m slow" runs many more seeds.
 */
#include <errno.h>
#include <string.h>

#include "speculation/core/journal/disk-write.h"
#include "speculation/core/journal/store/witness.h"
#include "sim-storage.h"

#define SECTORS 96
#define STEPS 150
#define MAX_DEPTH 4
#define WORDS (SIM_SECTOR / sizeof(uint32_t))

/* A write; or, with no sectors, a flush. */
typedef struct Event {
    uint32_t disk;
    uint32_t first;
    uint32_t sectors;
    uint32_t stamp; /* fills the sectors */
    uint64_t mark;  /* of a flush; 0 if it was durable when it completed */
} Event;

typedef uint32_t Stamps[SIM_DISKS][SECTORS];

typedef struct Tally {
    unsigned cuts;
    unsigned violations;
    unsigned direct;
    unsigned full;
    unsigned faults;
    unsigned epochs;
    unsigned unflagged; /* cuts, while the journal had committed writes */
    unsigned watched;   /* cuts after which any write would be noticed */
    bool witnessed;     /* a wiped disk was noticed */
    unsigned grown;
    unsigned shrunk;
    uint64_t journalled;
} Tally;

typedef struct History {
    GRand *rand;
    SimStorage *storage;
    Journal *journal;
    bool xsync;
    bool writes_through; /* at times */
    uint64_t size;
    double failure_rate;
    Tally *tally;

    GArray *events; /* without the aborted ones */
    uint32_t last_stamp;
    unsigned depth;
    uint64_t last_id;
    uint64_t ids[MAX_DEPTH];
    unsigned starts[MAX_DEPTH]; /* in @events */

    DiskQueue *stream;
    uint64_t stream_first;
    unsigned copied; /* sectors of all disks */
    uint8_t standby[SIM_DISKS][SECTORS * SIM_SECTOR];

    bool in_guest;
    bool in_syncer;
    bool in_write_back;
} History;

static unsigned pick(History *h, unsigned below)
{
    return g_rand_int_range(h->rand, 0, below);
}

static Event *event_at(History *h, unsigned index)
{
    return &g_array_index(h->events, Event, index);
}

static void play(Stamps stamps, const Event *event)
{
    for (unsigned i = 0; i < event->sectors; i++) {
        stamps[event->disk][event->first + i] = event->stamp;
    }
}

static void read_stamps(const uint8_t *bytes, unsigned sectors, uint32_t *to)
{
    for (unsigned i = 0; i < sectors; i++, bytes += SIM_SECTOR) {
        memcpy(&to[i], bytes, sizeof(*to));
        if (memcmp(bytes, bytes + sizeof(*to), SIM_SECTOR - sizeof(*to))) {
            to[i] = UINT32_MAX;
        }
    }
}

/* The promise */

/* Whether @found is @base and some sectors of the writes from @from on. */
static bool stands_at(History *h, Stamps found, Stamps base, unsigned from,
                      unsigned committed)
{
    Stamps nearest;

    memcpy(nearest, base, sizeof(nearest));
    for (unsigned i = from; i < committed && event_at(h, i)->sectors; i++) {
        Event *e = event_at(h, i);

        for (unsigned at = e->first; at < e->first + e->sectors; at++) {
            if (found[e->disk][at] == e->stamp) {
                nearest[e->disk][at] = e->stamp;
            }
        }
    }
    return !memcmp(nearest, found, sizeof(nearest));
}

static bool keeps_the_promise(History *h, SimStorage *recovered)
{
    uint64_t durable = journal_status(h->journal).durable;
    unsigned committed = h->depth ? h->starts[0] : h->events->len;
    Stamps found, base = { 0 };
    bool ok;

    for (unsigned disk = 0; disk < SIM_DISKS; disk++) {
        read_stamps(recovered->disks[disk].stable->data, SECTORS, found[disk]);
    }
    ok = stands_at(h, found, base, 0, committed);
    for (unsigned i = 0; i < committed; i++) {
        Event *event = event_at(h, i);

        play(base, event);
        if (!event->sectors) {
            ok &= event->mark > durable;
            ok |= stands_at(h, found, base, i + 1, committed);
        }
    }
    return ok;
}

typedef struct Interruption {
    GRand *rand;
    int countdown;
    SimStorage *left;
} Interruption;

static int interrupt(void *opaque, SimFile *file, bool sync)
{
    Interruption *at = opaque;

    if (!at->countdown--) {
        at->left = sim_storage_cut(file->storage, at->rand);
    }
    return 0;
}

/* Cuts the power again, in the middle of recovery or just after it. */
static SimStorage *interrupt_recovery(History *h, SimStorage *crashed)
{
    Interruption at = { h->rand, pick(h, 16), NULL };

    crashed->before = interrupt;
    crashed->opaque = &at;
    sim_storage_recover(crashed, NULL);
    if (!at.left) {
        at.left = sim_storage_cut(crashed, h->rand);
    }
    sim_storage_free(crashed);
    return at.left;
}

static bool witnesses_object(SimStorage *s, JournalScan *scan)
{
    return scan && journal_scan_count(scan, 1) &&
           journal_witnesses_agree(&s->journal.file, scan, &s->images, 1) != 1;
}

static bool suspects_foreign_write(History *h, SimStorage *crashed)
{
    g_autoptr(JournalScan) scan = journal_scan(&crashed->journal.file, NULL);
    int64_t until = scan && journal_scan_count(scan, 0)
                        ? journal_disk(&scan->header, 0)->written_until
                        : 0;

    if (!h->tally->witnessed) {
        g_autoptr(SimStorage) wiped = sim_storage_copy(crashed);

        memset(wiped->disks[1].cached->data, 0xff, wiped->disks[1].cached->len);
        h->tally->witnessed = witnesses_object(wiped, scan);
    }
    h->tally->watched += until && until <= g_get_real_time() * 1000;
    return (until && crashed->disks[0].written_at > until) ||
           witnesses_object(crashed, scan);
}

static void check_cut(History *h)
{
    uint64_t size = journal_status(h->journal).size;
    unsigned kind = pick(h, 6);
    g_autoptr(SimStorage) crashed = kind ? sim_storage_cut(h->storage, h->rand)
                                         : sim_storage_copy(h->storage);

    h->tally->grown += size > h->size;
    h->tally->shrunk += size < h->size;
    h->size = size;
    if (kind && (!crashed->disks[0].flagged || !crashed->disks[1].flagged)) {
        h->tally->unflagged += journal_status(h->journal).whole &&
                               !journal_status(h->journal).empty;
        h->tally->violations += !keeps_the_promise(h, crashed);
    }
    if (kind < 2) {
        crashed = interrupt_recovery(h, crashed);
    }
    h->tally->cuts++;
    if (suspects_foreign_write(h, crashed) ||
        !sim_storage_recover(crashed, NULL) || !keeps_the_promise(h, crashed)) {
        h->tally->violations++;
    }
}

/* The workers */

static bool run_syncer(History *h)
{
    bool worked = false;

    if (!h->in_syncer) {
        h->in_syncer = true;
        worked = journal_sync_step(h->journal);
        if (!pick(h, 3)) {
            journal_write_receipt(h->journal);
        }
        h->in_syncer = false;
    }
    return worked;
}

static bool run_write_back(History *h)
{
    bool worked = false;

    if (!h->in_write_back) {
        h->in_write_back = true;
        journal_witness_step(h->journal);
        worked = journal_write_back_step(h->journal);
        h->in_write_back = false;
    }
    return worked;
}

static void run_workers(void *opaque)
{
    History *h = opaque;

    for (unsigned turns = pick(h, 4) ? 0 : 6; turns; turns--) {
        run_write_back(h);
        run_syncer(h);
    }
}

/* The guest */

static void guest_write(History *h)
{
    static const JournalAction others[] = { JOURNAL_ZERO, JOURNAL_ZERO_UNMAP,
                                            JOURNAL_DISCARD };
    unsigned most = journal_max_write(h->journal) / SIM_SECTOR;
    bool data = pick(h, 6);
    Event event = { .disk = pick(h, SIM_DISKS) };
    uint32_t words[SECTORS * WORDS];
    JournalRequest write = { .disk = event.disk };

    event.sectors = 1 + pick(h, pick(h, 2) ? 3 : data ? most : SECTORS);
    event.first = pick(h, SECTORS - event.sectors + 1);
    event.stamp = data ? ++h->last_stamp : 0;
    for (unsigned i = 0; i < event.sectors * WORDS; i++) {
        words[i] = event.stamp;
    }
    write.action = data ? JOURNAL_WRITE : others[pick(h, 3)];
    write.offset = event.first * SIM_SECTOR;
    write.length = event.sectors * SIM_SECTOR;
    write.data = data ? words : NULL;

    g_array_append_val(h->events, event);
    h->tally->direct +=
        sim_storage_write(h->storage, write, false) == JOURNAL_ROUTE_IMAGE;
}

static void guest_read(History *h)
{
    uint32_t disk = pick(h, SIM_DISKS), first = pick(h, SECTORS);
    uint32_t sectors = 1 + pick(h, SECTORS - first), found[SECTORS];
    uint8_t bytes[SECTORS * SIM_SECTOR];
    Stamps expected = { 0 };

    for (unsigned i = 0; i < h->events->len; i++) {
        play(expected, event_at(h, i));
    }
    sim_storage_read(h->storage, disk, first * SIM_SECTOR, bytes,
                     sectors * SIM_SECTOR, run_workers);
    read_stamps(bytes, sectors, found);
    g_assert_cmpmem(found, sectors * sizeof(*found), &expected[disk][first],
                    sectors * sizeof(*found));
}

static void guest_flush(History *h)
{
    bool image_suffices;
    Event event = { .mark = journal_flush(h->journal, &image_suffices) };
    /* Without xsync, a checkpoint makes some complete early all the same. */
    bool early = h->xsync || h->depth || !pick(h, 4);

    if (!early && image_suffices && !h->failure_rate) {
        for (unsigned disk = 0; disk < SIM_DISKS; disk++) {
            g_assert_cmpint(sim_storage_flush_for_guest(h->storage, disk), ==,
                            0);
        }
        event.mark = 0;
    } else {
        while (!early && run_syncer(h)) {
        }
        if (journal_status(h->journal).durable < event.mark) {
            journal_acknowledge(h->journal, event.mark);
        }
    }
    g_array_append_val(h->events, event);
}

static void guest_begin(History *h)
{
    if (h->depth < MAX_DEPTH) {
        h->ids[h->depth] = ++h->last_id;
        h->starts[h->depth++] = h->events->len;
        journal_begin(h->journal, h->last_id);
    }
}

static void guest_commit(History *h, unsigned count)
{
    journal_commit(h->journal, h->ids[count - 1]);
    h->depth -= count;
    memmove(h->ids, h->ids + count, h->depth * sizeof(*h->ids));
    memmove(h->starts, h->starts + count, h->depth * sizeof(*h->starts));
}

static void guest_abort(History *h)
{
    h->depth = pick(h, h->depth);
    journal_abort(h->journal, h->ids[h->depth]);
    g_array_set_size(h->events, h->starts[h->depth]);
}

static void run_guest(History *h)
{
    /* Long speculations fill the ring. */
    unsigned choice = pick(h, h->depth && h->last_id % 3 ? 24 : 60);
    bool full = journal_status(h->journal).full;

    if (h->in_guest) {
        return;
    }
    h->in_guest = true;
    h->tally->full += full;
    if (h->depth && (choice < 2 || (full && choice % 2))) {
        if (pick(h, 2)) {
            guest_commit(h, 1 + pick(h, h->depth));
        } else {
            guest_abort(h);
        }
    } else if (choice < 3) {
        guest_begin(h);
    } else if (choice % 4 == 0) {
        guest_flush(h);
    } else if (choice % 8 == 1) {
        guest_read(h);
    } else {
        guest_write(h);
    }
    h->in_guest = false;
}

/* The standby */

static void standby_take(History *h)
{
    g_autoptr(GPtrArray) writes =
        disk_queue_take(h->stream, journal_stream_committed(h->journal));
    unsigned committed = h->depth ? h->starts[0] : h->events->len;
    Stamps found, expected = { 0 };

    for (unsigned i = 0; i < writes->len; i++) {
        DiskWrite *write = writes->pdata[i];
        uint8_t *target = &h->standby[write->disk][write->offset];

        g_assert_cmpint(write->action, !=, JOURNAL_DISCARD);
        if (write->action == JOURNAL_WRITE) {
            memcpy(target, write->data, write->length);
        } else {
            memset(target, 0, write->length);
        }
    }
    g_assert_cmpuint(
        disk_queue_bytes(h->stream, journal_stream_committed(h->journal)), ==,
        0);
    if (h->copied < SIM_DISKS * SECTORS) {
        return;
    }

    for (unsigned i = 0; i < committed; i++) {
        play(expected, event_at(h, i));
    }
    for (unsigned disk = 0; disk < SIM_DISKS; disk++) {
        read_stamps(h->standby[disk], SECTORS, found[disk]);
    }
    g_assert_cmpmem(found, sizeof(found), expected, sizeof(expected));
    h->tally->epochs++;
}

static void standby_copy(History *h)
{
    uint32_t disk = h->copied / SECTORS, first = h->copied % SECTORS;
    uint32_t sectors = 1 + pick(h, SECTORS - first);
    uint8_t data[SECTORS * SIM_SECTOR];
    JournalRequest part = { JOURNAL_WRITE,        disk, first * SIM_SECTOR,
                            sectors * SIM_SECTOR, data, 0 };

    memcpy(data, h->storage->disks[disk].cached->data + part.offset,
           part.length);
    /* What was read grows stale. */
    run_guest(h);
    run_workers(h);
    standby_take(h);
    disk_queue_add_copy(h->stream, &part);
    h->copied += sectors;
}

static void run_standby(History *h)
{
    if (!h->stream) {
        memset(h->standby, 0x55, sizeof(h->standby));
        h->stream = disk_queue_new(SIM_DISKS);
        h->stream_first = journal_status(h->journal).next;
        disk_queue_set_copying(h->stream, true);
        journal_stream_start(h->journal, h->stream);
    } else if (pick(h, 2)) {
        standby_take(h);
    } else if (h->copied < SIM_DISKS * SECTORS &&
               journal_stream_may_copy(h->journal, h->stream_first)) {
        standby_copy(h);
    }
}

static int before_io(void *opaque, SimFile *file, bool sync)
{
    History *h = opaque;
    bool image_flush = sync && file != &h->storage->journal;

    check_cut(h);
    /* Flushes of an image do not overlap. */
    if (!image_flush && !pick(h, 4)) {
        run_guest(h);
        pick(h, 2) ? run_syncer(h) : run_write_back(h);
    }
    if (g_rand_double(h->rand) < h->failure_rate) {
        h->tally->faults++;
        return sync ? -EIO : -ENOSPC;
    }
    return 0;
}

/* Whatever has happened, the workers must be able to finish. */
static void drain(History *h)
{
    h->failure_rate = 0;
    h->in_guest = true;
    if (h->depth) {
        guest_commit(h, h->depth);
    }
    journal_write_through(h->journal, true);
    for (unsigned turn = 0; turn < STEPS; turn++) {
        run_syncer(h);
        run_write_back(h);
    }
    if (journal_status(h->journal).fault.permanent) {
        return;
    }
    g_assert_true(journal_status(h->journal).empty);
    g_array_append_val(h->events, (Event){ 0 });
    g_assert_true(journal_status(h->journal).whole);
    check_cut(h);
}

static void run_history(uint32_t seed, bool lying, Tally *tally)
{
    g_autoptr(GRand) rand = g_rand_new_with_seed(seed);
    g_autoptr(SimStorage) storage = sim_storage_new(SECTORS * SIM_SECTOR);
    g_autoptr(GArray) events = g_array_new(FALSE, FALSE, sizeof(Event));
    History h = {
        .rand = rand,
        .storage = storage,
        .xsync = seed % 2,
        .writes_through = seed % 3 == 0,
        .size = JOURNAL_RING_OFFSET + JOURNAL_MIN_CAPACITY,
        .failure_rate = seed % 4 < 2 ? 0 : 0.03,
        .tally = tally,
        .events = events,
    };

    storage->may_grow = seed % 8 >= 4;
    storage->guarded = seed % 5;
    h.journal = sim_storage_start(storage, JOURNAL_MIN_CAPACITY, h.xsync, NULL);
    storage->lying = lying;
    storage->before = before_io;
    storage->opaque = &h;

    for (unsigned step = 0; step < STEPS; step++) {
        run_guest(&h);
        if (!pick(&h, 4)) {
            run_syncer(&h);
        }
        if (h.writes_through && !pick(&h, 20)) {
            journal_write_through(h.journal, pick(&h, 3));
        }
        if (step > STEPS / 2 && (!storage->may_grow || seed % 16 >= 8)) {
            run_standby(&h);
        }
        if (!pick(&h, 8)) {
            run_write_back(&h);
        }
    }
    drain(&h);
    tally->journalled += journal_status(h.journal).counters.journalled_bytes;
    g_clear_pointer(&h.stream, disk_queue_free);
}

static void test_every_cut_recovers(void)
{
    unsigned seeds = g_test_slow() ? 300 : 16;
    Tally tally = { 0 };

    for (uint32_t seed = 0; seed < seeds; seed++) {
        run_history(seed, false, &tally);
        if (tally.violations) {
            g_error("seed %u breaks the promise", seed);
        }
    }
    g_test_message("%u cuts, %u direct writes, %u steps when full, %u faults",
                   tally.cuts, tally.direct, tally.full, tally.faults);

    /* The histories went where the traps are. */
    g_assert_true(tally.direct && tally.full && tally.faults && tally.epochs);
    g_assert_true(tally.unflagged && tally.watched && tally.witnessed);
    g_assert_true(tally.grown && tally.shrunk);
    g_assert_cmpuint(tally.journalled, >, seeds * 2 * JOURNAL_MIN_CAPACITY);
}

static void test_control_storage_that_ignores_syncs_loses_data(void)
{
    Tally tally = { 0 };

    run_history(1, true, &tally);
    g_assert_cmpuint(tally.violations, >, 0);
}

int main(int argc, char **argv)
{
    g_test_init(&argc, &argv, NULL);
    g_test_add_func("/journal/cuts/every-cut-recovers",
                    test_every_cut_recovers);
    g_test_add_func("/journal/cuts/control-ignored-syncs-lose-data",
                    test_control_storage_that_ignores_syncs_loses_data);
    return g_test_run();
}
