/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * QEMU's own code for this serves migration alone: it moves all parts at once,
 * has swtpm decrypt them, and prints its errors.
 */
#include "qemu/osdep.h"
#include "backends/tpm/tpm_int.h"
#include "backends/tpm/tpm_ioctl.h"
#include "qapi/error.h"
#include "qemu/bswap.h"
#include "speculation/state/tpm/swtpm.h"

#define RESULT_WRONG_MOMENT 10 /* the TPM is off, or on */
#define RESULT_NO_SUCH_PART 0x800

/* In a part's header: whether the state key, or the migration key, is used. */
#define FLAGS_OFFSET 4
#define FLAGS_ENCRYPTED 3

static bool swtpm_fail(Error **errp)
{
    error_setg(errp, "the TPM's swtpm has gone. See its log, and start the VM "
                     "again");
    return false;
}

static bool swtpm_read(CharBackend *control, void *data, int length,
                       Error **errp)
{
    return !length || qemu_chr_fe_read_all(control, data, length) == length ||
           swtpm_fail(errp);
}

/* Sends @count @words and any @data, and reads the reply's first word. */
static bool swtpm_ask(CharBackend *control, const uint32_t *words, int count,
                      GBytes *data, uint32_t *result, Error **errp)
{
    g_autoptr(GByteArray) request = g_byte_array_new();

    for (int i = 0; i < count; i++) {
        uint32_t word = cpu_to_be32(words[i]);

        g_byte_array_append(request, (uint8_t *)&word, sizeof(word));
    }
    if (data) {
        g_byte_array_append(request, g_bytes_get_data(data, NULL),
                            g_bytes_get_size(data));
    }
    if (qemu_chr_fe_write_all(control, request->data, request->len) !=
        request->len) {
        return swtpm_fail(errp);
    }
    if (!swtpm_read(control, result, sizeof(*result), errp)) {
        return false;
    }
    be32_to_cpus(result);
    return true;
}

GBytes *swtpm_get(CharBackend *control, SwtpmPart part, Error **errp)
{
    uint32_t words[] = { CMD_GET_STATEBLOB, 0, PTM_BLOB_TYPE_PERMANENT + part,
                         0 };
    struct {
        uint32_t flags, total, length;
    } reply = {};
    g_autofree uint8_t *data = NULL;
    uint32_t result, length;

    if (!swtpm_ask(control, words, ARRAY_SIZE(words), NULL, &result, errp) ||
        (result != RESULT_WRONG_MOMENT &&
         !swtpm_read(control, &reply, sizeof(reply), errp))) {
        return NULL;
    }
    length = be32_to_cpu(reply.length);
    if (length > SWTPM_MAX_PART || reply.total != reply.length) {
        /* The rest would be taken for later replies. */
        qemu_chr_fe_disconnect(control);
        error_setg(errp, "the TPM's state is too large. Use swtpm");
        return NULL;
    }
    if (result && (result != RESULT_NO_SUCH_PART || part != SWTPM_SUSPENDED)) {
        error_setg(errp,
                   "swtpm does not hand out the TPM's state (error %#x). See "
                   "its log, and that its folder has room",
                   result);
        return NULL;
    }
    data = g_malloc(length);
    return swtpm_read(control, data, length, errp)
               ? g_bytes_new_take(g_steal_pointer(&data), length)
               : NULL;
}

bool swtpm_is_encrypted(GBytes *part)
{
    size_t size;
    const uint8_t *data = g_bytes_get_data(part, &size);

    return size >= FLAGS_OFFSET + sizeof(uint16_t) &&
           (lduw_be_p(data + FLAGS_OFFSET) & FLAGS_ENCRYPTED);
}

static bool swtpm_do(CharBackend *control, const uint32_t *words, int count,
                     GBytes *data, Error **errp)
{
    uint32_t result;

    if (!swtpm_ask(control, words, count, data, &result, errp)) {
        return false;
    }
    if (result) {
        error_setg(errp, "swtpm does not take the TPM's state (error %#x). %s",
                   result,
                   data && swtpm_is_encrypted(data)
                       ? "That is encrypted: give swtpm the same keys"
                       : "See its log. It needs room in its folder, and a "
                         "libtpms that is no older than the state's");
    }
    return !result;
}

static bool swtpm_stop(CharBackend *control, Error **errp)
{
    return swtpm_do(control, (uint32_t[]){ CMD_STOP }, 1, NULL, errp);
}

static bool swtpm_set(CharBackend *control, SwtpmPart part, GBytes *data,
                      Error **errp)
{
    uint32_t length = data ? g_bytes_get_size(data) : 0;
    uint32_t words[] = { CMD_SET_STATEBLOB, 0, PTM_BLOB_TYPE_PERMANENT + part,
                         length };

    /* An empty one overrules a file that swtpm has left as it died. */
    return (!length && part != SWTPM_VOLATILE) ||
           swtpm_do(control, words, ARRAY_SIZE(words), data, errp);
}

bool swtpm_load(CharBackend *control, GBytes *const parts[SWTPM_PARTS],
                Error **errp)
{
    uint32_t start[] = { CMD_INIT, PTM_INIT_FLAG_DELETE_VOLATILE };
    bool ok = swtpm_stop(control, errp);

    for (SwtpmPart part = 0; ok && part < SWTPM_PARTS; part++) {
        ok = swtpm_set(control, part, parts[part], errp);
    }
    return ok && swtpm_do(control, start, ARRAY_SIZE(start), NULL, errp);
}

bool swtpm_offer(CharBackend *control, GBytes *permanent, Error **errp)
{
    return swtpm_stop(control, errp) &&
           swtpm_set(control, SWTPM_PERMANENT, permanent, errp);
}
