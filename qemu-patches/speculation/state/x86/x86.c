/* SPDX-License-Identifier: GPL-2.0-or-later */
/* What a rollback or takeover needs of x86 vCPUs, mostly under KVM. */
#include "qemu/osdep.h"
#include "cpu.h"
#include "hw/intc/ioapic.h"
#include "qapi/error.h"
#include "qemu/error-report.h"
#include "qemu/timer.h"
#include "system/cpus.h"
#include "system/kvm.h"
#include "speculation/state/x86/vcpus.h"
#include "speculation/state/x86/x86.h"

void spec_x86_before_reset(void)
{
    CPUState *cpu;

    spec_vcpus_read();
    CPU_FOREACH(cpu) {
        CPUX86State *env = cpu_env(cpu);

        /* These outlast a reset, and are saved only while nonzero. */
        env->xss = env->umwait = env->mcg_ext_ctl = 0;
    }
}

bool spec_x86_has_pending_interrupt(void)
{
    CPUState *cpu;

    CPU_FOREACH(cpu) {
        if (cpu->interrupt_request &
            (CPU_INTERRUPT_HARD | CPU_INTERRUPT_POLL)) {
            return true;
        }
    }
    return false;
}

bool spec_x86_check_remap(Error **errp)
{
    CPUState *cpu;

    if (!kvm_enabled() || !cpu_has_vmx(cpu_env(first_cpu))) {
        return true;
    }
    cpu_synchronize_all_states();
    CPU_FOREACH(cpu) {
        if (cpu_env(cpu)->hflags & HF_GUEST_MASK) {
            error_setg(errp, "Guest RAM cannot be remapped while a vCPU runs a "
                             "VM of the guest's own. Try again, or start the "
                             "VM with ram-backend=module");
            return false;
        }
    }
    return true;
}

#ifdef CONFIG_KVM
#include "kvm/hyperv.h"
#include "standard-headers/asm-x86/kvm_para.h"

/* The guest must not run on with something of its discarded future. */
static void x86_require(int ret, const char *action)
{
    if (ret < 0) {
        error_report("speculation: cannot %s: %s", action, strerror(-ret));
        abort();
    }
}

/* What the vCPU would do before it ran. */
static void x86_write_back(CPUState *cpu, run_on_cpu_data data)
{
    if (cpu->vcpu_dirty) {
        x86_require(kvm_arch_put_registers(cpu, KVM_PUT_RUNTIME_STATE, NULL),
                    "write a vCPU");
        cpu->vcpu_dirty = false;
    }
}

void spec_x86_forget_last_reading(void)
{
    CPUState *cpu;

    CPU_FOREACH(cpu) {
        if (kvm_enabled() && cpu->vcpu_dirty) {
            run_on_cpu(cpu, x86_write_back, RUN_ON_CPU_NULL);
        }
    }
}

/*
 * The guest's page tables have gone back, but KVM keeps its TLB if the
 * control registers look the same.  So change one.
 */
static void x86_flush_tlb(CPUState *cpu)
{
    struct kvm_sregs sregs;

    x86_require(kvm_vcpu_ioctl(cpu, KVM_GET_SREGS, &sregs), "read a vCPU");
    sregs.cr0 ^= CR0_AM_MASK;
    x86_require(kvm_vcpu_ioctl(cpu, KVM_SET_SREGS, &sregs), "flush a TLB");
}

static void x86_clear_msr(CPUState *cpu, uint32_t index)
{
    g_autofree struct kvm_msrs *msrs =
        g_malloc0(sizeof(*msrs) + sizeof(*msrs->entries));

    msrs->nmsrs = 1;
    msrs->entries[0].index = index;
    x86_require(kvm_vcpu_ioctl(cpu, KVM_SET_MSRS, msrs), "clear an MSR");
}

/*
 * KVM checks the control registers and the nested state against the SMM flag,
 * which QEMU writes after them.  QEMU never writes the interrupt shadow.
 */
static void x86_reset_events(CPUState *cpu)
{
    struct kvm_vcpu_events events = {
        .flags = KVM_VCPUEVENT_VALID_SMM | KVM_VCPUEVENT_VALID_SHADOW,
        .smi.smm = !!(cpu_env(cpu)->hflags & HF_SMM_MASK),
    };

    x86_require(kvm_vcpu_ioctl(cpu, KVM_SET_VCPU_EVENTS, &events),
                "reset a vCPU's events");
}

/*
 * The part of a reset that KVM's own copy of a vCPU needs before the loaded
 * state overwrites it.  Writing all of the reset state would take much longer.
 */
static void x86_reset_in_kvm(CPUState *cpu, run_on_cpu_data data)
{
    CPUX86State *env = cpu_env(cpu);

    x86_flush_tlb(cpu);

    /*
     * A task may be waiting for a page whose arrival was announced after the
     * checkpoint.  Enabling asynchronous faults wakes all such tasks, but only
     * if KVM has no other announcement queued.  This empties that queue.
     */
    if (env->features[FEAT_KVM] & CPUID_KVM_ASYNCPF) {
        x86_clear_msr(cpu, MSR_KVM_ASYNC_PF_EN);
    }
    /* KVM drops the AMX tiles that it is given while XFD disables them. */
    if (env->features[FEAT_XSAVE] & CPUID_D_1_EAX_XFD) {
        x86_clear_msr(cpu, MSR_IA32_XFD);
    }
    /* Leaves VMX operation, in which CR4.VMXE cannot be cleared. */
    if (cpu_has_vmx(env)) {
        x86_clear_msr(cpu, MSR_IA32_FEATURE_CONTROL);
    }
    /* KVM ignores this write once the guest's identity has gone back to 0. */
    if (cpu == first_cpu && X86_CPU(cpu)->hyperv_features &&
        !env->msr_hv_guest_os_id) {
        x86_clear_msr(cpu, HV_X64_MSR_HYPERCALL);
    }
    x86_reset_events(cpu);
}

