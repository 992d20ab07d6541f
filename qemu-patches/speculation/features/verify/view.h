/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * What verifiers see of one interval: a memfd that only our own mapping can
 * write. Not thread-safe.  All integers are little-endian.
 *
 *     head     "SPECVIEW", u32 version, u32 records, u64 place of the index,
 *              u64 bytes in use
 *     data     in the order in which it was added
 *     index    of records: u64 place, u64 length, u64 address, u32 kind,
 *              u32 number of the name
 *     names    each ended by a NUL
 */
#ifndef SPECULATION_FEATURES_VERIFY_VIEW_H
#define SPECULATION_FEATURES_VERIFY_VIEW_H

typedef enum ViewKind {
    VIEW_MEMORY = 1,  /* the address is an offset in the named RAM block */
    VIEW_WRITE = 2,   /* the address is an offset in the named disk */
    VIEW_PACKET = 3,  /* one Ethernet frame */
    VIEW_BYTES = 4,   /* a part of a stream */
    VIEW_ERASURE = 5, /* as a write, but zeroed or discarded: it has no data */
} ViewKind;

typedef struct View View;

View *view_new(Error **errp);

/* @is_unread: nobody reads it any more, so a later view may overwrite it. */
void view_free(View *view, bool is_unread);

/* Gives back the memory that is kept for later views. */
void view_trim_spares(void);

/*
 * Copies @data, unless NULL, and returns its place.  It joins the last record
 * if it goes on from there.  Aborts if the host is out of memory.
 */
size_t view_add(View *view, ViewKind kind, const char *name, uint64_t address,
                const void *data, size_t length);

/* Writes the index.  Nothing can be added afterwards. */
void view_finish(View *view);

/* The view is finished.  The result is valid until it is freed. */
const uint8_t *view_at(const View *view, size_t place);

bool view_is_empty(const View *view);
size_t view_size(const View *view);
int view_fd(const View *view);

#endif
