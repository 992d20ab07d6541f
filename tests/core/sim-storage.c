/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Storage that forgets, and the little that stands between it and a journal. */
#include "sim-storage.h"

#include <errno.h>
#include <string.h>

#include "speculation/core/journal/store/recover.h"
#include "speculation/core/journal/store/session.h"
#include "speculation/core/journal/store/witness.h"

typedef struct Sector {
    uint64_t offset;
    uint8_t bytes[SIM_SECTOR];
} Sector;

static void resize(GByteArray *array, size_t size)
{
    size_t old = array->len;

    g_byte_array_set_size(array, size);
    if (size > old) {
        memset(array->data + old, 0, size - old);
    }
}

static void store(GByteArray *array, uint64_t offset, const void *data,
                  size_t length)
{
    resize(array, MAX(array->len, offset + length));
    if (data) {
        memcpy(array->data + offset, data, length);
    } else {
        memset(array->data + offset, 0, length);
    }
}

static int before(SimFile *f, bool sync)
{
    SimStorage *s = f->storage;

    return s->before ? s->before(s->opaque, f, sync) : 0;
}

static int file_read(JournalFile *file, void *data, size_t length,
                     uint64_t offset)
{
    SimFile *f = (SimFile *)file;
    g_autoptr(GRecMutexLocker) locked =
        g_rec_mutex_locker_new(&f->storage->lock);

    if (offset + length > f->cached->len) {
        return -EIO;
    }
    if (length) {
        memcpy(data, f->cached->data + offset, length);
    }
    return 0;
}

/* Zeroes without @data.  One that fails gets half way. */
static int file_write(JournalFile *file, const void *data, size_t length,
                      uint64_t offset)
{
    SimFile *f = (SimFile *)file;
    int result = before(f, false);
    g_autoptr(GRecMutexLocker) locked =
        g_rec_mutex_locker_new(&f->storage->lock);
    Sector sector;

    length = result < 0 ? length / 2 / SIM_SECTOR * SIM_SECTOR : length;
    f->written_at = g_get_real_time() * 1000;
    store(f->cached, offset, data, length);
    for (sector.offset = offset - offset % SIM_SECTOR;
         sector.offset < offset + length; sector.offset += SIM_SECTOR) {
        memcpy(sector.bytes, f->cached->data + sector.offset, SIM_SECTOR);
        g_array_append_val(f->unsynced, sector);
    }
    return result;
}

static int file_sync(JournalFile *file)
{
    SimFile *f = (SimFile *)file;
    int result = before(f, true);
    g_autoptr(GRecMutexLocker) locked =
        g_rec_mutex_locker_new(&f->storage->lock);

    if (result == 0) {
        resize(f->stable, f->cached->len);
        if (f->storage->lying) {
            return 0;
        }
        for (unsigned i = 0; i < f->unsynced->len; i++) {
            Sector *sector = &g_array_index(f->unsynced, Sector, i);

            store(f->stable, sector->offset, sector->bytes, SIM_SECTOR);
        }
    }
    g_array_set_size(f->unsynced, 0);
    return result;
}

static int file_resize(JournalFile *file, uint64_t size)
{
    SimFile *f = (SimFile *)file;
    g_autoptr(GRecMutexLocker) locked =
        g_rec_mutex_locker_new(&f->storage->lock);

    resize(f->cached, size);
    /* At worst, a cut finds it already shorter, or not yet longer. */
    resize(f->stable, MIN(f->stable->len, size));
    return 0;
}

static int64_t file_size(JournalFile *file)
{
    return ((SimFile *)file)->cached->len;
}

static void file_init(SimFile *f, SimStorage *storage, size_t size)
{
    *f = (SimFile){
        .file = { .read = file_read,
                  .write = file_write,
                  .sync = file_sync,
                  .resize = file_resize,
                  .size = file_size },
        .storage = storage,
        .cached = g_byte_array_new(),
        .stable = g_byte_array_new(),
        .unsynced = g_array_new(FALSE, FALSE, sizeof(Sector)),
    };
    resize(f->cached, size);
    resize(f->stable, size);
}

static SimFile *storage_file(SimStorage *s, unsigned index)
{
    return index < SIM_DISKS ? &s->disks[index] : &s->journal;
}

