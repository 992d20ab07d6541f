/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * Lets recovery tell by its content that a raw disk has been used or replaced.
 * The header has hashes of a few blocks, the witnesses: the first that the
 * guest wrote, which the next boot or mount writes again, and some of the last,
 * which a replay would overwrite and a backup lacks.
 */
#ifndef SPECULATION_CORE_JOURNAL_WITNESS_H
#define SPECULATION_CORE_JOURNAL_WITNESS_H

#include "speculation/core/journal/scan.h"

/* Of all disks together, which take 40 KiB of the header. */
#define JOURNAL_ALL_WITNESSES 1024

/*
 * Gives @disk of a new session's header @count places for witnesses.  It takes
 * over the early ones of @last, if that is set.  Reads the image.
 */
void journal_witnesses_start(JournalHeader *header, JournalImages *images,
                             uint32_t disk, uint32_t count,
                             const JournalDisk *last);

/* 1 if the session can have left @disk as it is, 0 if not, or -errno. */
int journal_witnesses_agree(JournalFile *file, const JournalScan *scan,
                            JournalImages *images, uint32_t disk);

#endif
