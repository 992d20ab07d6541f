/* SPDX-License-Identifier: GPL-2.0-or-later */
/* JournalFile on Linux system calls. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include "journal-file.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include "journal-format.h"

typedef struct HostFile {
    JournalFile file;
    int fd;
} HostFile;

static int host_fd(JournalFile *file)
{
    return ((HostFile *)file)->fd;
}

static int host_transfer(JournalFile *file, uint8_t *data, size_t length,
                         uint64_t offset, bool writing)
{
    while (length) {
        ssize_t done = writing ? pwrite(host_fd(file), data, length, offset)
                               : pread(host_fd(file), data, length, offset);

        if (done < 0 && errno == EINTR) {
            continue;
        }
        if (done <= 0) {
            return done ? -errno : -EIO;
        }
        data += done;
        length -= done;
        offset += done;
    }
    return 0;
}

static int host_read(JournalFile *file, void *data, size_t length,
                     uint64_t offset)
{
    return host_transfer(file, data, length, offset, false);
}

static int host_write(JournalFile *file, const void *data, size_t length,
                      uint64_t offset)
{
    return host_transfer(file, (uint8_t *)data, length, offset, true);
}

static int host_sync(JournalFile *file)
{
    return fdatasync(host_fd(file)) ? -errno : 0;
}

static int host_resize(JournalFile *file, uint64_t size)
{
    return ftruncate(host_fd(file), size) ? -errno : 0;
}

static int64_t host_size(JournalFile *file)
{
    struct stat status;

    return fstat(host_fd(file), &status) ? -errno : status.st_size;
}

static uint64_t host_next_data(JournalFile *file, uint64_t offset)
{
    off_t data = lseek(host_fd(file), offset, SEEK_DATA);

    if (data < 0) {
        return errno == ENXIO ? UINT64_MAX : offset;
    }
    return data;
}

static bool host_lock(int fd, JournalAccess access, GError **error)
{
    struct flock lock = {
        .l_type = access == JOURNAL_ACCESS_READ ? F_RDLCK : F_WRLCK,
        .l_whence = SEEK_SET,
    };
    struct stat status;

    if (fstat(fd, &status) || !S_ISREG(status.st_mode)) {
        g_set_error(error, JOURNAL_ERROR, JOURNAL_ERROR_FOREIGN,
                    "is not a regular file. Check the path");
        return false;
    }
    if (!fcntl(fd, F_OFD_SETLK, &lock)) {
        return true;
    }
    if (errno == EAGAIN || errno == EACCES) {
        g_set_error(error, JOURNAL_ERROR, JOURNAL_ERROR_LOCKED,
                    "is in use by another process. Stop that one first; each "
                    "VM needs a journal of its own");
    } else {
        g_set_error(error, JOURNAL_ERROR, JOURNAL_ERROR_IO,
                    "cannot be locked: %s. Put it on a file system with locks",
                    g_strerror(errno));
    }
    return false;
}

JournalFile *journal_file_open(const char *path, JournalAccess access,
                               GError **error)
{
    static const int flags[] = {
        [JOURNAL_ACCESS_READ] = O_RDONLY,
        [JOURNAL_ACCESS_WRITE] = O_RDWR,
        [JOURNAL_ACCESS_CREATE] = O_RDWR | O_CREAT,
    };
    /* It holds guest data, hence the mode.  O_NONBLOCK is for a stray FIFO. */
    int fd = open(path, flags[access] | O_CLOEXEC | O_NONBLOCK, 0600);
    HostFile *host;

    if (fd < 0) {
        bool create = access == JOURNAL_ACCESS_CREATE;

        g_set_error(error, JOURNAL_ERROR,
                    errno == ENOENT && !create ? JOURNAL_ERROR_MISSING
                                               : JOURNAL_ERROR_IO,
                    "cannot be %s: %s", create ? "created" : "opened",
                    g_strerror(errno));
        return NULL;
    }
    if (!host_lock(fd, access, error)) {
        close(fd);
        return NULL;
    }

    host = g_new(HostFile, 1);
    host->fd = fd;
    host->file = (JournalFile){
        .read = host_read,
        .write = host_write,
        .sync = host_sync,
        .resize = host_resize,
        .size = host_size,
        .next_data = host_next_data,
    };
    return &host->file;
}

void journal_file_close(JournalFile *file)
{
    if (file) {
        close(host_fd(file));
        g_free(file);
    }
}

int journal_sync_directory_of(const char *path)
{
    g_autofree char *directory = g_path_get_dirname(path);
    int fd = open(directory, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    int result;

    if (fd < 0) {
        return -errno;
    }
    /* EINVAL: this file system has no such operation, and needs none. */
    result = fsync(fd) && errno != EINVAL ? -errno : 0;
    close(fd);
    return result;
}

uint64_t journal_file_stamp(const char *path)
{
    struct statx status;
    uint64_t facts[3];

    /* An inode number alone is reused too soon. */
    if (statx(AT_FDCWD, path, 0, STATX_INO | STATX_BTIME, &status) ||
        !(status.stx_mask & STATX_BTIME) || !status.stx_btime.tv_sec) {
        return 0;
    }
    facts[0] = status.stx_ino;
    facts[1] = status.stx_btime.tv_sec;
    facts[2] = status.stx_btime.tv_nsec;
    return XXH3_64bits(facts, sizeof(facts));
}
