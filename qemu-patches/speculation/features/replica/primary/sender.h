/* SPDX-License-Identifier: GPL-2.0-or-later */
/* What a primary does with one link.  Main loop only. */
#ifndef SPECULATION_FEATURES_REPLICA_PRIMARY_SENDER_H
#define SPECULATION_FEATURES_REPLICA_PRIMARY_SENDER_H

#include "speculation/features/replica/session/hello.h"
#include "speculation/features/replica/link/link.h"
#include "speculation/features/replica/primary/capture.h"

/* What the standby has said.  It outlasts the link. */
typedef struct SenderReport {
    bool accepted;
    bool refused;
    bool no_rollback;
    bool acknowledged; /* any epoch */
    bool goodbye_confirmed;
    bool deposed;
    bool consented; /* to a takeover that the standby may still make */
    uint64_t mark;  /* of the last whole epoch that was reaped; 0 if none */
} SenderReport;

/* Forgets the last link. */
void sender_reset(void);

/* Takes @channel and greets.  Schedules @on_change at whatever it hears. */
void sender_open(QIOChannel *channel, int fd, const Hello *hello,
                 QEMUBH *on_change);

/* NULL unless it is open. */
Link *sender_link(void);

SenderReport sender_report(void);

/* Rises as long as the standby takes in what is sent.  It is open. */
uint64_t sender_progress(void);

/* The payload of the standby's accept. */
ByteReader sender_offer(void);

/* Sends a frame after the epochs so far. */
void sender_send(StreamFrameType type, const void *payload, size_t length);

/* The same for one that has an answer.  Those come in order; NULL if not yet.
 */
void sender_ask(StreamFrameType type, const void *payload, size_t length);
GBytes *sender_next_answer(void);

/* Polls the main context.  NULL if the link has ended. */
GBytes *sender_await_answer(void);

bool sender_has_room(void);
bool sender_is_encoding(void);
bool sender_is_idle(void);

/* Takes @epoch, and numbers it.  The standby has accepted. */
void sender_submit(Epoch *epoch);

/* Frees what the standby has acknowledged, and releases its output. */
void sender_reap(void);

uint64_t sender_bytes_in_flight(void);

/* Answers a standby that asks to take over.  See SenderReport.consented. */
void sender_consent(void);

/* Lets a goodbye overtake the epochs that have not been sent. */
void sender_abandon_epochs(void);

void sender_say_goodbye(Goodbye goodbye);

/* As link_close().  Reaps, and takes back the epochs that are left. */
Error *sender_close(StreamFrameType last_word);

#endif
