/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * Preloaded into libvirtd, it answers what libselinux would ask the kernel.
 * libvirt's own driver then picks labels and puts them on files, but nothing
 * enforces them.
 */
#include <stdlib.h>
#include <string.h>

int is_selinux_enabled(void)
{
    return 1;
}

int security_getenforce(void)
{
    return 1;
}

int getcon_raw(char **context)
{
    *context = strdup("system_u:system_r:virtd_t:s0-s0:c0.c1023");
    return 0;
}

int getcon(char **context)
{
    return getcon_raw(context);
}

int getpidcon_raw(int pid, char **context)
{
    return getcon_raw(context);
}

int getpeercon(int fd, char **context)
{
    return getcon_raw(context);
}

int security_check_context(const char *context)
{
    return 0;
}

int setexeccon_raw(const char *context)
{
    return 0;
}

int setsockcreatecon_raw(const char *context)
{
    return 0;
}

/* A tap's descriptor leads to this machine's own /dev/net/tun. */
int fsetfilecon_raw(int fd, const char *context)
{
    return 0;
}

/* libvirtd would pass it on to QEMU and its hooks. */
__attribute__((constructor)) static void keep_to_this_process(void)
{
    unsetenv("LD_PRELOAD");
}
