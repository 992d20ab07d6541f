/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * A checkpoint has all of the TPM's state, in a section of device state.
 *
 * swtpm writes its own file at once, also in a speculation, and never syncs it.
 * So while the journal is in use, the permanent state is also in an image that
 * goes wherever the disks go.  If that holds a state when QEMU starts or exits,
 * swtpm gets it.  A clean exit then empties it, so that others may use the TPM.
 */
#include "qemu/osdep.h"
#include "block/block_int.h"
#include "hw/boards.h"
#include "hw/qdev-core.h"
#include "migration/qemu-file-types.h"
#include "migration/vmstate.h"
#include "qapi/error.h"
#include "qemu/config-file.h"
#include "qemu/error-report.h"
#include "qemu/option.h"
#include "qemu/option_int.h"
#include "system/runstate.h"
#include "system/system.h"
#include "system/tpm_backend.h"
#include "system/tpm_util.h"
#include "speculation/base/config.h"
#include "speculation/base/participants.h"
#include "speculation/hooks.h"
#include "speculation/state/disk/disk.h"
#include "speculation/state/disk/session/location.h"
#include "speculation/state/disk/session/session.h"
#include "speculation/state/tpm/image.h"
#include "speculation/state/tpm/swtpm.h"
#include "speculation/state/tpm/tpm.h"
#include "speculation/tpm-hooks.h"
#include "speculation/trace.h"

/* It owns the image, whose name so does not depend on the TPM's model. */
#define TYPE_SPECULATION_TPM "speculation-tpm"

typedef enum ImageUse {
    IMAGE_UNKNOWN,  /* it may have what a crash or a primary has left */
    IMAGE_KEPT,     /* it follows each command */
    IMAGE_RELEASED, /* it is empty */
} ImageUse;

static struct {
    BlockBackend *image;
    char *path; /* NULL in a fork */
    ImageUse use;

    TPMBackend *backend;
    CharBackend *control;
    GBytes *parts[SWTPM_PARTS]; /* NULL: swtpm has it, and it may be new */
    bool is_unloaded;           /* swtpm has yet to get @parts */

    ThreadPoolFunc *run; /* of the command that is under way */
    BlockCompletionFunc *done;
} tpm;

/* The state in swtpm */

static bool tpm_is_version_2(void)
{
    return tpm_backend_get_tpm_version(tpm.backend) == TPM_VERSION_2_0;
}

static void tpm_forget(void)
{
    for (SwtpmPart part = 0; part < SWTPM_PARTS; part++) {
        g_clear_pointer(&tpm.parts[part], g_bytes_unref);
    }
    tpm.is_unloaded = false;
}

static GBytes *tpm_fetch(SwtpmPart part, Error **errp)
{
    if (tpm.parts[part]) {
        return tpm.parts[part];
    }
    if (part == SWTPM_SUSPENDED && tpm_is_version_2()) {
        /* Asking for it would make swtpm unlock its files for a migration. */
        tpm.parts[part] = g_bytes_new(NULL, 0);
    } else {
        trace_speculation_tpm_fetch(part);
        tpm.parts[part] = swtpm_get(tpm.control, part, errp);
    }
    return tpm.parts[part];
}

static bool tpm_fetch_all(Error **errp)
{
    for (SwtpmPart part = 0; part < SWTPM_PARTS; part++) {
        if (!tpm_fetch(part, errp)) {
            return false;
        }
    }
    return true;
}

/* The state of a TPM 2.0 has its generator, which must not repeat itself. */
static bool tpm_reseed(Error **errp)
{
    ERRP_GUARD();
    static const uint8_t stir_random[] = { 0x80, 1, 0, 0,    0, 12,
                                           0,    0, 1, 0x46, 0, 0 };
    uint8_t response[4096];
    TPMBackendCmd command = {
        .in = stir_random,
        .in_len = sizeof(stir_random),
        .out = response,
        .out_len = sizeof(response),
    };

    /* It refuses only before its start-up, which reseeds too. */
    if (tpm_is_version_2()) {
        TPM_BACKEND_GET_CLASS(tpm.backend)
            ->handle_request(tpm.backend, &command, errp);
    }
    return !*errp;
}

static bool tpm_load(Error **errp)
{
    if (tpm.is_unloaded) {
        trace_speculation_tpm_load();
        tpm.is_unloaded =
            !swtpm_load(tpm.control, tpm.parts, errp) || !tpm_reseed(errp);
    }
    return !tpm.is_unloaded;
}

/* The image */

/* In a drain, so that it does not wait for room in the journal. */
static bool tpm_write_now(GBytes *state, Error **errp)
{
    BlockDriverState *bs = blk_bs(tpm.image);
    bool ok;

    bdrv_drained_begin(bs);
    ok = tpm_image_write(tpm.image, state, errp);
    bdrv_drained_end(bs);
    return ok;
}