static int flush_image(SimStorage *s, uint32_t disk, bool reported)
{
    /* As one step, for the journal wants them one at a time. */
    g_autoptr(GRecMutexLocker) locked = g_rec_mutex_locker_new(&s->lock);
    int result;

    if (s->client) {
        journal_image_flush_begin(s->client, disk);
    }
    result = file_sync(&s->disks[disk].file);
    if (s->client) {
        journal_image_flush_end(s->client, disk, result, reported);
    }
    return result;
}

int sim_storage_flush_for_guest(SimStorage *s, uint32_t disk)
{
    return flush_image(s, disk, true);
}

static int run_request(SimStorage *s, const JournalRequest *r)
{
    SimFile *f = &s->disks[r->disk];
    int result;

    switch (r->action) {
    case JOURNAL_READ:
        return file_read(&f->file, r->data, r->length, r->offset);
    case JOURNAL_FLUSH:
        return flush_image(s, r->disk, false);
    case JOURNAL_FLAG:
    case JOURNAL_UNFLAG:
        result = before(f, false);
        f->flagged = result < 0 ? f->flagged : r->action == JOURNAL_FLAG;
        return result;
    default:
        return file_write(&f->file, r->data, r->length, r->offset);
    }
}

static void run_requests(JournalImages *images, JournalRequest *requests,
                         size_t count)
{
    SimStorage *s = (SimStorage *)images;

    /* Backwards, since no order is promised. */
    while (count--) {
        JournalRequest *r = &requests[count];
        SimFile *f;

        g_assert_cmpuint(r->disk, <, SIM_DISKS);
        f = &s->disks[r->disk];
        g_assert_cmpuint(r->length, <=, f->cached->len);
        g_assert_cmpuint(r->offset, <=, f->cached->len - r->length);
        r->result = run_request(s, r);
    }
}

static int64_t written_at(JournalImages *images, uint32_t disk)
{
    return ((SimStorage *)images)->disks[disk].written_at;
}

static void scramble(JournalImages *images, uint32_t disk, uint8_t *data,
                     size_t length, uint64_t position)
{
    /* One byte in 64 is enough, and far quicker under the sanitizers. */
    for (size_t i = -position % 64; i < length; i += 64) {
        data[i] ^= (position + i) / 64 % 251 + 1;
    }
}

SimStorage *sim_storage_new(size_t disk_bytes)
{
    SimStorage *s = g_new0(SimStorage, 1);

    s->images = (JournalImages){ run_requests, written_at, scramble, NULL };
    g_rec_mutex_init(&s->lock);
    for (unsigned i = 0; i <= SIM_DISKS; i++) {
        file_init(storage_file(s, i), s, i < SIM_DISKS ? disk_bytes : 0);
    }
    return s;
}

void sim_storage_free(SimStorage *s)
{
    g_clear_pointer(&s->client, journal_free);
    for (unsigned i = 0; i <= SIM_DISKS; i++) {
        g_byte_array_unref(storage_file(s, i)->cached);
        g_byte_array_unref(storage_file(s, i)->stable);
        g_array_unref(storage_file(s, i)->unsynced);
    }
    g_rec_mutex_clear(&s->lock);
    g_free(s);
}

static void assign(GByteArray *to, const GByteArray *from)
{
    g_byte_array_set_size(to, 0);
    g_byte_array_append(to, from->data, from->len);
}

SimStorage *sim_storage_copy(SimStorage *s)
{
    g_autoptr(GRecMutexLocker) locked = g_rec_mutex_locker_new(&s->lock);
    SimStorage *copy = sim_storage_new(0);

    for (unsigned i = 0; i <= SIM_DISKS; i++) {
        SimFile *from = storage_file(s, i), *to = storage_file(copy, i);

        to->flagged = from->flagged;
        to->written_at = from->written_at;
        assign(to->cached, from->cached);
        assign(to->stable, from->stable);
        g_array_append_vals(to->unsynced, from->unsynced->data,
                            from->unsynced->len);
    }
    return copy;
}

