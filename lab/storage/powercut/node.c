/* SPDX-License-Identifier: GPL-2.0-or-later */
/* A tree of names that forgets. */
#include "node.h"

#include <unistd.h>

typedef struct NameChange {
    uint64_t change;
    char *name;
    Node *child;
} NameChange;

static void entries_unref_node(void *node)
{
    node_unref(node);
}

static GHashTable *entries_new(void)
{
    return g_hash_table_new_full(g_str_hash, g_str_equal, g_free,
                                 entries_unref_node);
}

static void entries_set(GHashTable *entries, const char *name, Node *child)
{
    if (child) {
        g_hash_table_replace(entries, g_strdup(name), node_ref(child));
    } else {
        g_hash_table_remove(entries, name);
    }
}

static void name_change_free(void *opaque)
{
    NameChange *change = opaque;

    g_clear_pointer(&change->child, node_unref);
    g_free(change->name);
    g_free(change);
}

static void node_clear(void *opaque)
{
    Node *node = opaque;

    g_free(node->name);
    g_clear_pointer(&node->contents, contents_free);
    g_clear_pointer(&node->entries, g_hash_table_unref);
    g_clear_pointer(&node->stable_entries, g_hash_table_unref);
    g_queue_clear_full(&node->changes, name_change_free);
}

Node *node_new(mode_t mode)
{
    static ino_t last_number;
    Node *node = g_rc_box_new0(Node);

    node->number = ++last_number;
    node->mode = mode;
    node->owner = getuid();
    node->group = getgid();
    node->name = g_strdup(".");
    if (S_ISDIR(mode)) {
        node->entries = entries_new();
        node->stable_entries = entries_new();
    } else {
        node->contents = contents_new();
    }
    return node;
}

Node *node_ref(Node *node)
{
    return g_rc_box_acquire(node);
}

void node_unref(Node *node)
{
    g_rc_box_release_full(node, node_clear);
}

static void node_enter(Node *directory, const char *name, Node *child)
{
    if (child) {
        g_free(child->name);
        child->name = g_strdup(name);
    }
    entries_set(directory->entries, name, child);
}

void node_link(Node *directory, const char *name, Node *child, uint64_t change)
{
    NameChange *entry = g_new(NameChange, 1);

    *entry =
        (NameChange){ change, g_strdup(name), child ? node_ref(child) : NULL };
    g_queue_push_tail(&directory->changes, entry);
    node_enter(directory, name, child);
}

static void node_settle_names(Node *directory, uint64_t before,
                              const Fate *fate)
{
    NameChange *entry;

    while ((entry = g_queue_peek_head(&directory->changes)) &&
           entry->change < before) {
        if (fate_keeps(fate, entry->change)) {
            entries_set(directory->stable_entries, entry->name, entry->child);
        }
        name_change_free(g_queue_pop_head(&directory->changes));
    }
}

void node_sync_directory(Node *directory, uint64_t change)
{
    node_settle_names(directory, change, &(Fate){ .keep = 1 });
}

void node_evict(Node *node)
{
    GHashTableIter iter;
    void *child;

    if (node->contents) {
        contents_evict(node->contents);
        return;
    }
    g_hash_table_iter_init(&iter, node->entries);
    while (g_hash_table_iter_next(&iter, NULL, &child)) {
        node_evict(child);
    }
}

void node_cut(Node *node, const Fate *fate)
{
    GHashTableIter iter;
    void *name, *child;

    if (node->contents) {
        contents_cut(node->contents, fate);
        return;
    }
    node_settle_names(node, UINT64_MAX, fate);
    g_hash_table_remove_all(node->entries);
    g_hash_table_iter_init(&iter, node->stable_entries);
    while (g_hash_table_iter_next(&iter, &name, &child)) {
        node_enter(node, name, child);
        node_cut(child, fate);
    }
}
