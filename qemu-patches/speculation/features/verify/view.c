/* SPDX-License-Identifier: GPL-2.0-or-later */
/* What verifiers see of one interval. */
#include "qemu/osdep.h"
#include "qapi/error.h"
#include "qemu/host-utils.h"
#include "qemu/memfd.h"
#include "qemu/units.h"
#include "speculation/core/bytes.h"
#include "speculation/features/verify/view.h"

#define MAGIC "SPECVIEW"
#define VERSION 1
#define HEAD_BYTES 64
#define RECORD_BYTES 32
#define CACHE_LINE 64

/* A view that has not outgrown this is used again, without page faults. */
#define FIRST_CAPACITY (32 * MiB)
#define MAX_SPARES 4

typedef struct Record {
    uint64_t place;
    uint64_t length;
    uint64_t address;
    ViewKind kind;
    unsigned name;
} Record;

struct View {
    int fd;
    uint8_t *bytes;
    size_t capacity;
    size_t used;
    GArray *records;
    GPtrArray *names;
};

static GQueue spares;

/* The seal spares mappings that exist, and stops every other way to write. */
static uint8_t *view_map_and_seal(int fd, Error **errp)
{
    int seals = F_SEAL_FUTURE_WRITE | F_SEAL_SHRINK | F_SEAL_SEAL;
    void *bytes =
        mmap(NULL, FIRST_CAPACITY, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);

    if (bytes != MAP_FAILED && !fcntl(fd, F_ADD_SEALS, seals)) {
        madvise(bytes, FIRST_CAPACITY, MADV_DONTFORK);
        return bytes;
    }
    error_setg_errno(errp, errno,
                     "Cannot make a read-only view of an interval");
    if (bytes != MAP_FAILED) {
        munmap(bytes, FIRST_CAPACITY);
    }
    return NULL;
}

static View *view_create(Error **errp)
{
    int fd = memfd_create("speculation-view", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    uint8_t *bytes = NULL;
    View *view;

    if (fd < 0 || ftruncate(fd, FIRST_CAPACITY)) {
        error_setg_errno(errp, errno, "Cannot make a view of an interval");
    } else {
        bytes = view_map_and_seal(fd, errp);
    }
    if (!bytes) {
        if (fd >= 0) {
            close(fd);
        }
        return NULL;
    }
    view = g_new(View, 1);
    *view = (View){
        .fd = fd,
        .bytes = bytes,
        .capacity = FIRST_CAPACITY,
        .used = HEAD_BYTES,
        .records = g_array_new(false, false, sizeof(Record)),
        .names = g_ptr_array_new_with_free_func(g_free),
    };
    return view;
}

static void view_destroy(void *opaque)
{
    View *view = opaque;

    munmap(view->bytes, view->capacity);
    close(view->fd);
    g_array_unref(view->records);
    g_ptr_array_unref(view->names);
    g_free(view);
}

View *view_new(Error **errp)
{
    return g_queue_pop_head(&spares) ?: view_create(errp);
}

void view_free(View *view, bool is_unread)
{
    if (!is_unread || view->capacity > FIRST_CAPACITY ||
        spares.length == MAX_SPARES) {
        view_destroy(view);
        return;
    }
    view->used = HEAD_BYTES;
    g_array_set_size(view->records, 0);
    g_ptr_array_set_size(view->names, 0);
    g_queue_push_head(&spares, view);
}

void view_trim_spares(void)
{
    g_queue_clear_full(&spares, view_destroy);
}

/* May move the mapping. */
static uint8_t *view_extend(View *view, size_t length)
{
    size_t place = view->used;

    view->used += length;
    if (view->used > view->capacity) {
        size_t capacity = pow2ceil(view->used);

        if (ftruncate(view->fd, capacity) ||
            (view->bytes = mremap(view->bytes, view->capacity, capacity,
                                  MREMAP_MAYMOVE)) == MAP_FAILED) {
            g_error("no memory for the view of an interval: %s",
                    strerror(errno));
        }
        view->capacity = capacity;
    }
    return view->bytes + place;
}

static unsigned view_name(View *view, const char *name)
{
    unsigned number;

    if (!g_ptr_array_find_with_equal_func(view->names, name, g_str_equal,
                                          &number)) {
        number = view->names->len;
        g_ptr_array_add(view->names, g_strdup(name));
    }
    return number;
}

static bool record_goes_on(const Record *last, const Record *next)
{
    return last->kind == next->kind && last->name == next->name &&
           (last->kind == VIEW_BYTES ||
            (last->kind == VIEW_WRITE &&
             last->address + last->length == next->address));
}

size_t view_add(View *view, ViewKind kind, const char *name, uint64_t address,
                const void *data, size_t length)
{
    Record record = { 0, length, address, kind, view_name(view, name) };
    GArray *records = view->records;
    Record *last =
        records->len ? &g_array_index(records, Record, records->len - 1) : NULL;

    if (kind == VIEW_MEMORY) {
        view_extend(view, -view->used % CACHE_LINE);
    }
    record.place = view->used;
    if (data) {
        memcpy(view_extend(view, length), data, length);
    }
    if (last && record_goes_on(last, &record)) {
        last->length += length;
    } else {
        g_array_append_val(records, record);
    }
    return record.place;
}

void view_finish(View *view)
{
    size_t index = view->used;
    uint8_t *at = view_extend(view, (size_t)view->records->len * RECORD_BYTES);

    for (guint i = 0; i < view->records->len; i++) {
        Record *record = &g_array_index(view->records, Record, i);

        at = bytes_put(at, record->place, 8);
        at = bytes_put(at, record->length, 8);
        at = bytes_put(at, record->address, 8);
        at = bytes_put(at, record->kind, 4);
        at = bytes_put(at, record->name, 4);
    }
    for (guint i = 0; i < view->names->len; i++) {
        const char *name = view->names->pdata[i];

        memcpy(view_extend(view, strlen(name) + 1), name, strlen(name) + 1);
    }

    at = mempcpy(view->bytes, MAGIC, strlen(MAGIC));
    at = bytes_put(at, VERSION, 4);
    at = bytes_put(at, view->records->len, 4);
    at = bytes_put(at, index, 8);
    bytes_put(at, view->used, 8);
}

const uint8_t *view_at(const View *view, size_t place)
{
    return view->bytes + place;
}

bool view_is_empty(const View *view)
{
    return !view->records->len;
}

size_t view_size(const View *view)
{
    return view->used;
}

int view_fd(const View *view)
{
    return view->fd;
}
