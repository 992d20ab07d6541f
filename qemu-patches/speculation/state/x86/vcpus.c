/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Work on many vCPUs at once, under KVM. */
#include "qemu/osdep.h"
#include "cpu.h"
#include "qemu/main-loop.h"
#include "system/cpus.h"
#include "system/kvm.h"
#include "speculation/state/x86/vcpus.h"

/* Waking a thread takes about as long as reading so many. */
#define READS_PER_THREAD 2

typedef struct Batch {
    SpecVcpuJob *job;
    void *opaque;
    int left; /* BQL */
    QemuCond done;
} Batch;

typedef struct Reading {
    GPtrArray *cpus;
    guint next; /* atomic */
} Reading;

static Reading reading;

int spec_vcpus_side_by_side(void)
{
    static long cores;
    CPUState *cpu;
    int count = 0;

    /* Not this thread's affinity: the vCPUs may have other cores. */
    cores = cores ?: sysconf(_SC_NPROCESSORS_ONLN);
    CPU_FOREACH(cpu) {
        count++;
    }
    return MIN(count, cores);
}

static void batch_do_job(CPUState *cpu, run_on_cpu_data data)
{
    Batch *batch = data.host_ptr;

    bql_unlock();
    batch->job(cpu, batch->opaque);
    bql_lock();
    if (!--batch->left) {
        qemu_cond_signal(&batch->done);
    }
}

static void batch_start(Batch *batch, int count)
{
    CPUState *cpu;

    qemu_cond_init(&batch->done);
    CPU_FOREACH(cpu) {
        if (batch->left < count && !cpu->unplug) {
            batch->left++;
            async_run_on_cpu(cpu, batch_do_job, RUN_ON_CPU_HOST_PTR(batch));
        }
    }
}

static void batch_finish(Batch *batch)
{
    while (batch->left) {
        qemu_cond_wait_bql(&batch->done);
    }
    qemu_cond_destroy(&batch->done);
}

void spec_vcpus_run(int count, SpecVcpuJob *job, void *opaque)
{
    Batch batch = { job, opaque };

    batch_start(&batch, count);
    batch_finish(&batch);
}

/* Any thread can read a vCPU that stands still. */
static void vcpus_read_next_ones(CPUState *self, void *opaque)
{
    guint index;

    while (kvm_enabled() &&
           (index = qatomic_fetch_inc(&reading.next)) < reading.cpus->len) {
        CPUState *cpu = reading.cpus->pdata[index];

        cpu->vcpu_dirty = !kvm_arch_get_registers(cpu, NULL);
    }
}

void spec_vcpus_read(void)
{
    Batch batch = { vcpus_read_next_ones };
    CPUState *cpu;

    reading = (Reading){ .cpus = reading.cpus ?: g_ptr_array_new() };
    g_ptr_array_set_size(reading.cpus, 0);
    CPU_FOREACH(cpu) {
        if (kvm_enabled() && cpu->stopped && !cpu->vcpu_dirty) {
            g_ptr_array_add(reading.cpus, cpu);
        }
    }
    if (reading.cpus->len) {
        int threads = DIV_ROUND_UP(reading.cpus->len, READS_PER_THREAD);

        batch_start(&batch, MIN(threads, spec_vcpus_side_by_side()) - 1);
        bql_unlock();
        vcpus_read_next_ones(NULL, NULL);
        bql_lock();
        batch_finish(&batch);
    }
    /* This tries any that failed again, and reports it. */
    cpu_synchronize_all_states();
}

void spec_vcpus_leave_unchanged(void)
{
    for (guint i = 0; i < reading.cpus->len; i++) {
        CPUState *cpu = reading.cpus->pdata[i];

        /* Reading has copied such an event, and writing drops KVM's own. */
        if (!(cpu->interrupt_request &
              (CPU_INTERRUPT_INIT | CPU_INTERRUPT_SMI))) {
            cpu->vcpu_dirty = false;
        }
    }
}
