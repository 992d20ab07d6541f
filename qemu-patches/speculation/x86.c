/* SPDX-License-Identifier: GPL-2.0-or-later */
/* What a rollback or takeover needs of x86 vCPUs under KVM. */
#include "qemu/osdep.h"
#include "cpu.h"
#include "qemu/error-report.h"
#include "qemu/timer.h"
#include "system/kvm.h"
#include "x86.h"

#ifdef CONFIG_KVM

/*
 * The guest's page tables have gone back, but KVM keeps its TLB if the
 * control registers look the same.  So change one: the loaded state
 * overwrites it.
 */
static void x86_flush_tlb(CPUState *cpu, run_on_cpu_data data)
{
    struct kvm_sregs sregs;
    int ret = kvm_vcpu_ioctl(cpu, KVM_GET_SREGS, &sregs);

    if (!ret) {
        sregs.cr0 ^= CR0_AM_MASK;
        ret = kvm_vcpu_ioctl(cpu, KVM_SET_SREGS, &sregs);
    }
    if (ret) {
        error_report("speculation: cannot flush a vCPU's TLB: %s",
                     strerror(-ret));
        abort();
    }
}

void spec_x86_loaded(int64_t elapsed_ns)
{
    CPUState *cpu;

    if (!kvm_enabled()) {
        return;
    }
    CPU_FOREACH(cpu) {
        CPUX86State *env = cpu_env(cpu);

        env->tsc += muldiv64(elapsed_ns, env->tsc_khz, SCALE_MS);
        async_run_on_cpu(cpu, x86_flush_tlb, RUN_ON_CPU_NULL);
    }
}

void spec_x86_advance_clock(int64_t ns)
{
    struct kvm_clock_data now;

    if (kvm_enabled() && !kvm_vm_ioctl(kvm_state, KVM_GET_CLOCK, &now)) {
        struct kvm_clock_data later = { .clock = now.clock + ns };

        kvm_vm_ioctl(kvm_state, KVM_SET_CLOCK, &later);
    }
}

static void x86_tell_stopped(CPUState *cpu, run_on_cpu_data data)
{
    /* Fails if the guest does not use kvmclock, and then nobody listens. */
    kvm_vcpu_ioctl(cpu, KVM_KVMCLOCK_CTRL, 0);
}

void spec_x86_tell_stopped(void)
{
    CPUState *cpu;

    if (kvm_enabled()) {
        CPU_FOREACH(cpu) {
            async_run_on_cpu(cpu, x86_tell_stopped, RUN_ON_CPU_NULL);
        }
    }
}

#else

void spec_x86_loaded(int64_t elapsed_ns)
{
}

void spec_x86_advance_clock(int64_t ns)
{
}

void spec_x86_tell_stopped(void)
{
}

#endif
