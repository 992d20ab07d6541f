/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The file system as FUSE sees it. */
#ifndef POWERCUT_OPERATIONS_H
#define POWERCUT_OPERATIONS_H

#define FUSE_USE_VERSION 312
#include <fuse_lowlevel.h>

extern const struct fuse_lowlevel_ops operations;

#endif