static bool parameter_is_off(const char *path)
{
    g_autofree char *value = NULL;

    return g_file_get_contents(path, &value, NULL, NULL) &&
           (*value == 'N' || *value == '0');
}

static bool x86_host_shadows_all(void)
{
    static int shadows = -1;

    if (shadows < 0) {
        shadows = parameter_is_off("/sys/module/kvm_intel/parameters/ept") ||
                  parameter_is_off("/sys/module/kvm_amd/parameters/npt");
    }
    return shadows;
}

/* Where a statistics file has the value of that name, or 0. */
static off_t stats_find(int fd, const char *name)
{
    struct kvm_stats_header header;
    g_autofree struct kvm_stats_desc *desc = NULL;
    size_t size;

    if (pread(fd, &header, sizeof(header), 0) != sizeof(header)) {
        return 0;
    }
    size = sizeof(*desc) + header.name_size;
    desc = g_malloc(size);
    for (size_t i = 0; i < header.num_desc; i++) {
        if (pread(fd, desc, size, header.desc_offset + i * size) == size &&
            g_str_equal(desc->name, name)) {
            return header.data_offset + desc->offset;
        }
    }
    return 0;
}

/* @offset remembers where the value is, and starts as -1. */
static bool stats_read(CPUState *cpu, const char *name, off_t *offset,
                       uint64_t *value)
{
    if (*offset < 0) {
        *offset = stats_find(cpu->kvm_vcpu_stats_fd, name);
    }
    return *offset && pread(cpu->kvm_vcpu_stats_fd, value, sizeof(*value),
                            *offset) == sizeof(*value);
}

static bool x86_sleeps_in_kvm(CPUState *cpu)
{
    static off_t offset = -1;
    uint64_t blocking;

    return kvm_enabled() && stats_read(cpu, "blocking", &offset, &blocking) &&
           blocking;
}

/* Linux turns VMX or SVM on at boot, so those bits are only the last resort. */
static bool x86_cpu_has_run_vms(CPUState *cpu)
{
    static off_t offset = -1;
    CPUX86State *env = cpu_env(cpu);
    uint64_t runs;

    if (env->hflags & HF_GUEST_MASK) {
        return true;
    }
    if (stats_read(cpu, "nested_run", &offset, &runs)) {
        return runs;
    }
    return env->cr[4] & CR4_VMXE_MASK || env->efer & MSR_EFER_SVME;
}

bool spec_x86_has_run_vms(void)
{
    static bool has_run;
    CPUState *cpu;

    CPU_FOREACH(cpu) {
        has_run = has_run || (kvm_enabled() && x86_cpu_has_run_vms(cpu));
    }
    return has_run;
}

/*
 * KVM shadows the page tables of a guest's own VMs, and without EPT or NPT all
 * of them.  It has not seen those go back, but drops every shadow when a slot
 * is deleted.  No RAM is ever at the I/O APIC's address.
 */
static void x86_drop_shadow_tables(void)
{
    static uint8_t page[TARGET_PAGE_SIZE] QEMU_ALIGNED(TARGET_PAGE_SIZE);
    struct kvm_userspace_memory_region slot = {
        .slot = kvm_get_max_memslots() - 1,
        .guest_phys_addr = IO_APIC_DEFAULT_ADDRESS,
        .memory_size = sizeof(page),
        .userspace_addr = (uintptr_t)page,
    };

    x86_require(kvm_vm_ioctl(kvm_state, KVM_SET_USER_MEMORY_REGION, &slot),
                "add a memory slot");
    slot.memory_size = 0;
    x86_require(kvm_vm_ioctl(kvm_state, KVM_SET_USER_MEMORY_REGION, &slot),
                "drop shadow page tables");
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
        /* A load does so only if the checkpoint has any SynIC register set. */
        hyperv_x86_synic_update(X86_CPU(cpu));
        async_run_on_cpu(cpu, x86_reset_in_kvm, RUN_ON_CPU_NULL);
    }
    if (x86_host_shadows_all() || spec_x86_has_run_vms()) {
        x86_drop_shadow_tables();
    }
}

void spec_x86_set_clock(uint64_t ns)
{
    struct kvm_clock_data clock = { .clock = ns };

    x86_require(kvm_vm_ioctl(kvm_state, KVM_SET_CLOCK, &clock), "set kvmclock");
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

static bool x86_sleeps_in_kvm(CPUState *cpu)
{
    return false;
}

void spec_x86_forget_last_reading(void)
{
}

bool spec_x86_has_run_vms(void)
{
    return false;
}

void spec_x86_loaded(int64_t elapsed_ns)
{
}

void spec_x86_set_clock(uint64_t ns)
{
}

void spec_x86_tell_stopped(void)
{
}

#endif

bool spec_x86_is_idle(void)
{
    CPUState *cpu;

    CPU_FOREACH(cpu) {
        if (!cpu_thread_is_idle(cpu) && !x86_sleeps_in_kvm(cpu)) {
            return false;
        }
    }
    return true;
}
