/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * One pass of a sync: it reads some blocks of the images while the guest runs,
 * and queues them for the standby, holes as zeroing.  Main loop.
 */
#ifndef SPECULATION_STATE_DISK_COPY_PASS_H
#define SPECULATION_STATE_DISK_COPY_PASS_H

#include "speculation/core/journal/disk-queue.h"
#include "speculation/state/disk/copy/block-set.h"

typedef struct PassOptions {
    /* From the main context, after each step: 0 or a negative errno. */
    void (*stepped)(int ret);

    /*
     * Optional.  Sends a question of compare.h, for pass_answer().  Blocks that
     * the standby has are then left out.
     */
    void (*ask)(const GByteArray *question);
    uint64_t seed;
} PassOptions;

/*
 * In a drained pause.  Takes @blocks.  It reads once the images have all
 * earlier writes, and so waits for the open speculations that have written.
 */
void pass_begin(GPtrArray *backends, BlockSet *blocks, DiskQueue *queue,
                const PassOptions *options);

/* Returns the blocks that it has not queued, or NULL if there is no pass. */
BlockSet *pass_end(void);

/* Starts to read up to @bytes more, unless enough is under way. */
void pass_step(size_t bytes);

/* For the oldest question.  Returns the bytes that it has compared, or -1. */
int64_t pass_answer(const uint8_t *hashes, size_t length);

/* Bytes that it has not dealt with yet. */
uint64_t pass_remaining(void);

#endif
