/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Merges records by disk, and sends what is left in windows of requests. */
#include "speculation/core/journal/store/apply.h"

#include "speculation/core/journal/extent-map.h"

#define WINDOW_REQUESTS 32
#define WINDOW_BYTES (4 * 1024 * 1024)
/* Storage that zeroes by writing takes its time; a drain waits for that. */
#define MAX_ZERO_BYTES (64 * 1024 * 1024)

typedef struct Window {
    JournalFile *file;
    const JournalHeader *header;
    JournalImages *images;
    JournalPermit *permit;
    JournalFault *fault;

    JournalRequest requests[WINDOW_REQUESTS];
    size_t count;
    uint8_t *buffer; /* aligned, for images that bypass the host's cache */
    size_t filled;
    uint64_t written;
} Window;

bool journal_run_requests(JournalImages *images, JournalRequest *requests,
                          size_t count, JournalFault *fault)
{
    if (count) {
        images->run(images, requests, count);
    }
    for (size_t i = 0; i < count; i++) {
        bool flush = requests[i].action == JOURNAL_FLUSH;

        if (!journal_check(requests[i].result, requests[i].disk,
                           flush ? JOURNAL_OP_FLUSH : JOURNAL_OP_WRITE,
                           fault)) {
            return false;
        }
    }
    return true;
}

static bool window_send(Window *w)
{
    size_t count = w->count;

    w->count = w->filled = 0;
    return w->permit->ask(w->permit, w->fault) &&
           journal_run_requests(w->images, w->requests, count, w->fault);
}

/* A request that ends at @offset and can grow, or NULL after a failure. */
static JournalRequest *window_request(Window *w, const JournalRecord *record,
                                      uint64_t offset)
{
    bool write = record->action == JOURNAL_WRITE;

    if (w->count) {
        JournalRequest *last = &w->requests[w->count - 1];

        if (last->disk == record->disk && last->action == record->action &&
            last->offset + last->length == offset &&
            (write ? w->filled < WINDOW_BYTES
                   : last->length < MAX_ZERO_BYTES)) {
            return last;
        }
    }

    w->filled = journal_padded(w->filled);
    if ((w->count == WINDOW_REQUESTS || w->filled == WINDOW_BYTES) &&
        !window_send(w)) {
        return NULL;
    }
    w->requests[w->count] = (JournalRequest){
        .action = record->action,
        .disk = record->disk,
        .offset = offset,
        .data = write ? w->buffer + w->filled : NULL,
    };
    return &w->requests[w->count++];
}

static bool window_add(Window *w, const Extent *extent)
{
    const JournalRecord *record = extent->record;
    uint64_t length;

    for (uint64_t at = extent->start; at < extent->end; at += length) {
        JournalRequest *request = window_request(w, record, at);

        if (!request) {
            return false;
        }
        if (record->action == JOURNAL_WRITE) {
            uint64_t position = record->position + (at - record->offset);

            length = MIN(extent->end - at, WINDOW_BYTES - w->filled);
            if (!journal_check(journal_ring_read(w->file, w->header->capacity,
                                                 w->buffer + w->filled, length,
                                                 position),
                               JOURNAL_ITSELF, JOURNAL_OP_READ, w->fault)) {
                return false;
            }
            journal_crypt(w->header, w->images, record->disk,
                          w->buffer + w->filled, length, position);
            w->filled += length;
            w->written += length;
        } else {
            length = MIN(extent->end - at, MAX_ZERO_BYTES - request->length);
        }
        request->length += length;
    }
    return true;
}

static bool window_add_map(Window *w, ExtentMap *map)
{
    const Extent *extent;

    for (uint64_t at = 0; (extent = extent_map_first(map, at, UINT64_MAX));
         at = extent->end) {
        if (!window_add(w, extent)) {
            return false;
        }
    }
    return true;
}

/* For all records at once, so that the guard syncs seldom. */
static bool apply_tell_guard(JournalImages *images, const GArray *records,
                             JournalFault *fault)
{
    g_autofree JournalRequest *writes = NULL;

    if (!images->guard) {
        return true;
    }
    writes = g_new(JournalRequest, records->len);
    for (unsigned i = 0; i < records->len; i++) {
        const JournalRecord *record = &g_array_index(records, JournalRecord, i);

        writes[i] = (JournalRequest){ .action = record->action,
                                      .disk = record->disk,
                                      .offset = record->offset,
                                      .length = record->length };
    }
    return journal_check(
        images->guard->save(images->guard, images, writes, records->len),
        JOURNAL_GUARD, JOURNAL_OP_WRITE, fault);
}

bool journal_apply_writes(JournalFile *file, const JournalHeader *header,
                          JournalImages *images, const GArray *records,
                          JournalPermit *permit, uint64_t *written,
                          JournalFault *fault)
{
    unsigned disks = header->disks->len;
    g_autofree ExtentMap **maps = g_new0(ExtentMap *, disks);
    g_autofree uint8_t *memory = g_malloc(WINDOW_BYTES + JOURNAL_BLOCK);
    Window w = {
        .file = file,
        .header = header,
        .images = images,
        .permit = permit,
        .fault = fault,
        .buffer = memory + -(uintptr_t)memory % JOURNAL_BLOCK,
    };
    bool ok = apply_tell_guard(images, records, fault);

    for (unsigned i = 0; i < records->len; i++) {
        const JournalRecord *record = &g_array_index(records, JournalRecord, i);
        Extent extent = { record->offset, record->offset + record->length,
                          record->sequence, record };

        if (!maps[record->disk]) {
            maps[record->disk] = extent_map_new();
        }
        extent_map_set(maps[record->disk], extent, NULL);
    }

    for (unsigned disk = 0; disk < disks; disk++) {
        if (maps[disk]) {
            ok = ok && window_add_map(&w, maps[disk]);
            extent_map_free(maps[disk]);
        }
    }
    ok = ok && window_send(&w);
    *written += w.written;
    return ok;
}

bool journal_apply_flushes(const JournalHeader *header, JournalImages *images,
                           const GArray *records, JournalFault *fault)
{
    unsigned disks = header->disks->len;
    g_autofree JournalRequest *flushes = g_new(JournalRequest, disks);
    g_autofree bool *touched = g_new0(bool, disks);
    size_t count = 0;

    for (unsigned i = 0; i < records->len; i++) {
        touched[g_array_index(records, JournalRecord, i).disk] = true;
    }
    for (unsigned disk = 0; disk < disks; disk++) {
        if (touched[disk]) {
            flushes[count++] =
                (JournalRequest){ .action = JOURNAL_FLUSH, .disk = disk };
        }
    }
    return journal_run_requests(images, flushes, count, fault);
}
