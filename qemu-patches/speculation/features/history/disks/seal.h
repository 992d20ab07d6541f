/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * A restore point has only the blocks that have changed since, and so is right
 * only as long as no other program writes to the image.  A seal is a note that
 * says what the image can look like if none has.  BQL.
 */
#ifndef SPECULATION_FEATURES_HISTORY_DISKS_SEAL_H
#define SPECULATION_FEATURES_HISTORY_DISKS_SEAL_H

#include "block/block-common.h"
#include "speculation/core/history/store.h"
#include "speculation/state/disk/image/image.h"

/* While QEMU runs, a seal must be renewed at least so often. */
#define SEAL_RENEW_MS 60000
#define SEAL_WITNESSES 48

typedef struct Seal {
    uint64_t size;
    int64_t written_from, written_until; /* the mtime of a file, in ns */
    char *path;                          /* NULL unless it is one; not stored */
    char *location;                      /* as the journal has it */

    /* The first blocks that the guest has overwritten, such as superblocks. */
    uint64_t witnesses[SEAL_WITNESSES];
    unsigned witness_count; /* atomic */
    uint64_t witness_hash;  /* 0 while they may change */
} Seal;

void seal_clear(Seal *seal);

/* Follows the disk to another image, which must have the same contents. */
void seal_set_image(Seal *seal, const Image *image, const char *journal);

/*
 * Takes over the stored seal of the disk @name.  Returns why the image does not
 * fit it, or NULL.  Reads the witnesses through @child, unless that is NULL.
 */
char *seal_check(Seal *seal, Store *store, const char *name, const Image *image,
                 BdrvChild *child);

/* The name of the disk that had @location, or NULL. */
char *seal_find_disk(Store *store, const char *location);

/* Any thread. */
void seal_add_witness(Seal *seal, uint64_t block);

/* The guest has stopped for good. */
void seal_read_witnesses(Seal *seal, BdrvChild *child);

/* Allows for our own writes of the next minutes, unless it @is_closed. */
void seal_store(Seal *seal, Store *store, const char *name, bool is_closed);

#endif
