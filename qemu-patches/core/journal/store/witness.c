/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Hashes witnesses from the images or the ring, and checks them. */
#include "speculation/core/journal/store/witness.h"

#include <string.h>
#include <xxhash.h>

#include "speculation/core/journal/store/apply.h"

#define SECTOR (JOURNAL_BLOCK / JOURNAL_WITNESS_SECTORS)
#define UNKNOWN 0
/* No ring gets this far, so the cipher's stream is free here. */
#define HASH_POSITION (UINT64_C(1) << 63)

/* Overwrites @sector: its hash must not tell what an encrypted disk holds. */
static uint32_t hash_sector(const WitnessSource *source, uint32_t disk,
                            uint8_t *sector, uint64_t offset)
{
    journal_crypt(source->header, source->images, disk, sector, SECTOR,
                  HASH_POSITION + offset);
    return XXH3_64bits_withSeed(sector, SECTOR, source->header->salt) | 1;
}

/* Of a sector that @record overlaps, once that is in the image. */
static uint32_t hash_after(const WitnessSource *source,
                           const JournalRecord *record, uint64_t offset)
{
    uint64_t position = record->position + (offset - record->offset);
    uint8_t sector[SECTOR];

    if (record->action != JOURNAL_WRITE || offset < record->offset ||
        offset + SECTOR > record->offset + record->length ||
        journal_ring_read(source->file, source->header->capacity, sector,
                          SECTOR, position) < 0) {
        return UNKNOWN;
    }
    journal_crypt(source->header, source->images, record->disk, sector, SECTOR,
                  position);
    return hash_sector(source, record->disk, sector, offset);
}

WitnessRead witness_read_new(uint32_t disk, unsigned place, uint64_t start,
                             uint64_t end)
{
    uint64_t block = start - start % JOURNAL_BLOCK;

    return (WitnessRead){
        .disk = disk,
        .place = place,
        .start = (start + SECTOR - 1) / SECTOR * SECTOR,
        .end = MIN(end, block + JOURNAL_BLOCK) / SECTOR * SECTOR,
        .witness.offset = block,
    };
}

void witness_read_all(const WitnessSource *source, GArray *reads)
{
    g_autofree JournalRequest *requests = g_new(JournalRequest, reads->len);
    g_autofree uint8_t *data = g_malloc_n(reads->len, JOURNAL_BLOCK);

    for (unsigned i = 0; i < reads->len; i++) {
        const WitnessRead *read = &g_array_index(reads, WitnessRead, i);

        requests[i] = (JournalRequest){
            .action = JOURNAL_READ,
            .disk = read->disk,
            .offset = read->start,
            .length = read->end - read->start,
            .data = data + i * JOURNAL_BLOCK,
        };
    }
    if (reads->len) {
        source->images->run(source->images, requests, reads->len);
    }
    for (unsigned i = 0; i < reads->len; i++) {
        WitnessRead *read = &g_array_index(reads, WitnessRead, i);
        uint8_t *sector = requests[i].data;

        read->result = requests[i].result;
        for (uint64_t at = read->start; read->result >= 0 && at < read->end;
             at += SECTOR, sector += SECTOR) {
            read->witness.hashes[at % JOURNAL_BLOCK / SECTOR] =
                hash_sector(source, read->disk, sector, at);
        }
    }
}

/* Hashes those of the first @count witnesses of @from that are on @disk. */
static GArray *witness_read_again(const WitnessSource *source, uint32_t disk,
                                  const JournalDisk *from, unsigned count)
{
    uint64_t size = journal_disk(source->header, disk)->size;
    GArray *reads = g_array_new(FALSE, FALSE, sizeof(WitnessRead));

    for (unsigned place = 0; place < count; place++) {
        uint64_t offset = from->witnesses[place].offset;
        WitnessRead read = witness_read_new(disk, place, offset, size);

        if (offset % JOURNAL_BLOCK == 0 && read.start < read.end) {
            g_array_append_val(reads, read);
        }
    }
    witness_read_all(source, reads);
    return reads;
}

void journal_witnesses_start(JournalHeader *header, JournalImages *images,
                             uint32_t index, uint32_t count,
                             const JournalDisk *last)
{
    JournalDisk *disk = journal_disk(header, index);
    WitnessSource source = { NULL, header, images };
    g_autoptr(GArray) reads = NULL;

    disk->witness_count = count;
    disk->witnesses = g_new(JournalWitness, count);
    reads = witness_read_again(
        &source, index, last,
        last ? MIN(witness_early_places(last), witness_early_places(disk)) : 0);
    for (unsigned place = 0; place < count; place++) {
        disk->witnesses[place] =
            place < reads->len
                ? g_array_index(reads, WitnessRead, place).witness
                : (JournalWitness){ .offset = WITNESS_NOWHERE };
    }
}

/* The newest record for a sector counts. */
void witness_apply_records(const WitnessSource *source, const GArray *records,
                           uint32_t disk, JournalWitness *witness)
{
    unsigned open = (1 << JOURNAL_WITNESS_SECTORS) - 1;

    for (unsigned i = records->len; open && i--;) {
        const JournalRecord *record = &g_array_index(records, JournalRecord, i);

        if (record->disk != disk ||
            !ranges_overlap(witness->offset, JOURNAL_BLOCK, record->offset,
                            record->length)) {
            continue;
        }
        for (unsigned sector = 0; sector < JOURNAL_WITNESS_SECTORS; sector++) {
            uint64_t offset = witness->offset + sector * SECTOR;

            if ((open >> sector & 1) &&
                ranges_overlap(offset, SECTOR, record->offset,
                               record->length)) {
                witness->hashes[sector] = hash_after(source, record, offset);
                open &= ~(1 << sector);
            }
        }
    }
}

/* Recovery */

static bool replay_explains(const WitnessSource *source, const GArray *records,
                            uint32_t disk, uint64_t offset, uint32_t found)
{
    for (unsigned i = 0; i < records->len; i++) {
        const JournalRecord *record = &g_array_index(records, JournalRecord, i);

        if (record->disk == disk &&
            ranges_overlap(offset, SECTOR, record->offset, record->length)) {
            uint32_t hash = hash_after(source, record, offset);

            if (hash == UNKNOWN || hash == found) {
                return true;
            }
        }
    }
    return false;
}

int journal_witnesses_agree(JournalFile *file, const JournalScan *scan,
                            JournalImages *images, uint32_t index)
{
    const JournalDisk *disk = journal_disk(&scan->header, index);
    WitnessSource source = { file, &scan->header, images };
    g_autoptr(GArray) reads =
        witness_read_again(&source, index, disk, disk->witness_count);

    for (unsigned i = 0; i < reads->len; i++) {
        const WitnessRead *read = &g_array_index(reads, WitnessRead, i);

        if (read->result < 0) {
            return read->result;
        }
        for (unsigned sector = 0; sector < JOURNAL_WITNESS_SECTORS; sector++) {
            uint32_t noted = disk->witnesses[read->place].hashes[sector];
            uint32_t found = read->witness.hashes[sector];

            if (noted != UNKNOWN && noted != found &&
                !replay_explains(&source, scan->records, index,
                                 read->start + sector * SECTOR, found)) {
                return 0;
            }
        }
    }
    return 1;
}