SimStorage *sim_storage_cut(SimStorage *s, GRand *rand)
{
    static const double shares[] = { 0, 0.5, 0.9, 0.98, 1 };
    SimStorage *after = sim_storage_copy(s);

    for (unsigned i = 0; i <= SIM_DISKS; i++) {
        SimFile *f = storage_file(after, i);
        double share = shares[g_rand_int_range(rand, 0, G_N_ELEMENTS(shares))];

        while (f->unsynced->len) {
            unsigned pick = g_rand_int_range(rand, 0, f->unsynced->len);
            Sector *sector = &g_array_index(f->unsynced, Sector, pick);

            if (g_rand_double(rand) < share) {
                store(f->stable, sector->offset, sector->bytes, SIM_SECTOR);
            }
            g_array_remove_index_fast(f->unsynced, pick);
        }
        assign(f->cached, f->stable);
    }
    return after;
}

static void ignore_change(void)
{
}

Journal *sim_storage_start(SimStorage *s, uint64_t capacity, bool xsync,
                           void (*changed)(void))
{
    JournalFile *file = &s->journal.file;
    g_autoptr(JournalScan) scan = journal_scan(file, NULL);
    g_autoptr(GArray) disks = journal_disks_new();
    JournalHeader header = { .applied = 1, .committed = 1, .disks = disks };
    JournalOptions options = {
        .file = file,
        .images = &s->images,
        .xsync = xsync,
        .may_grow = s->may_grow,
        .changed = changed ?: ignore_change,
    };
    JournalFault fault;

    if (!scan) {
        g_assert_true(
            journal_create(file, JOURNAL_RING_OFFSET + capacity, &fault));
        scan = journal_scan(file, NULL);
    }
    for (unsigned i = 0; i < SIM_DISKS; i++) {
        JournalDisk disk = {
            .size = s->disks[i].cached->len,
            .inode = s->guarded && i == 0,
            .key_check = s->guarded && i == 1,
            .name = g_strdup_printf("disk%u", i),
            .format = g_strdup("raw"),
            .location = g_strdup_printf("disk%u.img", i),
        };

        g_array_append_val(disks, disk);
    }
    header.salt = scan->header.salt + 1;
    if (s->guarded) {
        journal_witnesses_start(&header, &s->images, 1, 5, NULL);
    }
    g_assert_true(journal_start_session(file, scan, &header, &fault));
    s->client = journal_new(&options, &header);
    /* Sets the flags, if there is xsync. */
    journal_sync_step(s->client);
    return s->client;
}

bool sim_storage_recover(SimStorage *s, GError **error)
{
    g_autoptr(JournalScan) scan = journal_scan(&s->journal.file, error);
    JournalFault fault;

    return scan && journal_recover(&s->journal.file, scan, &s->images, &fault);
}

JournalRoute sim_storage_write(SimStorage *s, JournalRequest write,
                               bool may_wait)
{
    JournalRoute route = journal_route(s->client, &write, may_wait);

    if (route == JOURNAL_ROUTE_IMAGE) {
        run_requests(&s->images, &write, 1);
        journal_wrote_image(s->client, &write);
    }
    if (route == JOURNAL_ROUTE_APPEND || write.result < 0) {
        write.data = g_memdup2(write.data, write.length);
        journal_append(s->client, &write);
    }
    return route;
}

void sim_storage_read(SimStorage *s, uint32_t disk, uint64_t offset,
                      uint8_t *data, size_t length, void (*meanwhile)(void *))
{
    g_autoptr(JournalRead) read = NULL;
    int result;

    do {
        g_clear_pointer(&read, journal_read_free);
        read = journal_read_new(s->client, disk, offset, length);
        if (meanwhile) {
            meanwhile(s->opaque);
        }
        result = read->needs_fetch ? journal_read_fetch(read) : 0;
    } while (result == -EAGAIN);
    g_assert_cmpint(result, ==, 0);

    memset(data, 0xee, length);
    if (read->image_start < read->image_end) {
        file_read(&s->disks[disk].file, data + (read->image_start - offset),
                  read->image_end - read->image_start, read->image_start);
    }
    for (unsigned i = 0; i < read->pieces->len; i++) {
        JournalPiece *piece = &g_array_index(read->pieces, JournalPiece, i);

        memcpy(data + (piece->start - offset),
               read->data + (piece->start - offset), piece->end - piece->start);
    }
}
