/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * A marker is a small text file beside an image.  It says that the image is one
 * disk of a journal's session, and is not whole without that journal.
 */
#ifndef SPECULATION_CORE_JOURNAL_STORE_MARKER_H
#define SPECULATION_CORE_JOURNAL_STORE_MARKER_H

#include "speculation/core/journal/store/format.h"

typedef struct JournalMarker {
    char *session; /* see journal_session_name() */
    uint32_t disk;
    char *journal; /* where it was; only for messages */
} JournalMarker;

char *journal_session_name(const JournalHeader *header);

char *journal_marker_path(const char *image);

/* NULL without an error if @image has no marker. */
JournalMarker *journal_marker_read(const char *image, GError **error);
void journal_marker_free(JournalMarker *marker);
G_DEFINE_AUTOPTR_CLEANUP_FUNC(JournalMarker, journal_marker_free)

/* A marker's text, and the reverse.  NULL if that is no marker. */
char *journal_marker_format(const JournalMarker *marker);
JournalMarker *journal_marker_parse(const char *text, size_t length);

/* Whether @image has a marker, be it empty, or its folder can take one. */
bool journal_marker_is_possible(const char *image);

/*
 * Both are durable on return, and return 0 or a negative errno.  A marker that
 * cannot be removed, or that root finds to be another user's, is emptied.
 */
int journal_marker_write(const char *image, const JournalMarker *marker);
int journal_marker_remove(const char *image);

#endif
