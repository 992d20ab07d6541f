/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The list is fixed before any disk's thread reads it, so it has no lock. */
#include "qemu/osdep.h"

#include "speculation/state/disk/filter/observers.h"

static GSList *observers;

void spec_disk_observe_writes(SpecDiskObserver *observer)
{
    observers = g_slist_append(observers, observer);
}

void spec_disk_notify_write(const JournalRequest *write)
{
    for (GSList *link = observers; link; link = link->next) {
        SpecDiskObserver *observer = link->data;

        observer(write);
    }
}