static bool tpm_image_is_ours(void)
{
    return tpm.backend && !bdrv_is_inactive(blk_bs(tpm.image));
}

bool spec_tpm_release(Error **errp)
{
    if (!tpm_image_is_ours() || tpm.use == IMAGE_RELEASED ||
        spec_config->fork) {
        return true;
    }
    blk_drain(tpm.image);
    if (!tpm_load(errp) || !tpm_write_now(NULL, errp)) {
        return false;
    }
    tpm.use = IMAGE_RELEASED;
    return true;
}

/* Before anything that a crash may undo.  Waits for storage the first time. */
static bool tpm_keep(Error **errp)
{
    GBytes *state;

    if (!tpm_image_is_ours() || tpm.use == IMAGE_KEPT) {
        return true;
    }
    if (!session_journal()) {
        return spec_tpm_release(errp);
    }
    blk_drain(tpm.image);
    tpm.use = IMAGE_UNKNOWN;
    state = tpm_fetch(SWTPM_PERMANENT, errp);
    if (!state || !tpm_write_now(state, errp) || !session_sync(errp)) {
        return false;
    }
    tpm.use = IMAGE_KEPT;
    return true;
}

static void tpm_vm_state_changed(void *opaque, bool running, RunState state)
{
    if (running && !speculation_is_restoring() && !qemu_in_coroutine()) {
        tpm_keep(&error_warn);
    }
}

/* Commands */

static void coroutine_fn tpm_co_run(void *opaque)
{
    TPMBackendCmd *command = tpm.backend->cmd;
    int ret = thread_pool_submit_co(tpm.run, tpm.backend);
    Error *error = NULL;
    GBytes *state;

    tpm_forget();
    if (tpm.use == IMAGE_KEPT && tpm_image_is_ours() &&
        (!(state = tpm_fetch(SWTPM_PERMANENT, &error)) ||
         !tpm_image_write(tpm.image, state, &error))) {
        /* The guest must not rely on it.  The next command tries again. */
        warn_report_err(error);
        tpm_util_write_fatal_error_response(command->out, command->out_len);
    }
    tpm.done(tpm.backend, ret);
    blk_dec_in_flight(tpm.image);
}

/* A command counts as a request of the image, so every drain waits for it. */
bool spec_tpm_submit(ThreadPoolFunc *run, BlockCompletionFunc *done)
{
    TPMBackendCmd *command;
    Error *error = NULL;

    if (!tpm.backend) {
        return false;
    }
    if (!tpm_load(&error) || !tpm_keep(&error)) {
        warn_report_err(error);
        command = tpm.backend->cmd;
        tpm_util_write_fatal_error_response(command->out, command->out_len);
        done(tpm.backend, 0);
        return true;
    }
    tpm.run = run;
    tpm.done = done;
    blk_inc_in_flight(tpm.image);
    aio_co_enter(qemu_get_aio_context(),
                 qemu_coroutine_create(tpm_co_run, NULL));
    return true;
}

void spec_tpm_finish(void)
{
    if (tpm.backend && tpm.backend->cmd) {
        blk_drain(tpm.image);
    }
}

void spec_tpm_restarting(void)
{
    if (!tpm.backend) {
        return;
    }
    /* The TPM must not come up with what a rollback has failed to undo. */
    if (!speculation_is_restoring()) {
        tpm_load(&error_fatal);
    }
    tpm_forget();
}

/* Checkpoints */

static bool tpm_prepare_save(Error **errp)
{
    return tpm_keep(errp) && tpm_fetch_all(errp);
}

static int tpm_put(QEMUFile *f, void *opaque, size_t size,
                   const VMStateField *field, JSONWriter *vmdesc)
{
    /* A rollback saves only to compare, and a missing part differs. */
    if (speculation_is_restoring()) {
        tpm_fetch_all(NULL);
    } else if (!tpm_prepare_save(&error_warn)) {
        return -EIO;
    }
    for (SwtpmPart part = 0; part < SWTPM_PARTS; part++) {
        size_t length = 0;
        const void *data =
            tpm.parts[part] ? g_bytes_get_data(tpm.parts[part], &length) : NULL;

        qemu_put_be32(f, length);
        qemu_put_buffer(f, data, length);
    }
    return 0;
}

static GBytes *tpm_get_part(QEMUFile *f, bool may_be_empty)
{
    uint32_t length = qemu_get_be32(f);
    g_autofree uint8_t *data = NULL;

    if (length > SWTPM_MAX_PART || (!length && !may_be_empty)) {
        return NULL;
    }
    data = g_malloc(length);
    return qemu_get_buffer(f, data, length) == length
               ? g_bytes_new_take(g_steal_pointer(&data), length)
               : NULL;
}

