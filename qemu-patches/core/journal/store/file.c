/* SPDX-License-Identifier: GPL-2.0-or-later */
/* JournalFile on Linux system calls. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include "speculation/core/journal/store/file.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>
#include <xxhash.h>

#include "speculation/core/journal/store/format.h"

/* It holds guest data, hence the mode.  O_NONBLOCK is for a stray FIFO. */
#define MODE 0600
#define OPEN_FLAGS (O_CLOEXEC | O_NONBLOCK)

typedef struct HostFile {
    JournalFile file;
    int fd;
    /* Where it belongs.  The folder may be moved as a whole. */
    char *path;
    char *name;
    int folder;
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

static void host_uncache(JournalFile *file, uint64_t offset, uint64_t length)
{
    posix_fadvise(host_fd(file), offset, length, POSIX_FADV_DONTNEED);
}

static void host_start_sync(JournalFile *file, uint64_t offset, uint64_t length)
{
    sync_file_range(host_fd(file), offset, length, SYNC_FILE_RANGE_WRITE);
}

static void host_punch(JournalFile *file, uint64_t offset, uint64_t length)
{
    fallocate(host_fd(file), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset,
              length);
}

static uint64_t host_room(JournalFile *file)
{
    struct statvfs status;

    return fstatvfs(host_fd(file), &status) ? 0
                                            : status.f_bavail * status.f_frsize;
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

static int open_folder_of(const char *path)
{
    g_autofree char *folder = g_path_get_dirname(path);

    return open(folder, O_PATH | O_DIRECTORY | O_CLOEXEC);
}

static int sync_folder(int at, const char *folder)
{
    int fd = openat(at, folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    int result;

    if (fd < 0) {
        return -errno;
    }
    /* EINVAL: this file system has no such operation, and needs none. */
    result = fsync(fd) && errno != EINVAL ? -errno : 0;
    close(fd);
    return result;
}

/* Storage that fails shows in the reads and writes. */
static bool host_is_misplaced(HostFile *host)
{
    struct stat ours, named;

    if (fstatat(host->folder, host->name, &named, 0)) {
        return errno == ENOENT || errno == ESTALE;
    }
    return !fstat(host->fd, &ours) &&
           (ours.st_dev != named.st_dev || ours.st_ino != named.st_ino);
}

/* Skips holes, and syncs. */
static int host_copy(JournalFile *from, JournalFile *to, uint64_t start,
                     uint64_t end)
{
    g_autofree uint8_t *buffer = g_malloc(JOURNAL_HEADER_ROOM);
    int result = 0;

    while (result >= 0 && (start = host_next_data(from, start)) < end) {
        size_t length = MIN(end - start, JOURNAL_HEADER_ROOM);

        result = host_read(from, buffer, length, start)
                     ?: host_write(to, buffer, length, start);
        start += length;
    }
    return result ?: host_sync(to);
}

/* The headers come last, so that half a copy is no journal. */
static int host_fill_copy(HostFile *host, JournalFile *copy)
{
    JournalFile *file = &host->file;
    int64_t size = host_size(file);
    int result = size < 0 ? size : host_resize(copy, size);

    result = result ?: host_copy(file, copy, JOURNAL_RING_OFFSET, size);
    result = result ?: host_copy(file, copy, 0, JOURNAL_RING_OFFSET);
    result = result ?: sync_folder(host->folder, ".");
    return result == -EACCES ? 0 : result;
}

/* If it was only renamed, nobody must replay its old records. */
static void host_spoil(JournalFile *file)
{
    static const uint8_t zeroes[JOURNAL_BLOCK];

    host_write(file, zeroes, sizeof(zeroes), 0);
    host_write(file, zeroes, sizeof(zeroes), JOURNAL_HEADER_ROOM);
}

static int host_put_back(JournalFile *file)
{
    HostFile *host = (HostFile *)file;
    HostFile copy;
    int result = -EEXIST;

    if (!host_is_misplaced(host)) {
        return 0;
    }
    copy.fd = openat(host->folder, host->name,
                     O_RDWR | O_CREAT | O_NOFOLLOW | OPEN_FLAGS, MODE);
    if (copy.fd < 0) {
        result = -errno;
        /* The folder has gone too.  Its successor will do for the next try. */
        if (errno == ENOENT && (copy.fd = open_folder_of(host->path)) >= 0) {
            close(host->folder);
            host->folder = copy.fd;
        }
        return result;
    }
    if (host_lock(copy.fd, JOURNAL_ACCESS_WRITE, NULL) &&
        !host_size(&copy.file)) {
        result = host_fill_copy(host, &copy.file);
        if (result < 0) {
            host_resize(&copy.file, 0);
        } else {
            host_spoil(file);
            result = dup3(copy.fd, host->fd, O_CLOEXEC) < 0 ? -errno : 0;
        }
    }
    close(copy.fd);
    return result;
}

JournalFile *journal_file_open(const char *path, JournalAccess access,
                               GError **error)
{
    static const int flags[] = {
        [JOURNAL_ACCESS_READ] = O_RDONLY,
        [JOURNAL_ACCESS_WRITE] = O_RDWR,
        [JOURNAL_ACCESS_CREATE] = O_RDWR | O_CREAT,
    };
    int fd = open(path, flags[access] | OPEN_FLAGS, MODE);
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
    host->path = g_strdup(path);
    host->name = g_path_get_basename(path);
    host->folder = open_folder_of(path);
    host->file = (JournalFile){
        .read = host_read,
        .write = host_write,
        .sync = host_sync,
        .resize = host_resize,
        .size = host_size,
        .next_data = host_next_data,
        .uncache = host_uncache,
        .start_sync = host_start_sync,
        .punch = host_punch,
        .room = host_room,
        .put_back = host_put_back,
    };
    return &host->file;
}

static int host_skip_sync(JournalFile *file)
{
    return 0;
}

void journal_file_skip_syncs(JournalFile *file)
{
    file->sync = host_skip_sync;
    file->start_sync = NULL;
}

void journal_file_unlock(JournalFile *file)
{
    fcntl(host_fd(file), F_OFD_SETLK, &(struct flock){ .l_type = F_UNLCK });
}

void journal_file_close(JournalFile *file)
{
    HostFile *host = (HostFile *)file;

    if (host) {
        close(host->fd);
        close(host->folder);
        g_free(host->path);
        g_free(host->name);
        g_free(host);
    }
}

int journal_sync_directory_of(const char *path)
{
    g_autofree char *directory = g_path_get_dirname(path);

    return sync_folder(AT_FDCWD, directory);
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
