/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * Disk requests that an outsider dictates, a line each, past the page cache:
 *
 *   write|fua DISK SECTOR COUNT STAMP    zero|discard DISK SECTOR COUNT
 *   flush DISK                           read DISK
 *   say TEXT
 *
 * DISK n is /dev/diskn.  Each 8 bytes of a written sector hold the stamp and
 * the sector's number.  Only "say" and "read" answer, the latter with runs of
 * "STAMP*COUNT": 0 for zeroes, -1 for anything but a stamp in its place.
 * The first error is reported and ends the script.
 */

#include "agent.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/fs.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/uio.h>
#include <unistd.h>

#define SECTOR 512
#define WORDS (SECTOR / sizeof(uint64_t))
#define MAX_SECTORS 8192
#define MAX_DISKS 8

enum {
    DISK,
    FIRST,
    COUNT,
    STAMP,
    NUMBERS
};

static _Alignas(PAGE) uint64_t buffer[MAX_SECTORS][WORDS];

static int open_disk(uint64_t index)
{
    static int disks[MAX_DISKS];
    char path[32];

    if (index >= MAX_DISKS) {
        return -1;
    }
    if (disks[index] <= 0) {
        sprintf(path, "/dev/disk%d", (int)index);
        disks[index] = open(path, O_RDWR | O_DIRECT);
    }
    return disks[index];
}

static bool write_stamps(int disk, const uint64_t *numbers, int flags)
{
    struct iovec data = { buffer, numbers[COUNT] * SECTOR };

    if (numbers[COUNT] > MAX_SECTORS) {
        errno = EINVAL;
        return false;
    }
    for (uint64_t i = 0; i < numbers[COUNT]; i++) {
        uint64_t word = numbers[STAMP] << 32 | (numbers[FIRST] + i);

        for (size_t j = 0; j < WORDS; j++) {
            buffer[i][j] = word;
        }
    }
    return pwritev2(disk, &data, 1, numbers[FIRST] * SECTOR, flags) ==
           (ssize_t)data.iov_len;
}

static long stamp_of(const uint64_t *words, uint64_t sector)
{
    uint64_t expected = words[0] ? (words[0] >> 32 << 32 | sector) : 0;
    uint64_t differences = 0;

    for (size_t j = 0; j < WORDS; j++) {
        differences |= words[j] ^ expected;
    }
    return differences ? -1 : (long)(expected >> 32);
}

static bool read_stamps(int disk, FILE *out)
{
    uint64_t sector = 0;
    long stamp = 0, count = 0;
    ssize_t size;

    while ((size = pread(disk, buffer, 1 << 20, sector * SECTOR)) > 0) {
        for (ssize_t i = 0; i < size / SECTOR; i++, count++) {
            long found = stamp_of(buffer[i], sector++);

            if (found != stamp) {
                fprintf(out, "%ld*%ld ", stamp, count);
                stamp = found;
                count = 0;
            }
        }
    }
    if (size == 0) {
        fprintf(out, "%ld*%ld\n", stamp, count);
    }
    return size == 0;
}

static bool obey(const char *verb, char *rest, FILE *out)
{
    uint64_t numbers[NUMBERS], range[2];
    int disk;

    if (strcmp(verb, "say") == 0) {
        return fputs(rest, out) >= 0;
    }
    for (int i = 0; i < NUMBERS; i++) {
        numbers[i] = strtoull(rest, &rest, 10);
    }
    disk = open_disk(numbers[DISK]);
    range[0] = numbers[FIRST] * SECTOR;
    range[1] = numbers[COUNT] * SECTOR;

    if (strcmp(verb, "write") == 0) {
        return write_stamps(disk, numbers, 0);
    } else if (strcmp(verb, "fua") == 0) {
        /* Linux sends a flush after it to a disk that lacks FUA. */
        return write_stamps(disk, numbers, RWF_DSYNC);
    } else if (strcmp(verb, "flush") == 0) {
        return fdatasync(disk) == 0;
    } else if (strcmp(verb, "zero") == 0) {
        return ioctl(disk, BLKZEROOUT, range) == 0;
    } else if (strcmp(verb, "discard") == 0) {
        return ioctl(disk, BLKDISCARD, range) == 0;
    } else if (strcmp(verb, "read") == 0) {
        return read_stamps(disk, out);
    }
    errno = EINVAL;
    return false;
}

/* disk-script [forever]: obeys its standard input.  Run it from a shell. */
static int disk_script(char **args, FILE *out)
{
    char line[256];

    setsockopt(fileno(out), IPPROTO_TCP, TCP_NODELAY, &(int){ 1 }, sizeof(int));
    for (;;) {
        if (fgets(line, sizeof(line), stdin)) {
            char *rest = line;
            const char *verb = strsep(&rest, " ");

            if (!obey(verb, rest ? rest : "", out)) {
                return complain(out, verb);
            }
            fflush(out);
        } else if (args[0]) {
            /* A virtio-serial port reads as empty while it has no peer. */
            clearerr(stdin);
            usleep(5000);
        } else {
            return 0;
        }
    }
}
VERB("disk-script", 0, disk_script)
