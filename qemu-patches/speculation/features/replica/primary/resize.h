/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Has the standby follow a change of a disk's size. */
#ifndef SPECULATION_FEATURES_REPLICA_PRIMARY_RESIZE_H
#define SPECULATION_FEATURES_REPLICA_PRIMARY_RESIZE_H

#include "speculation/state/disk/stream.h"

SpecDiskResize resize_standby_disk;

#endif
