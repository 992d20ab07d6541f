/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Settings for a sanitized build.  libvirt gives QEMU no environment. */
#include "qemu/osdep.h"

#ifdef QEMU_SANITIZE_ADDRESS
#include <sanitizer/asan_interface.h>

const char *__ubsan_default_options(void);

/* The leak check forks, which libvirt's sandbox forbids. */
const char *__asan_default_options(void)
{
    return "detect_leaks=0";
}

const char *__ubsan_default_options(void)
{
    return "print_stacktrace=1";
}
#endif
