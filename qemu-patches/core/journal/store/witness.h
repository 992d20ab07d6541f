/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * Lets recovery tell by its content that a raw disk has been used or replaced.
 * The header has hashes of a few blocks, the witnesses: the first that the
 * guest wrote, which the next boot or mount writes again, and some of the last,
 * which a replay would overwrite and a backup lacks.
 */
#ifndef SPECULATION_CORE_JOURNAL_STORE_WITNESS_H
#define SPECULATION_CORE_JOURNAL_STORE_WITNESS_H

#include "speculation/core/journal/store/scan.h"

/* Of all disks together, which take 40 KiB of the header. */
#define JOURNAL_ALL_WITNESSES 1024

/* The offset of a place that has no witness. */
#define WITNESS_NOWHERE (UINT64_C(1) << 63)

/* Where hashes come from. */
typedef struct WitnessSource {
    JournalFile *file;
    const JournalHeader *header;
    JournalImages *images;
} WitnessSource;

/* A request to hash those sectors of a witness that lie within a range. */
typedef struct WitnessRead {
    uint32_t disk;
    unsigned place;
    uint64_t start, end;
    JournalWitness witness;
    int result;
} WitnessRead;

/* The first places keep their witnesses.  The others are reused in turn. */
static inline unsigned witness_early_places(const JournalDisk *disk)
{
    return disk->witness_count * 2 / 3;
}

static inline bool ranges_overlap(uint64_t block, uint64_t length,
                                  uint64_t offset, uint64_t other_length)
{
    return block < offset + other_length && offset < block + length;
}

/* For the whole sectors from @start to @end, or to the end of that block. */
WitnessRead witness_read_new(uint32_t disk, unsigned place, uint64_t start,
                             uint64_t end);

/* Does an array of those.  What the images cannot read stays unknown. */
void witness_read_all(const WitnessSource *source, GArray *reads);

/* Gives @witness the hashes that it has once @records are in its image. */
void witness_apply_records(const WitnessSource *source, const GArray *records,
                           uint32_t disk, JournalWitness *witness);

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
