/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Recovery may be cut short at any point, and run again. */
#ifndef SPECULATION_CORE_JOURNAL_STORE_RECOVER_H
#define SPECULATION_CORE_JOURNAL_STORE_RECOVER_H

#include "speculation/core/journal/store/scan.h"

/* Replays what @scan found, and leaves the journal drained. */
bool journal_recover(JournalFile *file, JournalScan *scan,
                     JournalImages *images, JournalFault *fault);

#endif
