/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Markers, as GLib key files. */
#include "speculation/core/journal/store/marker.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "speculation/core/journal/store/file.h"

#define GROUP "specvm"
#define VERSION 1
#define MAX_BYTES 16384
#define EXPLANATION                                                   \
    " The image beside this file is not whole without its journal.\n" \
    " Start its VM, or run: specvm journal recover JOURNAL"

char *journal_session_name(const JournalHeader *header)
{
    GString *name = g_string_new(NULL);

    for (int i = 0; i < JOURNAL_SESSION_BYTES; i++) {
        g_string_append_printf(name, "%02x", header->session[i]);
    }
    return g_string_free(name, FALSE);
}

char *journal_marker_path(const char *image)
{
    return g_strconcat(image, ".specvm-marker", NULL);
}

void journal_marker_free(JournalMarker *marker)
{
    g_free(marker->session);
    g_free(marker->journal);
    g_free(marker);
}

JournalMarker *journal_marker_parse(const char *text, size_t length)
{
    g_autoptr(GKeyFile) keys = g_key_file_new();
    g_autoptr(JournalMarker) marker = g_new0(JournalMarker, 1);
    g_autoptr(GError) no_disk = NULL;

    if (!g_key_file_load_from_data(keys, text, length, G_KEY_FILE_NONE, NULL) ||
        g_key_file_get_integer(keys, GROUP, "version", NULL) != VERSION) {
        return NULL;
    }
    marker->session = g_key_file_get_string(keys, GROUP, "session", NULL);
    marker->disk = g_key_file_get_integer(keys, GROUP, "disk", &no_disk);
    marker->journal = g_key_file_get_string(keys, GROUP, "journal", NULL);
    return marker->session && marker->journal && !no_disk
               ? g_steal_pointer(&marker)
               : NULL;
}

/* Returns its length, or a negative errno. */
static ssize_t marker_load(const char *path, char *text)
{
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    ssize_t length;

    if (fd < 0) {
        return -errno;
    }
    length = read(fd, text, MAX_BYTES);
    length = length < 0 ? -errno : length;
    close(fd);
    return length;
}

JournalMarker *journal_marker_read(const char *image, GError **error)
{
    g_autofree char *path = journal_marker_path(image);
    g_autofree char *text = g_malloc0(MAX_BYTES);
    ssize_t length = marker_load(path, text);
    JournalMarker *marker;

    if (length < 0 && length != -ENOENT && length != -ENAMETOOLONG) {
        g_set_error(error, JOURNAL_ERROR, JOURNAL_ERROR_IO,
                    "marker '%s' cannot be read: %s", path,
                    g_strerror(-length));
        return NULL;
    }
    /* Emptied, or its writing was cut short: its session has no record. */
    if (!text[0]) {
        return NULL;
    }

    marker = journal_marker_parse(text, length);
    if (!marker) {
        g_set_error(error, JOURNAL_ERROR, JOURNAL_ERROR_DAMAGED,
                    "marker '%s' is damaged or has a newer format, so its "
                    "image may be undrained. Remove it, and name the image to "
                    "'specvm journal recover --disk'",
                    path);
    }
    return marker;
}

static int marker_store(const char *path, const char *text, size_t length)
{
    int fd =
        open(path, O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW | O_CLOEXEC, 0644);
    int result = 0;

    if (fd < 0) {
        return -errno;
    }
    errno = ENOSPC; /* what a short write means */
    if (write(fd, text, length) != (ssize_t)length || fsync(fd)) {
        result = -errno;
        unlink(path);
    }
    close(fd);
    return result;
}

/* Under libvirt the folder is often closed to us, and another made the file. */
static int marker_sync_folder(const char *path)
{
    int result = journal_sync_directory_of(path);

    return result == -EACCES ? 0 : result;
}

char *journal_marker_format(const JournalMarker *marker)
{
    g_autofree char *journal = g_utf8_make_valid(marker->journal, -1);
    g_autoptr(GKeyFile) keys = g_key_file_new();

    g_key_file_set_integer(keys, GROUP, "version", VERSION);
    g_key_file_set_string(keys, GROUP, "session", marker->session);
    g_key_file_set_integer(keys, GROUP, "disk", marker->disk);
    g_key_file_set_string(keys, GROUP, "journal", journal);
    g_key_file_set_comment(keys, NULL, NULL, EXPLANATION, NULL);
    return g_key_file_to_data(keys, NULL, NULL);
}

int journal_marker_write(const char *image, const JournalMarker *marker)
{
    g_autofree char *path = journal_marker_path(image);
    g_autofree char *text = journal_marker_format(marker);
    int result = marker_store(path, text, strlen(text));

    return result < 0 ? result : marker_sync_folder(path);
}

bool journal_marker_is_possible(const char *image)
{
    g_autofree char *path = journal_marker_path(image);
    g_autofree char *folder = g_path_get_dirname(path);

    return !access(folder, W_OK) || !access(path, F_OK);
}

int journal_marker_remove(const char *image)
{
    g_autofree char *path = journal_marker_path(image);
    struct stat status;

    if (lstat(path, &status)) {
        return errno == ENOENT ? marker_sync_folder(path) : -errno;
    }
    /* Its owner may be a QEMU that could not create it again. */
    if (geteuid() == 0 && status.st_uid != 0) {
        return marker_store(path, "", 0);
    }
    if (unlink(path)) {
        return errno == EACCES || errno == EPERM ? marker_store(path, "", 0)
                                                 : -errno;
    }
    return marker_sync_folder(path);
}
