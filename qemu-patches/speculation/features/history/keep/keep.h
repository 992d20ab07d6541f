/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * Makes a restore point of the checkpoint at which a speculation has begun.  A
 * keep is made in the main loop, and then finished by a job while the guest
 * runs on.  The speculation may end meanwhile.
 */
#ifndef SPECULATION_FEATURES_HISTORY_KEEP_KEEP_H
#define SPECULATION_FEATURES_HISTORY_KEEP_KEEP_H

#include "speculation/features/history/archive/points.h"
#include "speculation/timeline/open.h"

typedef struct Keep Keep;

typedef struct KeepLabel {
    SpeculationPointKind kind;
    const char *name, *note; /* each may be NULL */
} KeepLabel;

void keep_init(void);

/* Main loop. */
Keep *keep_new(Speculation *speculation, const KeepLabel *label, Error **errp);

/* Main loop.  Fails while the present is an operator's to decide. */
bool keep_check_decided(Error **errp);

/* Main loop.  Begins a speculation of our own, unless that fails. */
Speculation *keep_begin_speculation(Error **errp);

/* For a job, as is the rest.  Keeps the next checkpoint's pause short. */
bool keep_prepare(Error **errp);

/* Prepares, and makes a keep of the present. */
Keep *keep_new_of_present(const KeepLabel *label, Error **errp);

/*
 * Frees @keep.  Returns once the point is durable, and sets @name unless that
 * is NULL.
 */
Pin *keep_finish(Keep *keep, char **name, Error **errp);

#endif
