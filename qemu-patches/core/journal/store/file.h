/* SPDX-License-Identifier: GPL-2.0-or-later */
/* A journal in the host's file system. */
#ifndef SPECULATION_CORE_JOURNAL_STORE_FILE_H
#define SPECULATION_CORE_JOURNAL_STORE_FILE_H

#include "speculation/core/journal/store/io.h"

typedef enum JournalAccess {
    JOURNAL_ACCESS_READ,
    JOURNAL_ACCESS_WRITE,
    JOURNAL_ACCESS_CREATE, /* write, and create it empty if it is missing */
} JournalAccess;

/* Locks the file until it is closed: one writer, or any number of readers. */
JournalFile *journal_file_open(const char *path, JournalAccess access,
                               GError **error);
void journal_file_unlock(JournalFile *file);
void journal_file_close(JournalFile *file);

/* For a file that ends with the process. */
void journal_file_skip_syncs(JournalFile *file);

/* Makes the creation or removal of @path durable.  0 or a negative errno. */
int journal_sync_directory_of(const char *path);

/*
 * A number that stays with a file when it is renamed and that no other file
 * has, or 0 if the file system cannot tell.  Copies get a new one, so it can
 * only prove that two images were exchanged, never that one is wrong.
 */
uint64_t journal_file_stamp(const char *path);

#endif