static int tpm_get(QEMUFile *f, void *opaque, size_t size,
                   const VMStateField *field)
{
    tpm_forget();
    for (SwtpmPart part = 0; part < SWTPM_PARTS; part++) {
        tpm.parts[part] = tpm_get_part(f, part == SWTPM_SUSPENDED);
        if (!tpm.parts[part]) {
            tpm_forget();
            return -EINVAL;
        }
    }
    tpm.is_unloaded = true;
    /* A rollback cannot fail, and a standby's trial must not reach swtpm. */
    if (speculation_is_restoring() && !spec_is_loading_other()) {
        return 0;
    }
    return tpm_load(&error_warn) ? 0 : -EIO;
}

/* If this fails, so does each command until it has succeeded. */
static void tpm_loaded(const SpecRunState *state)
{
    tpm_load(&error_warn);
}

static bool tpm_is_needed(void *opaque)
{
    return speculation_state_file != NULL;
}

static const VMStateInfo tpm_info = {
    .name = "tpm",
    .get = tpm_get,
    .put = tpm_put,
};

/* Checkpoints have this in the place of "tpm-emulator". */
static const VMStateDescription tpm_vmstate = {
    .name = TYPE_SPECULATION_TPM,
    .version_id = 1,
    .needed = tpm_is_needed,
    .fields =
        (const VMStateField[]){
            { .name = "parts", .info = &tpm_info, .flags = VMS_SINGLE },
            VMSTATE_END_OF_LIST(),
        },
};

/* Other VMs */

const char *spec_tpm_version(void)
{
    return !tpm.backend ? NULL : tpm_is_version_2() ? "2.0" : "1.2";
}

static GBytes *tpm_permanent(Error **errp)
{
    blk_drain(tpm.image);
    return tpm_fetch(SWTPM_PERMANENT, errp);
}

char *spec_tpm_sample(void)
{
    GBytes *state = tpm.backend ? tpm_permanent(&error_warn) : NULL;

    return state ? g_base64_encode(g_bytes_get_data(state, NULL),
                                   g_bytes_get_size(state))
                 : g_strdup("");
}

bool spec_tpm_check_sample(const char *sample, Error **errp)
{
    bool is_on = !runstate_check(RUN_STATE_INMIGRATE), ok;
    g_autoptr(GBytes) theirs = NULL;
    uint8_t *data;
    gsize length;

    if (!tpm.backend) {
        return true;
    }
    data = g_base64_decode(sample ?: "", &length);
    theirs = g_bytes_new_take(data, length);
    if (!length || length > SWTPM_MAX_PART) {
        error_setg(errp, "the other VM has not sent its TPM's state. See that "
                         "its swtpm runs");
        return false;
    }
    if (is_on && !tpm_fetch_all(errp)) {
        return false;
    }
    ok = swtpm_offer(tpm.control, theirs, errp);
    tpm.is_unloaded = is_on;
    return tpm_load(ok ? errp : NULL) && ok;
}

/* Start and exit */

/* Nothing tells whether another program has used the TPM since the crash. */
static void tpm_save_replaced(GBytes *ours)
{
    g_autoptr(GError) error = NULL;
    g_autofree char *path = g_strconcat(tpm.path, "-replaced", NULL);
    GBytes *own[SWTPM_PARTS] = {};
    g_autoptr(GBytes) found =
        swtpm_load(tpm.control, own, NULL)
            ? swtpm_get(tpm.control, SWTPM_PERMANENT, NULL)
            : NULL;

    if (!found || g_bytes_equal(found, ours)) {
        return;
    }
    if (g_file_set_contents_full(
            path, g_bytes_get_data(found, NULL), g_bytes_get_size(found),
            G_FILE_SET_CONTENTS_CONSISTENT, 0600, &error)) {
        info_report("speculation: after a crash, the TPM goes to where the "
                    "disks are. What swtpm had is in '%s'",
                    path);
    } else {
        warn_report("speculation: after a crash, the TPM goes to where the "
                    "disks are. What swtpm had cannot be kept: %s",
                    error->message);
    }
}

/* Gives swtpm the image's state, if there is one. */
static bool tpm_restore(bool after_crash, Error **errp)
{
    bool is_foreign;
    g_autoptr(GBytes) state = tpm_image_read(tpm.image, &is_foreign, errp);
    GBytes *parts[SWTPM_PARTS] = { state };

    if (!state || !g_bytes_get_size(state)) {
        return state;
    }
    /* 'specvm journal recover' has no machine, and goes by the operator. */
    if (is_foreign && tpm.backend->tpmif) {
        error_setg(errp, "it was left by a VM with another UUID. Start that "
                         "VM, or give this one its own journal=");
        return false;
    }
    if (after_crash) {
        tpm_save_replaced(state);
    }
    tpm_forget();
    tpm.use = IMAGE_KEPT;
    return swtpm_load(tpm.control, parts, errp);
}

