/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The device under the file system: its power, speed, faults and counters.
 * One lock guards it and every node.  Functions that take time release the
 * lock meanwhile.  Results are 0 or a positive errno, as FUSE wants them.
 */
#ifndef POWERCUT_DEVICE_H
#define POWERCUT_DEVICE_H

#include "node.h"

/* Holds the lock until the end of the scope. */
#define DEVICE_LOCK_GUARD()                       \
    G_GNUC_UNUSED g_autoptr(GMutexLocker) guard = \
        g_mutex_locker_new(&device.lock)

typedef struct Counters {
    uint64_t writes;
    uint64_t written_bytes;
    uint64_t syncs;   /* that succeeded */
    uint64_t errors;  /* that a Fault caused */
    uint64_t stalled; /* syncs that wait now */
} Counters;

/* A pattern is a glob for the names of nodes.  NULL matches none. */
typedef struct Fault {
    char *pattern;
    int error;
    uint64_t remaining;
} Fault;

typedef struct Device {
    GMutex lock;
    GCond changed; /* the power or stall_pattern */
    Node *root;
    GHashTable *counters; /* by name */

    bool off;
    uint64_t boot;       /* rises at each cut; older open files are dead */
    uint64_t off_at;     /* if not 0, counts changes and syncs down to a cut */
    uint64_t sync_ns;    /* what every sync takes */
    uint64_t write_rate; /* bytes a second; 0 for no limit */
    uint64_t taken;      /* bytes that statfs() does not report as free */
    char *stall_pattern;
    Fault write_fault;
    Fault sync_fault;
} Device;

extern Device device;

void device_init(void);

/* Everything fails from now on, the syncs in flight too. */
void device_power_off(void);

/* Brings back what was stable, and what @fate keeps of the rest. */
void device_power_on(const Fate *fate);

/* Call before a change that needs no space. */
int device_admit_change(void);

/* Call before writing @bytes to @node, allocating space, or creating it. */
int device_admit_write(Node *node, uint64_t bytes);

/* Syncs a range of a file, or a whole directory. */
int device_sync(Node *node, uint64_t offset, uint64_t length);

/* The sum over all names that match, those that are gone included. */
Counters device_count(const char *pattern);

#endif
