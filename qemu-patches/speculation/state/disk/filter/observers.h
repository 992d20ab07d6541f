/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Shows features the guest's writes to its disks. */
#ifndef SPECULATION_STATE_DISK_FILTER_OBSERVERS_H
#define SPECULATION_STATE_DISK_FILTER_OBSERVERS_H

#include "speculation/core/journal/store/io.h"

/*
 * Sees each write, zeroing or discard just before it enters the journal.  In a
 * speculation all do.  Runs in the disk's thread, and must not keep @write.
 */
typedef void SpecDiskObserver(const JournalRequest *write);

/* Before the first disk exists.  It stays until QEMU exits. */
void spec_disk_observe_writes(SpecDiskObserver *observer);

/* For the filter. */
void spec_disk_notify_write(const JournalRequest *write);

#endif
