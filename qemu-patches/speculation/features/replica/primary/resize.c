/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Has the standby follow a change of a disk's size. */
#include "qemu/osdep.h"
#include "qapi/error.h"
#include "speculation/features/replica/primary/resize.h"
#include "speculation/features/replica/primary/sender.h"

/* The main loop stands still while the link takes this much. */
#define MAX_BYTES_AHEAD (8 * MiB)

bool resize_standby_disk(uint32_t disk, uint64_t size, Error **errp)
{
    g_autoptr(GByteArray) question = g_byte_array_new();
    g_autoptr(GBytes) answer = NULL;
    g_autofree char *reason = NULL;

    if (!sender_link() || !sender_report().mark ||
        (replica_status.terms.is_async &&
         sender_bytes_in_flight() > MAX_BYTES_AHEAD)) {
        error_setg(errp, "Cannot resize a disk until the standby is in sync. "
                         "Try again then, or end replication first");
        return false;
    }
    if (sender_offer().left <= 1) {
        error_setg(errp,
                   "The standby cannot resize a disk. Upgrade its specvm");
        return false;
    }
    bytes_append(question, disk, 4);
    bytes_append(question, size, 8);
    sender_ask(STREAM_RESIZE, question->data, question->len);
    answer = sender_await_answer();
    if (!answer) {
        error_setg(errp,
                   "Cannot resize a disk: the link to the standby is lost");
        return false;
    }
    if (!g_bytes_get_size(answer)) {
        return true;
    }
    reason = g_utf8_make_valid(g_bytes_get_data(answer, NULL),
                               MIN(g_bytes_get_size(answer), 1024));
    error_setg(errp,
               "The standby cannot resize its disk: %s. If that is a block "
               "device, grow it to the same size first",
               reason);
    return false;
}
