/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Takes epochs out of the primary VM, and puts them on the wire. */
#include "qemu/osdep.h"
#include "speculation/features/replica/contents/machine-state.h"
#include "speculation/features/replica/primary/capture.h"
#include "speculation/state/disk/stream.h"

static Epoch *capture_new(StreamPages *pages)
{
    Epoch *epoch = g_new0(Epoch, 1);

    epoch->pages = pages;
    epoch->writes = spec_disk_stream_take();
    epoch->ram_bytes = ram_stream_count(pages) * POOL_PAGE_SIZE;
    epoch->bytes = epoch->ram_bytes + disk_writes_data_bytes(epoch->writes);
    return epoch;
}

Epoch *capture_part(const Checkpoint *oldest, size_t max_pages)
{
    return capture_new(
        ram_stream_take_part(oldest ? oldest->place : 0, max_pages));
}

static bool capture_hashes(Epoch *epoch, uint64_t ram_id, Error **errp)
{
    g_autoptr(GPtrArray) rams = ram_stream_list();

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
    Epoch *epoch = capture_new(ram_id ? ram_stream_take_oldest(ram_id)
                                      : ram_stream_take_present());

    epoch->end.flags = EPOCH_WHOLE;
    epoch->mark = checkpoint->place;
    epoch->state = machine_state_encode(checkpoint);
    if (with_hashes && !capture_hashes(epoch, ram_id, errp)) {
        g_clear_pointer(&epoch, capture_free);
    }
    return epoch;
}

void capture_free(Epoch *epoch)
{
    ram_stream_give_back(epoch->pages);
    g_ptr_array_unref(epoch->writes);
    if (epoch->state) {
        g_byte_array_unref(epoch->state);
    }
    g_free(epoch);
}

void capture_encode(Epoch *epoch, EpochEncoder *encoder, uint16_t state_block)
{
    bool whole = epoch->end.flags & EPOCH_WHOLE;

    ram_stream_encode(epoch->pages, encoder, whole);
    for (guint i = 0; i < epoch->writes->len; i++) {
        epoch_put_write(encoder, epoch->writes->pdata[i]);
    }
    for (size_t page = 0; whole && page < epoch->state->len / POOL_PAGE_SIZE;
         page++) {
        epoch_put_page(encoder, state_block, page,
                       epoch->state->data + page * POOL_PAGE_SIZE, true);
    }
}
