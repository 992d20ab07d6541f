/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * Files and directories.  A change of names is stable only once its directory
 * has been synced; syncing the file does not do it.  Nodes are
 * reference-counted.  The caller holds the device's lock.
 */
#ifndef POWERCUT_NODE_H
#define POWERCUT_NODE_H

#include "contents.h"

#include <glib.h>
#include <sys/stat.h>

typedef struct Node {
    ino_t number;
    mode_t mode;
    uid_t owner; /* only for stat(): nothing checks permissions */
    gid_t group;
    int64_t written_at; /* in microseconds; a cut does not take it back */
    char *name;         /* its latest, which faults and counters go by */

    Contents *contents; /* files only */

    /* Directories only.  The tables map names to nodes. */
    GHashTable *entries;
    GHashTable *stable_entries;
    GQueue changes; /* unsynced, oldest first */
} Node;

Node *node_new(mode_t mode);
Node *node_ref(Node *node);
void node_unref(Node *node);

/* Makes @name mean @child, or nothing if that is NULL, as part of @change. */
void node_link(Node *directory, const char *name, Node *child, uint64_t change);

/* Makes the changes of names before @change stable. */
void node_sync_directory(Node *directory, uint64_t change);

/* These do to every file below @node what their namesakes in Contents do. */
void node_evict(Node *node);
void node_cut(Node *node, const Fate *fate);

#endif
