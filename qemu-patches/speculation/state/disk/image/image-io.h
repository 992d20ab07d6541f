/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The journal's own I/O to the images.  It goes to the nodes below the filters,
 * so a drain of a filter does not wait for it.
 */
#ifndef SPECULATION_STATE_DISK_IMAGE_IMAGE_IO_H
#define SPECULATION_STATE_DISK_IMAGE_IMAGE_IO_H

#include "block/block-common.h"
#include "block/graph-lock.h"
#include "qemu/coroutine.h"
#include "speculation/core/journal/journal.h"
#include "speculation/state/disk/image/cipher.h"
#include "speculation/state/disk/image/flag.h"

typedef struct ImageTarget {
    BdrvChild *child; /* with write permission */
    CoMutex flush_lock;
    ImageFlag *flag;
    DiskCipher *cipher; /* NULL unless the image is encrypted */
    int64_t ctime;      /* of its file after our last request, if watched */
} ImageTarget;

/*
 * JournalImages for the main loop and for threads outside the block layer.
 * Requests are held back while their image is drained.
 */
typedef struct ImageIO {
    JournalImages images;
    ImageTarget *targets; /* by the journal's disk number */
    unsigned count;
    Journal *journal;  /* told of flushes; NULL during recovery */
    bool ignore_drain; /* whoever drains them waits for these requests */
    bool keep_holes;   /* do not zero what reads as zeroes */
    unsigned detached; /* atomic: coroutines that no request waits for */

    /* Main loop only */
    bool is_watched;  /* all that we write comes through here */
    unsigned running; /* calls of JournalImages.run */
    bool is_touched;
} ImageIO;

/* The caller adds the images, and fills in the children. */
ImageIO *image_io_new(unsigned disks);
void image_io_add(ImageIO *io, uint32_t disk, const Image *image);
void image_io_free(ImageIO *io);

/* From now on, nothing but these requests may change the files. */
void image_io_watch(ImageIO *io);

/* Whether something else has, since the last call. */
bool image_io_was_touched(ImageIO *io);

/*
 * Bracket I/O to an image from a coroutine of the main loop.  In between, it
 * runs in the image's AioContext and holds the graph lock.
 */
AioContext *coroutine_fn image_io_co_enter(ImageIO *io, uint32_t disk);
void coroutine_fn image_io_co_leave(ImageIO *io, uint32_t disk,
                                    AioContext *home);

/* Runs a JOURNAL_READ or a JOURNAL_PROBE, and returns its result. */
int coroutine_fn GRAPH_RDLOCK image_io_co_look(BdrvChild *child,
                                               JournalRequest *request);

/*
 * Flushes an image.  Unless it is NULL, @report is offered the result, and
 * returns whether a guest will get it.
 */
int coroutine_fn GRAPH_RDLOCK image_io_co_flush(ImageIO *io, uint32_t disk,
                                                bool (*report)(void *, int),
                                                void *opaque);

#endif
