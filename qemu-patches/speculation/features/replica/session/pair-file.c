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

char *pair_file_path(void)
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
    pair->terms.is_async = g_key_file_get_boolean(file, GROUP, "async", NULL);
    pair->old_copy = g_key_file_get_boolean(file, GROUP, "old-copy", NULL);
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

bool pair_file_check_place(bool required, Error **errp)
{
    g_autofree char *path = pair_file_path();
    g_autofree char *folder = path ? g_path_get_dirname(path) : NULL;

    if (!path && required) {
        error_setg(errp, "A VM without a writable disk has no place for what "
                         "stops a restart of it. Give it journal=PATH");
    } else if (path && access(folder, R_OK | W_OK)) {
        error_setg(errp,
                   "Cannot write in '%s', where a file must stop a restart of "
                   "the VM: %s. Put the journal in a folder of QEMU's user",
                   folder, strerror(errno));
    } else {
        return true;
    }
    return false;
}

bool pair_file_save(GKeyFile *file, const char *path, Error **errp)
{
    g_autofree char *text = g_key_file_to_data(file, NULL, NULL);
    g_autoptr(GError) error = NULL;

    if (!g_file_set_contents_full(path, text, -1,
                                  G_FILE_SET_CONTENTS_CONSISTENT |
                                      G_FILE_SET_CONTENTS_DURABLE,
                                  0644, &error)) {
        error_setg(errp, "Cannot write '%s': %s", path, error->message);
        return false;
    }
    return pair_file_sync_folder(path, errp);
}

bool pair_file_write(Error **errp)
{
    g_autofree char *path = pair_file_path();
    const ReplicaTerms *terms = &replica_status.terms;
    g_autofree char *session = qemu_uuid_unparse_strdup(&terms->session);
    g_autofree char *arbiter = qemu_uuid_unparse_strdup(&terms->arbiter);
    g_autoptr(GKeyFile) file = g_key_file_new();

    g_key_file_set_integer(file, GROUP, "version", VERSION);
    g_key_file_set_string(file, GROUP, "role",
                          SpeculationRole_str(replica_status.role));
    g_key_file_set_string(file, GROUP, "session", session);
    g_key_file_set_string(file, GROUP, "on-loss",
                          SpeculationOnLoss_str(terms->on_loss));
    g_key_file_set_boolean(file, GROUP, "synced", replica_status.synced);
    g_key_file_set_boolean(file, GROUP, "confirm-restart",
                           terms->confirm_restart);
    g_key_file_set_string(file, GROUP, "arbiter", arbiter);
    g_key_file_set_boolean(file, GROUP, "async", terms->is_async);
    g_key_file_set_boolean(file, GROUP, "old-copy", replica_status.old_copy);
    return !path || pair_file_save(file, path, errp);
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
