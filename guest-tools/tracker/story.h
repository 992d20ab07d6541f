/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The steps by which a mark has travelled, in words. */
#ifndef SPECVM_TRACKER_STORY_H
#define SPECVM_TRACKER_STORY_H

#include <stdbool.h>

#include "records.h"

#define MAX_STORY 32

struct story {
    struct step steps[MAX_STORY]; /* the newest first */
    int length;
    bool is_whole; /* else the oldest steps have been overwritten */
};

/* Follows the steps back from the one with this @id. */
void story_read(struct story *story, const struct tracker_records *records,
                __u32 id);

/* Prints a line for each step, from the oldest on. */
void story_print(const struct story *story);

/* Prints the members "steps" and "complete" of a JSON object. */
void story_print_json(const struct story *story);

#endif
