/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * Lets the host change the disks of a guest that stands still, in an open
 * speculation.  Main loop.  All works without disks.
 */
#ifndef SPECULATION_STATE_DISK_PUT_H
#define SPECULATION_STATE_DISK_PUT_H

#include "speculation/core/journal/store/io.h"

/* The sequence number of the next write. */
uint64_t spec_disk_next_mark(void);

/*
 * Moves the start of @write on as far as the journal has room now.  Fails if it
 * will get no more.
 */
bool spec_disk_put(JournalRequest *write, Error **errp);

/*
 * While @wanted, the journal does not write through, so that a crash leaves all
 * of a speculation or none.  Returns whether that has taken effect.  Its end
 * waits for the images of a VM that writes through.
 */
bool spec_disk_keep_whole(bool wanted);

/* In a pause.  Later output waits until the writes so far are durable. */
void spec_disk_put_flush(void);

/* Hurries the writes below @mark, and tells whether they have arrived. */
bool spec_disk_is_in_images(uint64_t mark);

/* Fails while the guest's file systems are frozen, or storage fails. */
bool spec_disk_check_steady(Error **errp);

#endif
