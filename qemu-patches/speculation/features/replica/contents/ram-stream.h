/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The RAM half of replication.  A block's place in spec_ram_list() is its
 * number on the wire.  Counts are in pages.  BQL unless noted.
 */
#ifndef SPECULATION_FEATURES_REPLICA_CONTENTS_RAM_STREAM_H
#define SPECULATION_FEATURES_REPLICA_CONTENTS_RAM_STREAM_H

#include "speculation/core/stream/epoch.h"
#include "speculation/state/ram/blocks.h"

/* Pages on their way to the standby, in the order in which they were taken. */
typedef struct StreamPages StreamPages;

/* In a drained pause.  Makes all RAM unsent, and begins a pass over it. */
bool ram_stream_start(Error **errp);

/* Follows the start, once the guest runs again: it takes a while. */
void ram_stream_skip_holes(void);

/* All that was taken has been given back.  It may be repeated. */
void ram_stream_stop(void);

/* The same, but keeps track of what is unsent. */
void ram_stream_rest(void);
bool ram_stream_is_resting(void);

/* Limits a rest. */
void ram_stream_stop_in(int64_t ms);

/* In a pause.  Ends the rest, and begins a pass over what is unsent. */
void ram_stream_resume(void);

/*
 * In a pause: makes what has been written unsent.  While a speculation is open,
 * none of that could be sent, and this is left to the checkpoints.
 */
void ram_stream_collect(void);

/* Unsent as of the backend's last collect. */
size_t ram_stream_unsent(void);

/* Unsent, or written since. */
size_t ram_stream_backlog(void);

/*
 * Goes on with the pass for up to @limit unsent pages, while the guest runs.
 * Leaves those that have changed since the oldest checkpoint, @id, unless 0.
 */
StreamPages *ram_stream_take_part(uint64_t id, size_t limit);

bool ram_stream_pass_is_over(void);
void ram_stream_begin_pass(void);

/* All that the standby lacks, as it is now.  In a drained pause. */
StreamPages *ram_stream_take_present(void);

/* All that it lacks, as it was at the oldest checkpoint, @id. */
StreamPages *ram_stream_take_oldest(uint64_t id);

/* The machine's state goes to the block after those of the list. */
void ram_stream_add_state(StreamPages *pages, const GByteArray *state);

/* How many of the guest's pages it has dealt with, and what it keeps. */
size_t ram_stream_count(const StreamPages *pages);
size_t ram_stream_bytes(const StreamPages *pages);

/* Once, in any thread. */
void ram_stream_encode(StreamPages *pages, EpochEncoder *encoder);

void ram_stream_give_back(StreamPages *pages);

/* Which of the guest's pages it has.  The caller gets a reference. */
GArray *ram_stream_places(const StreamPages *pages);

/* Makes those unsent again. */
void ram_stream_resend(const GArray *places);

/* At the oldest checkpoint, @id.  With 0, of the guest's mapping, unlocked. */
uint64_t ram_stream_hash(const GPtrArray *rams, uint64_t id);

#endif
