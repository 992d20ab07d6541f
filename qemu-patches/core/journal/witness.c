/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * Only write-back changes a witness's block, and the header that moves past a
 * record has the hashes that follow from it.  So after a crash each sector
 * holds what the header says, or what a record of the replay has for it.
 */
#include "speculation/core/journal/witness.h"

#include <string.h>
#include <xxhash.h>

#include "speculation/core/journal/apply.h"
#include "speculation/core/journal/internal.h"

#define SECTOR (JOURNAL_BLOCK / JOURNAL_WITNESS_SECTORS)
#define UNKNOWN 0
/* No ring gets this far, so the cipher's stream is free here. */
#define HASH_POSITION (UINT64_C(1) << 63)
#define NOWHERE HASH_POSITION

/* Each choice that finds something costs a new header. */
#define CHOICE_INTERVAL G_TIME_SPAN_SECOND
#define CHOICE_ENTRIES 1024

/* Where hashes come from. */
typedef struct Source {
    JournalFile *file;
    const JournalHeader *header;
    JournalImages *images;
} Source;

/* To hash the sectors of a witness that lie within a range. */
typedef struct Look {
    uint32_t disk;
    unsigned place;
    uint64_t start, end;
    JournalWitness witness;
    int result;
} Look;

/* These come first, and stay.  The others take turns. */
static unsigned early_places(const JournalDisk *disk)
{
    return disk->witness_count * 2 / 3;
}

static bool overlaps(uint64_t block, uint64_t length, uint64_t offset,
                     uint64_t other_length)
{
    return block < offset + other_length && offset < block + length;
}

/* Spoils @sector: its hash must not tell what an encrypted disk holds. */
static uint32_t hash_sector(const Source *source, uint32_t disk,
                            uint8_t *sector, uint64_t offset)
{
    journal_crypt(source->header, source->images, disk, sector, SECTOR,
                  HASH_POSITION + offset);
    return XXH3_64bits_withSeed(sector, SECTOR, source->header->salt) | 1;
}

/* Of a sector that @record overlaps, once that is in the image. */
static uint32_t hash_after(const Source *source, const JournalRecord *record,
                           uint64_t offset)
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

static Look look_new(uint32_t disk, unsigned place, uint64_t start,
                     uint64_t end)
{
    uint64_t block = start - start % JOURNAL_BLOCK;

    return (Look){
        .disk = disk,
        .place = place,
        .start = (start + SECTOR - 1) / SECTOR * SECTOR,
        .end = MIN(end, block + JOURNAL_BLOCK) / SECTOR * SECTOR,
        .witness.offset = block,
    };
}

/* Reads the images.  What cannot be read stays unknown. */
static void look_at(const Source *source, GArray *looks)
{
    g_autofree JournalRequest *reads = g_new(JournalRequest, looks->len);
    g_autofree uint8_t *data = g_malloc_n(looks->len, JOURNAL_BLOCK);

    for (unsigned i = 0; i < looks->len; i++) {
        const Look *look = &g_array_index(looks, Look, i);

        reads[i] = (JournalRequest){
            .action = JOURNAL_READ,
            .disk = look->disk,
            .offset = look->start,
            .length = look->end - look->start,
            .data = data + i * JOURNAL_BLOCK,
        };
    }
    if (looks->len) {
        source->images->run(source->images, reads, looks->len);
    }
    for (unsigned i = 0; i < looks->len; i++) {
        Look *look = &g_array_index(looks, Look, i);
        uint8_t *sector = reads[i].data;

        look->result = reads[i].result;
        for (uint64_t at = look->start; look->result >= 0 && at < look->end;
             at += SECTOR, sector += SECTOR) {
            look->witness.hashes[at % JOURNAL_BLOCK / SECTOR] =
                hash_sector(source, look->disk, sector, at);
        }
    }
}

/* Looks at those of the first @count witnesses of @from that are on @disk. */
static GArray *look_again(const Source *source, uint32_t disk,
                          const JournalDisk *from, unsigned count)
{
    uint64_t size = journal_disk(source->header, disk)->size;
    GArray *looks = g_array_new(FALSE, FALSE, sizeof(Look));

    for (unsigned place = 0; place < count; place++) {
        uint64_t offset = from->witnesses[place].offset;
        Look look = look_new(disk, place, offset, size);

        if (offset % JOURNAL_BLOCK == 0 && look.start < look.end) {
            g_array_append_val(looks, look);
        }
    }
    look_at(source, looks);
    return looks;
}

