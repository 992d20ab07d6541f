/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * Chooses the witnesses of a journal in use, and keeps their hashes up to date.
 *
 * Only write-back changes a witness's block, and the header that moves past a
 * record has the hashes that follow from it.  So after a crash each sector
 * holds what the header says, or what a record of the replay has for it.
 */
#include "speculation/core/journal/internal.h"
#include "speculation/core/journal/store/witness.h"

/* Each choice that finds something costs a new header. */
#define CHOICE_INTERVAL G_TIME_SPAN_SECOND
#define CHOICE_ENTRIES 1024

void journal_witness_init(Journal *j)
{
    for (unsigned index = 0; index < j->header.disks->len; index++) {
        const JournalDisk *disk = journal_disk(&j->header, index);
        DiskWitnesses *own = &j->disks[index].witnesses;

        g_assert(disk->witness_count <= JOURNAL_WITNESSES);
        own->count = disk->witness_count;
        own->late_left = own->count - witness_early_places(disk);
        for (unsigned place = 0; place < own->count; place++) {
            own->now[place] = disk->witnesses[place];
            own->before[place] = WITNESS_NOWHERE;
            own->chosen += own->now[place].offset != WITNESS_NOWHERE;
        }
        j->choice.needed |= own->count;
    }
}

bool journal_witness_guards(Journal *j, const JournalRequest *write)
{
    const DiskWitnesses *own = &j->disks[write->disk].witnesses;
    bool guarded = false;

    for (unsigned place = 0; place < own->count; place++) {
        guarded |= ranges_overlap(own->now[place].offset, JOURNAL_BLOCK,
                                  write->offset, write->length) ||
                   ranges_overlap(own->before[place], JOURNAL_BLOCK,
                                  write->offset, write->length);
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

void journal_witness_follow(Journal *j, const GArray *records)
{
    JournalHeader header = j->header;
    WitnessSource source = { j->options.file, &header, j->options.images };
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
            own->count - witness_early_places(journal_disk(&header, index));
        for (unsigned place = 0; place < own->count; place++) {
            witness_apply_records(&source, records, index, &own->now[place]);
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
                            GArray *reads)
{
    DiskWitnesses *own = &j->disks[record->disk].witnesses;
    unsigned early =
        witness_early_places(journal_disk(&j->header, record->disk));
    WitnessRead read =
        witness_read_new(record->disk, own->chosen, record->offset,
                         record->offset + record->length);

    if ((own->chosen >= early && !own->late_left) ||
        record->action != JOURNAL_WRITE || read.start >= read.end) {
        return;
    }
    for (unsigned place = 0; place < own->count; place++) {
        if (own->now[place].offset == read.witness.offset) {
            return;
        }
    }
    if (own->chosen++ >= early) {
        read.place = early + (own->chosen - early - 1) % (own->count - early);
        own->late_left--;
    }
    own->before[read.place] = own->now[read.place].offset;
    own->now[read.place] = read.witness;
    g_array_append_val(reads, read);
}

bool journal_witness_step(Journal *j)
{
    g_autoptr(GArray) reads = g_array_new(FALSE, FALSE, sizeof(WitnessRead));
    JournalHeader header;
    WitnessSource source = { j->options.file, &header, j->options.images };
    unsigned seen = 0;
    GList *next;

    g_mutex_lock(&j->lock);
    for (; seen < CHOICE_ENTRIES && (next = choice_next(j)); seen++) {
        choice_consider(j, &((Entry *)next->data)->record, reads);
        j->choice.last = next;
    }
    header = j->header;
    g_mutex_unlock(&j->lock);

    witness_read_all(&source, reads);

    g_mutex_lock(&j->lock);
    for (unsigned i = 0; i < reads->len; i++) {
        const WitnessRead *read = &g_array_index(reads, WitnessRead, i);

        j->disks[read->disk].witnesses.now[read->place] = read->witness;
        j->choice.unstored = true;
    }
    j->choice.not_before = g_get_monotonic_time() + CHOICE_INTERVAL;
    g_cond_signal(&j->syncer.wake);
    g_mutex_unlock(&j->lock);
    return seen;
}