static void tpm_machine_done(Notifier *notifier, void *data)
{
    Error *error = NULL;

    if (tpm.image) {
        tpm_image_take(tpm.image, &error_fatal);
    }
    /* What comes in replaces the image's state. */
    if (tpm.path && !runstate_check(RUN_STATE_INMIGRATE) &&
        !tpm_restore(true, &error)) {
        error_reportf_err(error,
                          "speculation: cannot restore the TPM from "
                          "'%s': ",
                          tpm.path);
        exit(1);
    }
}

void spec_tpm_shutdown(void)
{
    Error *error = NULL;

    if (!tpm.path || !tpm_image_is_ours()) {
        return;
    }
    blk_drain(tpm.image);
    spec_disk_abort(0);
    if (!tpm_restore(false, &error) || !tpm_write_now(NULL, &error)) {
        error_append_hint(&error, "The next start restores it.\n");
        error_reportf_err(error, "the TPM's state stays in '%s': ", tpm.path);
    }
}

static void tpm_disabled(Notifier *notifier, void *errp)
{
    spec_tpm_release(errp);
}

void spec_tpm_attach(TPMBackend *backend, CharBackend *control)
{
    static Notifier disabled = { .notify = tpm_disabled };
    static SpecParticipant participant = {
        .order = SPEC_ORDER_STATE,
        .prepare = tpm_prepare_save,
        .loaded = tpm_loaded,
    };

    if (!tpm.image) {
        return;
    }
    tpm.backend = backend;
    tpm.control = control;
    vmstate_register(NULL, 0, &tpm_vmstate, &tpm);
    spec_participant_add(&participant);
    spec_disk_add_disable_notifier(&disabled);
    /* After the disks' handler, which opens the journal after a migration. */
    qemu_add_vm_change_state_handler(tpm_vm_state_changed, NULL);
}

static bool tpm_open(const char *type, Error **errp)
{
    DeviceState *owner;

    if (g_strcmp0(type, "emulator")) {
        error_setg(errp,
                   "TPM backend '%s' is real hardware, which cannot be rolled "
                   "back. Use -tpmdev emulator, with swtpm",
                   type);
        return false;
    }
    if (spec_config->fork) {
        tpm.use = IMAGE_KEPT; /* as its parent's was */
    } else if (location_choose()) {
        tpm.path = g_strconcat(location_path(), ".tpm", NULL);
    } else {
        error_setg(errp, "a TPM needs a journal, and there is no image file to "
                         "put one beside. Add journal=PATH to the speculation "
                         "object");
        return false;
    }
    owner = qdev_new(TYPE_SPECULATION_TPM);
    object_property_add_child(OBJECT(current_machine), "tpm-state",
                              OBJECT(owner));
    qdev_realize_and_unref(owner, NULL, &error_abort);
    tpm.image = tpm_image_open(tpm.path, owner, errp);
    return tpm.image;
}

void spec_tpm_prepare(void)
{
    QemuOpts *options = QTAILQ_FIRST(&qemu_find_opts("tpmdev")->head);
    const char *type = options ? qemu_opt_get(options, "type") : NULL;
    Error *error = NULL;

    /* QEMU itself refuses a type that it does not know. */
    if (spec_config && qapi_enum_parse(&TpmType_lookup, type, -1, NULL) >= 0 &&
        !tpm_open(type, &error)) {
        error_reportf_err(error, "speculation: ");
        exit(1);
    }
}

void spec_tpm_init(void)
{
    static Notifier machine_done = { .notify = tpm_machine_done };

    qemu_add_machine_init_done_notifier(&machine_done);
}

/* These tell what swtpm a fork needs. */

static char *tpm_read_version(Object *obj, Error **errp)
{
    return g_strdup(spec_tpm_version() ?: "");
}

static bool tpm_read_encrypted(Object *obj, Error **errp)
{
    GBytes *state = tpm.backend ? tpm_permanent(errp) : NULL;

    return state && swtpm_is_encrypted(state);
}

static void tpm_class_init(ObjectClass *oc, void *data)
{
    DEVICE_CLASS(oc)->user_creatable = false;
    object_class_property_add_str(oc, "version", tpm_read_version, NULL);
    object_class_property_add_bool(oc, "encrypted", tpm_read_encrypted, NULL);
}

static const TypeInfo tpm_types[] = { {
    .name = TYPE_SPECULATION_TPM,
    .parent = TYPE_DEVICE,
    .class_init = tpm_class_init,
} };

DEFINE_TYPES(tpm_types)
