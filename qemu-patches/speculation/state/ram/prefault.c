/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Has KVM map guest RAM again after a remap. */
#include "qemu/osdep.h"
#include "cpu.h"
#include "qemu/main-loop.h"
#include "qemu/timer.h"
#include "system/kvm.h"
#include "speculation/state/ram/prefault.h"
#include "speculation/state/x86/vcpus.h"
#include "speculation/trace.h"

#define PIECE_PAGES 128
#define PIECE_BYTES (PIECE_PAGES * TARGET_PAGE_SIZE)
/*
 * Before Linux 6.15, the call spins until a signal if a memory slot has been
 * deleted since the vCPU last ran.  So a timer sends some.  One of CPU time
 * would not do: Linux looks at that only when the call returns.
 */
#define WATCHDOG_NS (20 * SCALE_MS)
#define MAX_FUTILE_CALLS 5

#ifndef sigev_notify_thread_id
#define sigev_notify_thread_id _sigev_un._tid
#endif

/* Only the kernel is given these addresses, so their block may go. */
typedef struct HostRange {
    uint8_t *start, *end;
} HostRange;

static GQueue ranges;
static GMutex ranges_lock; /* among the vCPUs */
static bool has_given_up;  /* until the next cancel */

bool spec_prefault_is_pending(void)
{
    return ranges.length;
}

void spec_prefault_cancel(void)
{
    g_queue_clear_full(&ranges, g_free);
    has_given_up = false;
}

#ifdef CONFIG_KVM

void spec_prefault_add(void *host, size_t size)
{
    /* KVM logs each page that it maps as writable, and past a full ring. */
    if (!has_given_up && kvm_enabled() && !kvm_dirty_ring_enabled() &&
        kvm_vm_check_extension(kvm_state, KVM_CAP_PRE_FAULT_MEMORY)) {
        HostRange range = { host, host + size };

        g_queue_push_tail(&ranges, g_memdup2(&range, sizeof(range)));
    }
}

static bool prefault_take_piece(HostRange *piece)
{
    G_GNUC_UNUSED g_autoptr(GMutexLocker) locker =
        g_mutex_locker_new(&ranges_lock);
    HostRange *first = g_queue_peek_head(&ranges);

    if (!first) {
        return false;
    }
    *piece = (HostRange){ first->start,
                          MIN(first->start + PIECE_BYTES, first->end) };
    first->start = piece->end;
    if (first->start == first->end) {
        g_free(g_queue_pop_head(&ranges));
    }
    return true;
}

/* Returns false if KVM is stuck.  What it refuses, the guest faults in. */
static bool prefault_run(CPUState *cpu, uint8_t *host, size_t size)
{
    struct kvm_pre_fault_memory request = { .size = size };
    int futile_calls = 0, ret = 0;
    hwaddr address;

    if (!kvm_physical_memory_addr_from_host(kvm_state, host, &address)) {
        return true;
    }
    request.gpa = address;
    while (request.size && (!ret || ret == -EINTR)) {
        ret = kvm_vcpu_ioctl(cpu, KVM_PRE_FAULT_MEMORY, &request);
        if (ret) {
            trace_speculation_prefault_refused(request.gpa, request.size, ret);
        }
        futile_calls = ret ? futile_calls + 1 : 0;
        if (futile_calls == MAX_FUTILE_CALLS) {
            return false;
        }
    }
    return true;
}

static bool prefault_piece(CPUState *cpu, HostRange piece)
{
    size_t pages = (piece.end - piece.start) / TARGET_PAGE_SIZE;
    unsigned char resident[PIECE_PAGES];

    if (mincore(piece.start, piece.end - piece.start, resident)) {
        return true;
    }
    for (size_t page = 0, end; page < pages; page = end + 1) {
        for (end = page; end < pages && resident[end] & 1; end++) {
        }
        if (end > page &&
            !prefault_run(cpu, piece.start + page * TARGET_PAGE_SIZE,
                          (end - page) * TARGET_PAGE_SIZE)) {
            return false;
        }
    }
    return true;
}

static bool prefault_start_watchdog(timer_t *timer)
{
    struct sigevent event = { .sigev_notify = SIGEV_THREAD_ID,
                              .sigev_signo = SIG_IPI };
    struct itimerspec period = { .it_value.tv_nsec = WATCHDOG_NS,
                                 .it_interval.tv_nsec = WATCHDOG_NS };

    event.sigev_notify_thread_id = qemu_get_thread_id();
    return !timer_create(CLOCK_MONOTONIC, &event, timer) &&
           !timer_settime(*timer, 0, &period, NULL);
}

static void prefault_on_vcpu(CPUState *cpu, void *ns)
{
    int64_t until_ns = get_clock() + *(int64_t *)ns;
    HostRange piece;
    timer_t watchdog;
    bool ok = prefault_start_watchdog(&watchdog);

    if (ok) {
        while (prefault_take_piece(&piece) &&
               (ok = prefault_piece(cpu, piece)) && get_clock() < until_ns) {
        }
        timer_delete(watchdog);
    }
    if (!ok) {
        qatomic_set(&has_given_up, true);
    }
}

void spec_prefault_some(int64_t ns)
{
    spec_vcpus_run(spec_vcpus_side_by_side(), prefault_on_vcpu, &ns);
    if (has_given_up) {
        g_queue_clear_full(&ranges, g_free);
    }
}

#else

void spec_prefault_add(void *host, size_t size)
{
}

void spec_prefault_some(int64_t ns)
{
}

#endif
