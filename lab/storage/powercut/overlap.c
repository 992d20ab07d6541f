/* SPDX-License-Identifier: GPL-2.0-or-later */
/* A library for LD_PRELOAD; see overlap.h. */
#include "overlap.h"

#include <errno.h>
#include <sys/syscall.h>
#include <unistd.h>

static int sync_by(long system_call, int fd)
{
    int result = ioctl(fd, POWERCUT_IOCTL_SYNC);

    /* A directory, or a file on other storage. */
    if (result < 0 && (errno == ENOTTY || errno == EINVAL || errno == ENOSYS)) {
        result = syscall(system_call, fd);
    }
    return result;
}

int fsync(int fd)
{
    return sync_by(SYS_fsync, fd);
}

int fdatasync(int fildes)
{
    return sync_by(SYS_fdatasync, fildes);
}
