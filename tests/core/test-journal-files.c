/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Markers and locks, in the host's file system. */
#include <glib/gstdio.h>

#include "speculation/core/journal/store/file.h"
#include "speculation/core/journal/store/marker.h"

static char *path;

static void test_a_marker_keeps_any_path(void)
{
    JournalMarker written = { "00ff", 3, " /a, b=c\n[d] \\ é" };
    g_autoptr(GError) error = NULL;
    g_autoptr(JournalMarker) read = NULL;

    g_assert_cmpint(journal_marker_write(path, &written), ==, 0);
    read = journal_marker_read(path, &error);
    g_assert_cmpstr(read->session, ==, written.session);
    g_assert_cmpuint(read->disk, ==, written.disk);
    g_assert_cmpstr(read->journal, ==, written.journal);

    g_assert_cmpint(journal_marker_remove(path), ==, 0);
    g_assert_null(journal_marker_read(path, &error));
    g_assert_no_error(error);
}

static void test_only_an_empty_marker_is_ignored(void)
{
    static const char *const texts[] = {
        "",
        "\xff\xfe",
        "[specvm]\nversion=1\nsession=00\njournal=j\n",
        "[specvm]\nversion=2\nsession=00\ndisk=0\njournal=j\n",
    };
    g_autofree char *marker = journal_marker_path(path);

    for (unsigned i = 0; i < G_N_ELEMENTS(texts); i++) {
        g_autoptr(GError) error = NULL;

        g_assert_true(g_file_set_contents(marker, texts[i], -1, NULL));
        g_assert_null(journal_marker_read(path, &error));
        g_assert_cmpint(error != NULL, ==, texts[i][0] != '\0');
    }
    g_assert_cmpint(journal_marker_remove(path), ==, 0);
}

static void assert_open_fails(const char *name, JournalAccess access,
                              JournalError cause)
{
    g_autoptr(GError) error = NULL;

    g_assert_null(journal_file_open(name, access, &error));
    g_assert_error(error, JOURNAL_ERROR, (int)cause);
}

static void test_a_journal_has_one_writer(void)
{
    JournalFile *file;

    assert_open_fails(path, JOURNAL_ACCESS_WRITE, JOURNAL_ERROR_MISSING);
    assert_open_fails(g_get_tmp_dir(), JOURNAL_ACCESS_READ,
                      JOURNAL_ERROR_FOREIGN);

    file = journal_file_open(path, JOURNAL_ACCESS_CREATE, NULL);
    assert_open_fails(path, JOURNAL_ACCESS_CREATE, JOURNAL_ERROR_LOCKED);
    assert_open_fails(path, JOURNAL_ACCESS_READ, JOURNAL_ERROR_LOCKED);
    journal_file_close(file);

    file = journal_file_open(path, JOURNAL_ACCESS_READ, NULL);
    assert_open_fails(path, JOURNAL_ACCESS_WRITE, JOURNAL_ERROR_LOCKED);
    journal_file_close(file);
    g_assert_cmpint(g_unlink(path), ==, 0);
}

int main(int argc, char **argv)
{
    g_autofree char *folder = g_dir_make_tmp("specvm-XXXXXX", NULL);
    int status;

    g_test_init(&argc, &argv, NULL);
    path = g_build_filename(folder, "file", NULL);
    g_test_add_func("/journal/marker/any-path", test_a_marker_keeps_any_path);
    g_test_add_func("/journal/marker/damaged",
                    test_only_an_empty_marker_is_ignored);
    g_test_add_func("/journal/file/lock", test_a_journal_has_one_writer);
    status = g_test_run();
    g_rmdir(folder);
    g_free(path);
    return status;
}
