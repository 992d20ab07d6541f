/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * mount.xsync: what mount(8) runs for the type "xsync".  It mounts the ext4 or
 * XFS that it finds, and registers that with the driver.
 */
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <getopt.h>
#include <libmount.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "prepare.h"
#include "specvm-mounts.h"

static const char usage[] =
    "Usage: mount -t xsync[.ext4|.xfs] [-o OPTIONS] DEVICE FOLDER\n"
    "Makes every completed write durable before dependent output leaves the "
    "VM.\nSee mount.xsync(8).\n";

/* Why a mount with this option could not keep the promise, else NULL. */
static const char *option_fault(const char *option)
{
    if (!strcmp(option, "nobarrier") || !strcmp(option, "barrier=0")) {
        return "a power cut could corrupt the file system";
    }
    if (!strncmp(option, "rtdev=", strlen("rtdev="))) {
        return "the realtime device would not be flushed";
    }
    if (!strcmp(option, "_netdev")) {
        return "a sync would wait for packets that wait for the sync";
    }
    return NULL;
}

static void check_options(const char *options)
{
    char *copy = strdupa(options), *option;

    while ((option = strsep(&copy, ","))) {
        if (option_fault(option)) {
            errx(MNT_EX_USAGE, "with '%s', %s. Leave it out, or mount plainly",
                 option, option_fault(option));
        }
    }
}

/* Returns the type that follows "xsync.", if any. */
static const char *parse_arguments(struct libmnt_context *context, int argc,
                                   char **argv)
{
    static const struct option help[] = { { "help", 0, NULL, 'h' }, {} };
    const char *type = NULL;
    int flag;

    while ((flag = getopt_long(argc, argv, "fhnrsvwN:o:t:", help, NULL)) >= 0) {
        if (flag == 'h') {
            fputs(usage, stdout);
            exit(MNT_EX_SUCCESS);
        } else if (flag == 't') {
            type = strchr(optarg, '.') ? strchr(optarg, '.') + 1 : NULL;
        } else if (mnt_context_helper_setopt(context, flag, optarg)) {
            fputs(usage, stderr);
            exit(MNT_EX_USAGE);
        } else if (flag == 'o') {
            check_options(optarg);
        }
    }
    if (argc - optind != 2) {
        fputs(usage, stderr);
        exit(MNT_EX_USAGE);
    }
    if (mnt_context_set_source(context, argv[optind]) ||
        mnt_context_set_target(context, argv[optind + 1])) {
        err(MNT_EX_SYSERR, "libmount");
    }
    return type;
}

static void choose_type(struct libmnt_context *context, const char *type)
{
    struct libmnt_cache *cache = mnt_context_get_cache(context);
    const char *source = mnt_context_get_source(context);
    const char *path = mnt_resolve_spec(source, cache) ?: source;
    int ambiguous;

    if (access(path, R_OK)) {
        err(MNT_EX_FAIL, "%s", source);
    }
    type = type ?: mnt_get_fstype(path, &ambiguous, cache);
    if (!type || (strcmp(type, "ext4") && strcmp(type, "xfs"))) {
        errx(MNT_EX_FAIL, "%s: an xsync mount needs ext4 or XFS, not %s",
             source, type ?: "an unknown file system");
    }
    mnt_context_set_fstype(context, type);
}

static void do_mount(struct libmnt_context *context)
{
    char message[BUFSIZ] = "";
    int result = mnt_context_mount(context);
    int status =
        mnt_context_get_excode(context, result, message, sizeof(message));

    if (*message) {
        warnx("%s: %s", mnt_context_get_target(context), message);
    }
    if (status) {
        exit(status);
    }
}

static const char *register_fault(int error)
{
    switch (error) {
    case EMEDIUMTYPE:
        return "an xsync mount needs ext4 or XFS";
    case ENOSPC:
        return "there are 64 xsync mounts already. Unmount one";
    case ESRCH:
        return "specvm-agent has just stopped. Start it, and mount again";
    default:
        return strerror(error);
    }
}

/* What fails to become an xsync mount must not be taken for one. */
static void do_register(struct libmnt_context *context, int device, bool is_new)
{
    const char *target = mnt_context_get_target(context);
    int root = open(target, O_RDONLY | O_CLOEXEC);

    if (root >= 0 && !ioctl(device, SPECVM_IOC_MOUNT_ADD, root)) {
        return;
    }
    warnx("%s: %s", target, register_fault(errno));
    if (is_new && umount2(target, MNT_DETACH)) {
        warn("%s is still there, as a plain mount", target);
    }
    exit(MNT_EX_FAIL);
}

int main(int argc, char **argv)
{
    struct libmnt_context *context = mnt_new_context();
    const char *type, *reason;
    unsigned long flags;
    int device;

    if (!context || mnt_context_init_helper(context, MNT_ACT_MOUNT, 0)) {
        err(MNT_EX_SYSERR, "libmount");
    }
    type = parse_arguments(context, argc, argv);
    if (geteuid()) {
        errx(MNT_EX_USAGE, "only root can make an xsync mount");
    }
    /* mount(8) has read fstab, and passed on what it says. */
    mnt_context_set_optsmode(context, MNT_OMODE_NOTAB);
    if (mnt_context_get_mflags(context, &flags)) {
        errx(MNT_EX_USAGE, "cannot parse the options");
    }

    /* A shutdown's last step must work whatever has been stopped before it. */
    if ((flags & MS_REMOUNT) && (flags & MS_RDONLY)) {
        do_mount(context);
        return MNT_EX_SUCCESS;
    }
    device = prepare_device(&reason);
    if (device < 0) {
        errx(MNT_EX_FAIL, "%s: %s", mnt_context_get_target(context), reason);
    }
    if (!(flags & MS_REMOUNT)) {
        choose_type(context, type);
    }
    do_mount(context);
    if (!mnt_context_is_fake(context)) {
        mnt_context_switch_target_ns(context);
        do_register(context, device, !(flags & MS_REMOUNT));
    }
    return MNT_EX_SUCCESS;
}
