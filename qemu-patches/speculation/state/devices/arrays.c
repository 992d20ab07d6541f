/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * Large arrays in a checkpoint's device state.
 *
 * The migration stream takes them a byte at a time, and every virtio device
 * has some with a slot for each of 1,024 possible queues.  Here an array of
 * plain numbers is one copy, and an array of plain structures stops after its
 * last element that is not zero.  Both are in host byte order.
 */
#include "qemu/osdep.h"
#include "hw/virtio/virtio.h"
#include "migration/qemu-file.h"
#include "migration/vmstate.h"
#include "speculation/hooks.h"
#include "speculation/state/devices/internal.h"

#define MIN_ELEMENTS 16
#define MAX_SPANS 8

/* The saved bytes of an element. */
typedef struct Layout {
    int count; /* 0 if it is not plain */
    struct {
        size_t offset, size;
    } spans[MAX_SPANS];
    uint64_t bools; /* a bit for the offset of each */
} Layout;

static bool info_is_plain(const VMStateInfo *info)
{
    return info == &vmstate_info_uint8 || info == &vmstate_info_uint16 ||
           info == &vmstate_info_uint32 || info == &vmstate_info_uint64 ||
           info == &vmstate_info_int8 || info == &vmstate_info_int16 ||
           info == &vmstate_info_int32 || info == &vmstate_info_int64;
}

static bool layout_add(Layout *layout, size_t offset, size_t size)
{
    int last = layout->count - 1;

    if (last >= 0 &&
        layout->spans[last].offset + layout->spans[last].size == offset) {
        layout->spans[last].size += size;
    } else if (layout->count < MAX_SPANS) {
        layout->spans[layout->count].offset = offset;
        layout->spans[layout->count++].size = size;
    } else {
        return false;
    }
    return true;
}

static Layout layout_of(const VMStateDescription *vmsd)
{
    Layout layout = {};

    if (vmsd->pre_save || vmsd->post_save || vmsd->pre_load ||
        vmsd->post_load || vmsd->subsections) {
        return (Layout){};
    }
    for (const VMStateField *field = vmsd->fields; field->name; field++) {
        int count = field->flags & VMS_ARRAY ? field->num : 1;
        bool is_bool = field->info == &vmstate_info_bool && count == 1 &&
                       field->offset < 64;

        if (field->info == &vmstate_info_unused_buffer) {
            continue;
        }
        if (field->flags & ~(VMS_SINGLE | VMS_ARRAY) || field->field_exists ||
            field->version_id > vmsd->version_id ||
            !(info_is_plain(field->info) || is_bool) ||
            !layout_add(&layout, field->offset, count * field->size)) {
            return (Layout){};
        }
        if (is_bool) {
            layout.bools |= UINT64_C(1) << field->offset;
        }
    }
    return layout;
}

static bool array_is_large(const VMStateField *field, int count)
{
    return count >= MIN_ELEMENTS &&
           !(field->flags & (VMS_ARRAY_OF_POINTER | VMS_VSTRUCT));
}

static bool span_is_zero(const uint8_t *bytes, size_t size)
{
    uint64_t bits = 0;
    size_t i = 0;

    for (; i + 8 <= size; i += 8) {
        bits |= ldq_he_p(bytes + i);
    }
    for (; i < size; i++) {
        bits |= bytes[i];
    }
    return !bits;
}

static int array_count_used(const Layout *layout, const uint8_t *elements,
                            int count, int size)
{
    int used = 0;

    for (int s = 0; s < layout->count; s++) {
        const uint8_t *first = elements + layout->spans[s].offset;
        int n = count;

        while (n > used &&
               span_is_zero(first + (n - 1) * size, layout->spans[s].size)) {
            n--;
        }
        used = n;
    }
    return used;
}

/* Merely reading the slots of the queues that a device lacks takes long. */
static int array_count_present(const VMStateField *field, int count)
{
    const Subsection *inside = devices_last_subsection();

    if (inside && inside->vmsd->fields == field &&
        g_str_equal(inside->vmsd->name, "virtio/virtqueues")) {
        return virtio_get_num_queues(inside->opaque);
    }
    return count;
}

bool speculation_put_array(QEMUFile *f, const VMStateField *field,
                           void *elements, int count, int size)
{
    Layout layout;
    int used;

    if (!array_is_large(field, count)) {
        return false;
    }
    if (info_is_plain(field->info)) {
        qemu_put_buffer(f, elements, (size_t)count * size);
        return true;
    }
    if (!(field->flags & VMS_STRUCT) ||
        !(layout = layout_of(field->vmsd)).count) {
        return false;
    }

    used = array_count_used(&layout, elements,
                            array_count_present(field, count), size);
    qemu_put_be32(f, used);
    for (int i = 0; i < used; i++) {
        for (int s = 0; s < layout.count; s++) {
            qemu_put_buffer(f, elements + i * size + layout.spans[s].offset,
                            layout.spans[s].size);
        }
    }
    return true;
}

bool speculation_get_array(QEMUFile *f, const VMStateField *field,
                           void *elements, int count, int size)
{
    Layout layout;
    uint32_t used;

    if (!array_is_large(field, count)) {
        return false;
    }
    if (info_is_plain(field->info)) {
        qemu_get_buffer(f, elements, (size_t)count * size);
        return true;
    }
    if (!(field->flags & VMS_STRUCT) ||
        !(layout = layout_of(field->vmsd)).count) {
        return false;
    }

    used = qemu_get_be32(f);
    if (used > count) {
        qemu_file_set_error(f, -EINVAL);
        return true;
    }
    /* Reading the many unused elements is cheaper than clearing them. */
    count = MAX(used, array_count_used(&layout, elements, count, size));
    for (int i = 0; i < count; i++) {
        for (int s = 0; s < layout.count; s++) {
            void *span = elements + i * size + layout.spans[s].offset;

            if (i < used) {
                qemu_get_buffer(f, span, layout.spans[s].size);
            } else {
                memset(span, 0, layout.spans[s].size);
            }
        }
        /* A primary may send any byte. */
        for (uint64_t bools = layout.bools; bools; bools &= bools - 1) {
            uint8_t *flag = elements + i * size + ctz64(bools);

            *flag = *flag != 0;
        }
    }
    return true;
}