void journal_witnesses_start(JournalHeader *header, JournalImages *images,
                             uint32_t index, uint32_t count,
                             const JournalDisk *last)
{
    JournalDisk *disk = journal_disk(header, index);
    Source source = { NULL, header, images };
    g_autoptr(GArray) looks = NULL;

    disk->witness_count = count;
    disk->witnesses = g_new(JournalWitness, count);
    looks = look_again(&source, index, last,
                       last ? MIN(early_places(last), early_places(disk)) : 0);
    for (unsigned place = 0; place < count; place++) {
        disk->witnesses[place] = place < looks->len
                                     ? g_array_index(looks, Look, place).witness
                                     : (JournalWitness){ .offset = NOWHERE };
    }
}

/* Recovery */

static bool replay_explains(const Source *source, const GArray *records,
                            uint32_t disk, uint64_t offset, uint32_t found)
{
    for (unsigned i = 0; i < records->len; i++) {
        const JournalRecord *record = &g_array_index(records, JournalRecord, i);

        if (record->disk == disk &&
            overlaps(offset, SECTOR, record->offset, record->length)) {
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
    Source source = { file, &scan->header, images };
    g_autoptr(GArray) looks =
        look_again(&source, index, disk, disk->witness_count);

    for (unsigned i = 0; i < looks->len; i++) {
        const Look *look = &g_array_index(looks, Look, i);

        if (look->result < 0) {
            return look->result;
        }
        for (unsigned sector = 0; sector < JOURNAL_WITNESS_SECTORS; sector++) {
            uint32_t noted = disk->witnesses[look->place].hashes[sector];
            uint32_t found = look->witness.hashes[sector];

            if (noted != UNKNOWN && noted != found &&
                !replay_explains(&source, scan->records, index,
                                 look->start + sector * SECTOR, found)) {
                return 0;
            }
        }
    }
    return 1;
}

/* A session at work */

void journal_witness_init(Journal *j)
{
    for (unsigned index = 0; index < j->header.disks->len; index++) {
        const JournalDisk *disk = journal_disk(&j->header, index);
        DiskWitnesses *own = &j->disks[index].witnesses;

        g_assert(disk->witness_count <= JOURNAL_WITNESSES);
        own->count = disk->witness_count;
        own->late_left = own->count - early_places(disk);
        for (unsigned place = 0; place < own->count; place++) {
            own->now[place] = disk->witnesses[place];
            own->before[place] = NOWHERE;
            own->chosen += own->now[place].offset != NOWHERE;
        }
        j->choice.needed |= own->count;
    }
}

bool journal_witness_guards(Journal *j, const JournalRequest *write)
{
    const DiskWitnesses *own = &j->disks[write->disk].witnesses;
    bool guarded = false;

    for (unsigned place = 0; place < own->count; place++) {
        guarded |= overlaps(own->now[place].offset, JOURNAL_BLOCK,
                            write->offset, write->length) ||
                   overlaps(own->before[place], JOURNAL_BLOCK, write->offset,
                            write->length);
    }
    return guarded;
}

void journal_witness_describe(Journal *j)
{
    for (unsigned index = 0; index < j->header.disks->len; index++) {
        const DiskWitnesses *own = &j->disks[index].witnesses;

        for (unsigned place = 0; place < own->count; place++) {
            journal_disk(&j->header, index)->witnesses[place] = own->now[place];
        }
    }
    j->choice.unstored = false;
}

/* The newest record for a sector counts. */
static void witness_follow(const Source *source, const GArray *records,
                           uint32_t disk, JournalWitness *witness)
{
    unsigned open = (1 << JOURNAL_WITNESS_SECTORS) - 1;

    for (unsigned i = records->len; open && i--;) {
        const JournalRecord *record = &g_array_index(records, JournalRecord, i);

        if (record->disk != disk || !overlaps(witness->offset, JOURNAL_BLOCK,
                                              record->offset, record->length)) {
            continue;
        }
        for (unsigned sector = 0; sector < JOURNAL_WITNESS_SECTORS; sector++) {
            uint64_t offset = witness->offset + sector * SECTOR;

            if ((open >> sector & 1) &&
                overlaps(offset, SECTOR, record->offset, record->length)) {
                witness->hashes[sector] = hash_after(source, record, offset);
                open &= ~(1 << sector);
            }
        }
    }
}

void journal_witness_follow(Journal *j, const GArray *records)
{
    JournalHeader header = j->header;
    Source source = { j->options.file, &header, j->options.images };
    unsigned disks = header.disks->len;
    g_autofree DiskWitnesses *next = NULL;

    if (!j->choice.needed) {
        return;
    }
    next = g_new(DiskWitnesses, disks);
    g_mutex_unlock(&j->lock);
    for (unsigned index = 0; index < disks; index++) {
        DiskWitnesses *own = &next[index];

        *own = j->disks[index].witnesses;
        own->late_left =
            own->count - early_places(journal_disk(&header, index));
        for (unsigned place = 0; place < own->count; place++) {
            witness_follow(&source, records, index, &own->now[place]);
        }
    }
    g_mutex_lock(&j->lock);
    for (unsigned index = 0; index < disks; index++) {
        j->disks[index].witnesses = next[index];
    }
    j->choice.last = NULL;
}

/* The next entry to choose from, if the images are as both headers say. */
static GList *choice_next(Journal *j)
{
    GList *next = j->choice.last ? j->choice.last->next : j->entries.head;

    return j->choice.needed && !j->choice.unstored && !j->copies_left &&
                   (j->options.xsync || !journal_is_through(j)) &&
                   !j->lost.error && j->retired == j->new_applied &&
                   j->begun <= j->retired && next &&
                   journal_may_copy(j, next->data)
               ? next
               : NULL;
}

int64_t journal_witness_due(Journal *j)
{
    if (j->choice.not_before > g_get_monotonic_time()) {
        return j->choice.not_before;
    }
    return choice_next(j) ? 0 : JOURNAL_NEVER;
}

/* Other sectors of the block may have straight writes that a cut can lose. */
static void choice_consider(Journal *j, const JournalRecord *record,
                            GArray *looks)
{
    DiskWitnesses *own = &j->disks[record->disk].witnesses;
    unsigned early = early_places(journal_disk(&j->header, record->disk));
    Look look = look_new(record->disk, own->chosen, record->offset,
                         record->offset + record->length);

    if ((own->chosen >= early && !own->late_left) ||
        record->action != JOURNAL_WRITE || look.start >= look.end) {
        return;
    }
    for (unsigned place = 0; place < own->count; place++) {
        if (own->now[place].offset == look.witness.offset) {
            return;
        }
    }
    if (own->chosen++ >= early) {
        look.place = early + (own->chosen - early - 1) % (own->count - early);
        own->late_left--;
    }
    own->before[look.place] = own->now[look.place].offset;
    own->now[look.place] = look.witness;
    g_array_append_val(looks, look);
}

bool journal_witness_step(Journal *j)
{
    g_autoptr(GArray) looks = g_array_new(FALSE, FALSE, sizeof(Look));
    JournalHeader header;
    Source source = { j->options.file, &header, j->options.images };
    unsigned seen = 0;
    GList *next;

    g_mutex_lock(&j->lock);
    for (; seen < CHOICE_ENTRIES && (next = choice_next(j)); seen++) {
        choice_consider(j, &((Entry *)next->data)->record, looks);
        j->choice.last = next;
    }
    header = j->header;
    g_mutex_unlock(&j->lock);

    look_at(&source, looks);

    g_mutex_lock(&j->lock);
    for (unsigned i = 0; i < looks->len; i++) {
        const Look *look = &g_array_index(looks, Look, i);

        j->disks[look->disk].witnesses.now[look->place] = look->witness;
        j->choice.unstored = true;
    }
    j->choice.not_before = g_get_monotonic_time() + CHOICE_INTERVAL;
    g_cond_signal(&j->syncer.wake);
    g_mutex_unlock(&j->lock);
    return seen;
}
