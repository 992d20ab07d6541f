/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Takes epochs out of the primary VM, and puts them on the wire. */
#include "qemu/osdep.h"
#include "speculation/base/clock.h"
#include "speculation/features/replica/contents/machine-state.h"
#include "speculation/features/replica/primary/capture.h"
#include "speculation/state/disk/copy/changes.h"
#include "speculation/state/disk/stream.h"

static Epoch *capture_new(StreamPages *pages)
{
    Epoch *epoch = g_new0(Epoch, 1);

    epoch->pages = pages;
    epoch->places = ram_stream_places(pages);
    epoch->taken_ms = spec_now_ms();
    epoch->writes = spec_disk_stream_take();
    epoch->ram_bytes = ram_stream_count(pages) * POOL_PAGE_SIZE;
    epoch->disk_bytes = disk_writes_data_bytes(epoch->writes);
    epoch->kept_ram_bytes = ram_stream_bytes(pages);
    return epoch;
}

Epoch *capture_part(const Checkpoint *oldest, size_t max_pages)
{
    return capture_new(
        ram_stream_take_part(oldest ? oldest->place : 0, max_pages));
}

static bool capture_hashes(Epoch *epoch, uint64_t ram_id, Error **errp)
{
    g_autoptr(GPtrArray) rams = spec_ram_list();

    epoch->end.flags |= EPOCH_RAM_HASH;
    epoch->end.ram_hash = ram_stream_hash(rams, ram_id);
    /* The disks can be read only as they are now. */
    if (ram_id) {
        return true;
    }
    epoch->end.flags |= EPOCH_DISK_HASH;
    return spec_disk_stream_hash(&epoch->end.disk_hash, errp);
}

Epoch *capture_whole(const Checkpoint *checkpoint, bool with_hashes,
                     Error **errp)
{
    uint64_t ram_id = checkpoint->has_ram ? checkpoint->place : 0;
    StreamPages *pages =
        ram_id ? ram_stream_take_oldest(ram_id) : ram_stream_take_present();
    g_autoptr(GByteArray) state = machine_state_encode(checkpoint);
    Epoch *epoch;

    ram_stream_add_state(pages, state);
    epoch = capture_new(pages);
    epoch->end.flags = EPOCH_WHOLE;
    epoch->mark = checkpoint->place;
    if (with_hashes && !capture_hashes(epoch, ram_id, errp)) {
        g_clear_pointer(&epoch, capture_take_back);
    }
    return epoch;
}

void capture_free(Epoch *epoch)
{
    g_clear_pointer(&epoch->pages, ram_stream_give_back);
    g_ptr_array_unref(epoch->writes);
    g_array_unref(epoch->places);
    g_free(epoch);
}

void capture_take_back(Epoch *epoch)
{
    ram_stream_resend(epoch->places);
    changes_add_writes(epoch->writes);
    capture_free(epoch);
}

void capture_encode(Epoch *epoch, EpochEncoder *encoder)
{
    ram_stream_encode(epoch->pages, encoder);
    for (guint i = 0; i < epoch->writes->len; i++) {
        epoch_put_write(encoder, epoch->writes->pdata[i]);
    }
}
