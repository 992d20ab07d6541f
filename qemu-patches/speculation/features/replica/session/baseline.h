/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * What lets a sync send only the difference.  Main loop.
 *
 * Two hosts whose baselines have the same id have the same disks, but for the
 * blocks that either has in its copy/changes.h.  Each link makes a new id.  It
 * outlasts a clean exit in the pair's file, together with a stamp of the
 * images.
 */
#ifndef SPECULATION_FEATURES_REPLICA_SESSION_BASELINE_H
#define SPECULATION_FEATURES_REPLICA_SESSION_BASELINE_H

#include "qemu/uuid.h"
#include "speculation/core/bytes.h"

/* Before the journal starts, which may write to the images. */
void baseline_load(void);

/* Takes one whose images' stamp had changed, as it does under libvirt. */
void baseline_vouch(void);

/*
 * As QEMU exits: before the images close, and after, since closing writes to
 * them.  It is stored only if there is a pair's file.
 */
void baseline_list_images(void);
void baseline_store(void);

/* The standby's side */

/* Appends its id and its changes. */
void baseline_offer(GByteArray *offer);

/* The primary knows of those changes now.  Without @id there is no baseline. */
void baseline_adopt(const QemuUUID *id);

/* Any thread.  The disks are the primary's as of a whole epoch. */
void baseline_clear_changes(void);

/* The primary's side */

/*
 * Adds the blocks that the standby may lack to our changes, and takes on @id.
 * Returns false if that is all of them.
 */
bool baseline_accept(ByteReader *offer, const QemuUUID *id);

/* The standby has taken on that id too. */
void baseline_confirm(void);

#endif
