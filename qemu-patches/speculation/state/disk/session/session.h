/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The journal in use, with its filters, markers and threads.  There is at most
 * one session, and its disks are fixed.  BQL, outside coroutines.
 */
#ifndef SPECULATION_STATE_DISK_SESSION_SESSION_H
#define SPECULATION_STATE_DISK_SESSION_SESSION_H

#include "qapi/qapi-types-speculation-disk.h"
#include "speculation/state/disk/image/image-io.h"

/*
 * Starts a session for @backends, an array of BlockBackend, in the drained or
 * missing journal at @path.  Without a path it is a temporary file, which will
 * do for temporary disks.
 */
bool session_open(const char *path, GPtrArray *backends, Error **errp);

/* The checks of session_open() that need no write access to the disks. */
bool session_check(const char *path, GPtrArray *backends, Error **errp);

/* Both are NULL between sessions. */
ImageIO *session_io(void);
Journal *session_journal(void);

/* Of the current or last session, as markers have it; NULL before the first. */
const char *session_name(void);

bool session_has_backend(BlockBackend *blk);

/* Both hold for later sessions too.  The second overrules the first. */
void session_write_through(SpeculationWriteThrough reason, bool holds);
void session_need_replay(bool needed);

/* This and later sessions add their writes to @queue, unless it is NULL. */
void session_set_stream(DiskQueue *queue);

bool session_is_frozen(void);

/* If it writes through: waits until the images are whole, or storage fails. */
void session_await_images(void);

/* Waits until the committed writes so far are durable. */
bool session_sync(Error **errp);

/*
 * Drains the journal and ends the session, if there is one.  If storage fails,
 * the session goes on.  No speculation may be open.
 */
bool session_close(Error **errp);

/* Ends the session as a crash would. */
void session_abandon(void);

/* @path is the journal's, and empty if that is temporary. */
SpeculationJournalInfo *session_query(const char *path);

#endif
