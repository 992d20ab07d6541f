/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The file that says that another host may have gone on with the VM. */
#include "qemu/osdep.h"
#include "qapi/error.h"
#include "qapi/util.h"
#include "speculation/base/config.h"
#include "speculation/core/journal/store/file.h"
#include "speculation/features/replica/session/pair-file.h"
#include "speculation/state/disk/disk.h"

#define GROUP "specvm"
#define VERSION 1

/* NULL if the VM has no lasting journal, and names no place for one. */
static char *pair_file_path(void)
{
    g_autoptr(SpeculationJournalInfo) journal = spec_disk_query();
    const char *beside = journal ? journal->path : spec_config->journal;

    return beside && *beside ? g_strconcat(beside, ".replica", NULL) : NULL;
}

static bool pair_file_parse(GKeyFile *file, PairFile *pair)
{
    g_autofree char *role = g_key_file_get_string(file, GROUP, "role", NULL);
    g_autofree char *session =
        g_key_file_get_string(file, GROUP, "session", NULL);
    g_autofree char *on_loss =
        g_key_file_get_string(file, GROUP, "on-loss", NULL);
    g_autofree char *arbiter =
        g_key_file_get_string(file, GROUP, "arbiter", NULL);
    int role_value = qapi_enum_parse(&SpeculationRole_lookup, role, -1, NULL);
    int on_loss_value =
        qapi_enum_parse(&SpeculationOnLoss_lookup, on_loss, -1, NULL);

    *pair = (PairFile){ .role = role_value };
    pair->terms.on_loss = on_loss_value;
    pair->terms.confirm_restart =
        g_key_file_get_boolean(file, GROUP, "confirm-restart", NULL);
    pair->synced = g_key_file_get_boolean(file, GROUP, "synced", NULL);
    return g_key_file_get_integer(file, GROUP, "version", NULL) == VERSION &&
           role_value >= 0 && on_loss_value >= 0 && session &&
           !qemu_uuid_parse(session, &pair->terms.session) &&
           (!arbiter || !qemu_uuid_parse(arbiter, &pair->terms.arbiter));
}

bool pair_file_read(PairFile *pair, Error **errp)
{
    g_autofree char *path = pair_file_path();
    g_autoptr(GKeyFile) file = g_key_file_new();
    g_autoptr(GError) error = NULL;

    if (!path) {
        return false;
    }
    if (g_key_file_load_from_file(file, path, 0, &error) &&
        pair_file_parse(file, pair)) {
        return true;
    }
    if (!g_error_matches(error, G_FILE_ERROR, G_FILE_ERROR_NOENT)) {
        error_setg(errp,
                   "speculation: cannot read '%s': %s. Remove it once you are "
                   "sure that no other host runs this VM",
                   path, error ? error->message : "damaged, or a newer format");
    }
    return false;
}

static bool pair_file_sync_folder(const char *path, Error **errp)
{
    int ret = journal_sync_directory_of(path);

    if (ret < 0) {
        error_setg_errno(errp, -ret, "Cannot sync the folder of '%s'", path);
    }
    return ret >= 0;
}

bool pair_file_has_place(void)
{
    g_autofree char *path = pair_file_path();

    return path != NULL;
}

bool pair_file_write(Error **errp)
{
    g_autofree char *path = pair_file_path();
    const ReplicaTerms *terms = &replica_status.terms;
    g_autofree char *session = qemu_uuid_unparse_strdup(&terms->session);
    g_autofree char *arbiter = qemu_uuid_unparse_strdup(&terms->arbiter);
    g_autofree char *text = g_strdup_printf(
        "[" GROUP "]\nversion=%d\nrole=%s\nsession=%s\non-loss=%s\nsynced=%s\n"
        "confirm-restart=%s\narbiter=%s\n",
        VERSION, SpeculationRole_str(replica_status.role), session,
        SpeculationOnLoss_str(terms->on_loss),
        replica_status.synced ? "true" : "false",
        terms->confirm_restart ? "true" : "false", arbiter);
    g_autoptr(GError) error = NULL;

    if (!path) {
        return true;
    }
    if (!g_file_set_contents_full(path, text, -1,
                                  G_FILE_SET_CONTENTS_CONSISTENT |
                                      G_FILE_SET_CONTENTS_DURABLE,
                                  0644, &error)) {
        error_setg(errp, "Cannot write '%s': %s", path, error->message);
        return false;
    }
    return pair_file_sync_folder(path, errp);
}

bool pair_file_remove(Error **errp)
{
    g_autofree char *path = pair_file_path();

    if (!path) {
        return true;
    }
    if (unlink(path) && errno != ENOENT) {
        error_setg_errno(errp, errno, "Cannot remove '%s'", path);
        return false;
    }
    return pair_file_sync_folder(path, errp);
}
