/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Facts about a VM, and how two sets of them differ. */
#include "qemu/osdep.h"
#include "qapi/error.h"
#include "qemu/cutils.h"
#include "speculation/state/identity/description.h"

#define NAMED_DIFFERENCES 3
#define MAX_QUOTED 120

struct Description {
    GPtrArray *keys;
    GHashTable *values;
    guint second_part; /* the index of its first key; G_MAXUINT if none */
};

Description *description_new(void)
{
    Description *description = g_new(Description, 1);

    description->keys = g_ptr_array_new_with_free_func(g_free);
    description->values =
        g_hash_table_new_full(g_str_hash, g_str_equal, NULL, g_free);
    description->second_part = G_MAXUINT;
    return description;
}

void description_free(Description *description)
{
    g_hash_table_destroy(description->values);
    g_ptr_array_unref(description->keys);
    g_free(description);
}

const char *description_get(const Description *description, const char *key)
{
    return g_hash_table_lookup(description->values, key);
}

uint64_t description_get_number(const Description *description, const char *key)
{
    uint64_t number;

    return qemu_strtou64(description_get(description, key), NULL, 0, &number)
               ? 0
               : number;
}

char *description_next_key(const Description *description, char *what)
{
    char *key = g_strdup(g_strdelimit(what, "\t\n", ' '));

    for (int n = 2; description_get(description, key); n++) {
        g_free(key);
        key = g_strdup_printf("%s #%d", what, n);
    }
    g_free(what);
    return key;
}

static void description_insert(Description *description, char *key, char *value)
{
    g_ptr_array_add(description->keys, key);
    g_hash_table_insert(description->values, key, value);
}

void description_add(Description *description, char *what, char *value)
{
    description_insert(description, description_next_key(description, what),
                       g_strdelimit(value, "\t\n", ' '));
}

void description_begin_second_part(Description *description)
{
    description->second_part = description->keys->len;
}

bool description_has_second_part(const Description *description)
{
    return description->second_part != G_MAXUINT;
}

void description_encode(const Description *description, GByteArray *bytes)
{
    for (guint i = 0; i < description->keys->len; i++) {
        const char *key = description->keys->pdata[i];
        g_autofree char *line =
            g_strdup_printf("%s\t%s\n", key, description_get(description, key));

        if (i == description->second_part) {
            g_byte_array_append(bytes, (const uint8_t *)"", 1);
        }
        g_byte_array_append(bytes, (const uint8_t *)line, strlen(line));
    }
}

/* Returns how many bytes come before the first NUL. */
static size_t description_decode_part(Description *description,
                                      const uint8_t *bytes, size_t length)
{
    g_autofree char *text = g_strndup((const char *)bytes, length);
    g_auto(GStrv) lines = g_strsplit(text, "\n", -1);

    for (char **line = lines; *line; line++) {
        char *tab = strchr(*line, '\t');

        if (tab) {
            description_insert(description, g_strndup(*line, tab - *line),
                               g_strdup(tab + 1));
        }
    }
    return strlen(text);
}

Description *description_decode(const uint8_t *bytes, size_t length)
{
    Description *description = description_new();
    size_t first = description_decode_part(description, bytes, length);

    if (first < length) {
        description_begin_second_part(description);
        description_decode_part(description, bytes + first + 1,
                                length - first - 1);
    }
    return description;
}

typedef struct Sides {
    const Description *theirs, *ours;
    const char *there, *here;
} Sides;

static void note_difference(GPtrArray *differences, const char *key,
                            const Sides *sides)
{
    const char *theirs = description_get(sides->theirs, key);
    const char *ours = description_get(sides->ours, key);

    /* A switch that is off is as good as none. */
    if (!theirs && !g_strcmp0(ours, "false")) {
        return;
    }
    if (g_strcmp0(theirs, ours) && differences->len < NAMED_DIFFERENCES) {
        g_ptr_array_add(
            differences,
            g_strdup_printf("%.*s is %.*s %s and %.*s %s", MAX_QUOTED, key,
                            MAX_QUOTED, theirs ?: "missing", sides->there,
                            MAX_QUOTED, ours ?: "missing", sides->here));
    }
}

bool description_match(const Description *theirs, const char *there,
                       const Description *ours, const char *here, Error **errp)
{
    g_autoptr(GPtrArray) differences = g_ptr_array_new_with_free_func(g_free);
    const Sides sides = { theirs, ours, there, here };
    g_autofree char *list = NULL;
    g_autofree char *valid = NULL;

    /* In step, so that what both describe first is named first. */
    for (guint i = 0; i < MAX(theirs->keys->len, ours->keys->len); i++) {
        if (i < theirs->keys->len) {
            note_difference(differences, theirs->keys->pdata[i], &sides);
        }
        if (i < ours->keys->len &&
            !description_get(theirs, ours->keys->pdata[i])) {
            note_difference(differences, ours->keys->pdata[i], &sides);
        }
    }
    if (!differences->len) {
        return true;
    }
    g_ptr_array_add(differences, NULL);
    list = g_strjoinv("; ", (char **)differences->pdata);
    valid = g_utf8_make_valid(list, -1);
    error_setg(errp, "%s", valid);
    return false;
}
