/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Power, delays, faults and counters. */
#include "device.h"

#include <errno.h>
#include <fnmatch.h>
#include <sys/prctl.h>
#include <time.h>

#define NS_PER_S UINT64_C(1000000000)
/* Waking up takes up to this long, which would spoil a 0.1 ms delay. */
#define SPIN_NS 60000

Device device;

static uint64_t now_ns(void)
{
    struct timespec now;

    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * NS_PER_S + now.tv_nsec;
}

static void device_sleep_until(uint64_t deadline)
{
    uint64_t wake = deadline - SPIN_NS;
    struct timespec time = { wake / NS_PER_S, wake % NS_PER_S };

    g_mutex_unlock(&device.lock);
    while (now_ns() < deadline) {
        if (now_ns() < wake) {
            clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &time, NULL);
        }
    }
    g_mutex_lock(&device.lock);
}

static bool matches(const char *pattern, const char *name)
{
    return pattern && !fnmatch(pattern, name, 0);
}

static Counters *device_counters(const Node *node)
{
    Counters *counters = g_hash_table_lookup(device.counters, node->name);

    if (!counters) {
        counters = g_new0(Counters, 1);
        g_hash_table_insert(device.counters, g_strdup(node->name), counters);
    }
    return counters;
}

static int device_strike(Fault *fault, const Node *node)
{
    if (!fault->remaining || !matches(fault->pattern, node->name)) {
        return 0;
    }
    fault->remaining--;
    device_counters(node)->errors++;
    return fault->error;
}

void device_init(void)
{
    device.root = node_new(S_IFDIR | 0755);
    device.counters = g_hash_table_new(g_str_hash, g_str_equal);
    prctl(PR_SET_TIMERSLACK, 1);
}

void device_power_off(void)
{
    device.off = true;
    device.off_at = 0;
    device.boot++;
    g_cond_broadcast(&device.changed);
}

void device_power_on(const Fate *fate)
{
    node_cut(device.root, fate);
    device.off = false;
}

int device_admit_change(void)
{
    if (device.off_at && !--device.off_at) {
        device_power_off();
    }
    return device.off ? EIO : 0;
}

int device_admit_write(Node *node, uint64_t bytes)
{
    static uint64_t busy_until;
    uint64_t boot = device.boot;
    int error;

    if (device.write_rate) {
        uint64_t now = now_ns();

        busy_until =
            MAX(busy_until, now) + bytes * NS_PER_S / device.write_rate;
        device_sleep_until(busy_until);
    }
    if (boot != device.boot || device_admit_change()) {
        return EIO;
    }
    error = device_strike(&device.write_fault, node);
    if (!error) {
        device_counters(node)->writes++;
        device_counters(node)->written_bytes += bytes;
    }
    return error;
}

/* Spends the time of a sync.  Returns false if the power went meanwhile. */
static bool device_await_sync(const Node *node, uint64_t deadline)
{
    Counters *counters = device_counters(node);
    uint64_t boot = device.boot;

    counters->stalled++;
    while (boot == device.boot && matches(device.stall_pattern, node->name)) {
        g_cond_wait(&device.changed, &device.lock);
    }
    counters->stalled--;
    device_sleep_until(deadline);
    return boot == device.boot && !device_admit_change();
}

int device_sync(Node *node, uint64_t offset, uint64_t length)
{
    uint64_t deadline = now_ns() + device.sync_ns;
    uint64_t change = fate_next_change();
    ContentsSync *sync = NULL;
    SyncOutcome outcome = SYNC_CUT;
    int error = EIO;

    if (node->contents) {
        sync = contents_sync_begin(node->contents, offset, length);
    }
    if (device_await_sync(node, deadline)) {
        error = device_strike(&device.sync_fault, node);
        outcome = error ? SYNC_FAILED : SYNC_DONE;
    }
    if (sync) {
        contents_sync_end(node->contents, sync, outcome);
    } else if (!error) {
        node_sync_directory(node, change);
    }
    device_counters(node)->syncs += !error;
    return error;
}

Counters device_count(const char *pattern)
{
    Counters sum = { 0 };
    GHashTableIter iter;
    void *name, *value;

    g_hash_table_iter_init(&iter, device.counters);
    while (g_hash_table_iter_next(&iter, &name, &value)) {
        const Counters *counters = value;

        if (matches(pattern, name)) {
            sum.writes += counters->writes;
            sum.written_bytes += counters->written_bytes;
            sum.syncs += counters->syncs;
            sum.errors += counters->errors;
            sum.stalled += counters->stalled;
        }
    }
    return sum;
}
