/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * Frames over a connection.  One thread reads; another does the jobs that
 * write, and sends heartbeats while there are none.  Neither holds the BQL.
 *
 * Only the reader decides that the link has ended, so a last frame from the
 * peer is never missed because a write failed first.
 */
#ifndef SPECULATION_FEATURES_REPLICA_LINK_LINK_H
#define SPECULATION_FEATURES_REPLICA_LINK_LINK_H

#include "io/channel.h"
#include "speculation/core/stream/stream.h"

typedef struct Link Link;

typedef struct LinkOps {
    /*
     * In the reader, for each intact frame but empty heartbeats.  Returns
     * false to end the link, with an error unless that is on purpose.
     */
    bool (*received)(Link *link, StreamFrameType type, const uint8_t *payload,
                     size_t length, Error **errp);

    /* In the reader, as its last act.  May be NULL. */
    void (*ending)(void);

    /* In the writer, for each job.  May be NULL if there are none. */
    void (*work)(Link *link, void *job);
} LinkOps;

/* Takes @channel, which runs over @fd.  Schedules @on_end when it has ended. */
Link *link_new(QIOChannel *channel, int fd, const LinkOps *ops, QEMUBH *on_end);

/* Starts heartbeats, and takes silence for @timeout_ms as loss.  Any thread. */
void link_establish(Link *link, int timeout_ms);

/* Jobs that have not begun when the link closes are skipped. */
void link_submit(Link *link, void *job);

/* Any thread.  Blocks; on a broken or closing link it does nothing. */
void link_send(Link *link, StreamFrameType type, const void *payload,
               size_t length);
void link_send_number(Link *link, StreamFrameType type, uint64_t number);

bool link_has_ended(Link *link);

/* Without a last word, and not after a silence of either side. */
bool link_peer_has_hung_up(Link *link);

/* Also if frames from before the peer hung up have still to be read. */
bool link_is_ending(Link *link);

/* Bytes sent and received. */
uint64_t link_traffic(Link *link);

/* Rises while anything but heartbeats is on the move.  Main loop. */
uint64_t link_work_progress(Link *link);

/*
 * Tries briefly to send @last_word unless that is 0, stops the threads and
 * frees the link.  Returns the error that it ended with by itself, if any.
 * Main loop; polls the main context.
 */
Error *link_close(Link *link, StreamFrameType last_word);

/* Sets @errp from an error of core/stream/stream.h, which it frees.  Returns
 * false. */
bool link_blame_peer(GError *error, Error **errp);

#endif
