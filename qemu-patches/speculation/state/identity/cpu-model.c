/* SPDX-License-Identifier: GPL-2.0-or-later */
/* What the guest sees of its x86 CPUs, beyond their properties. */
#include "qemu/osdep.h"
#include "cpu.h"
#include "cpu-internal.h"
#include "qemu/error-report.h"
#include "system/cpus.h"
#include "system/kvm.h"
#include "speculation/state/identity/cpu-model.h"

#define SIGNATURE "the CPU's family, model and stepping"
#define NAME "word %d of the CPU's name"
#define TSC "the TSC's frequency in kHz"
#define TSC_IS_SET "tsc-frequency"

/* As far as KVM lets a TSC differ from the host's without scaling it. */
#define TSC_TOLERANCE_PPM 250

static char *word_key(FeatureWord word)
{
    const FeatureWordInfo *info = &feature_word_info[word];

    return info->type == MSR_FEATURE_WORD
               ? g_strdup_printf("CPU MSR %#x", info->msr.index)
               : g_strdup_printf("CPUID leaf %#x.%u, register %d",
                                 info->cpuid.eax, info->cpuid.ecx,
                                 info->cpuid.reg);
}

static uint64_t word_shared(CPUX86State *env, FeatureWord word,
                            const Description *primary)
{
    /* A flaw that the guest must know of, and a number. */
    static const FeatureWordArray cannot_hide = {
        [FEAT_ARCH_CAPABILITIES] = MSR_ARCH_CAP_RSBA,
        [FEAT_PERF_CAPABILITIES] = PERF_CAP_LBR_FMT,
    };
    g_autofree char *key = word_key(word);

    return env->features[word] &
           (description_get_number(primary, key) | cannot_hide[word]);
}

/* With re-enlightenment, the CPU's state loads only at a set frequency. */
static bool tsc_is_set(X86CPU *cpu)
{
    return cpu->env.user_tsc_khz ||
           hyperv_feat_enabled(cpu, HYPERV_FEAT_REENLIGHTENMENT);
}

/* Any other guest learns of a new frequency through kvmclock. */
static bool tsc_is_relied_on(X86CPU *cpu)
{
    return tsc_is_set(cpu) ||
           cpu->env.features[FEAT_8000_0007_EDX] & CPUID_APM_INVTSC;
}

static bool host_can_run_tsc_at(uint64_t khz)
{
#ifdef CONFIG_KVM
    if (kvm_enabled() && !kvm_check_extension(kvm_state, KVM_CAP_TSC_CONTROL)) {
        int64_t own = kvm_vcpu_ioctl(first_cpu, KVM_GET_TSC_KHZ);

        return khz <= INT32_MAX &&
               llabs((int64_t)khz - own) <= own * TSC_TOLERANCE_PPM / 1000000;
    }
#endif
    return khz <= INT32_MAX;
}

static void describe_number(Description *description, char *what,
                            uint64_t number)
{
    if (number) {
        description_add(description, what,
                        g_strdup_printf("%#" PRIx64, number));
    } else {
        g_free(what);
    }
}

/* Takes @what.  For a number that any host can show. */
static void describe_free_number(Description *description,
                                 const Description *primary, char *what,
                                 uint32_t own)
{
    describe_number(description, what,
                    primary ? description_get_number(primary, what) : own);
}

static void describe_tsc(Description *description, const Description *primary)
{
    X86CPU *cpu = X86_CPU(first_cpu);
    uint64_t khz = tsc_is_relied_on(cpu) ? cpu->env.tsc_khz : 0;

    if (primary) {
        khz = description_get_number(primary, TSC);
        khz = !khz || host_can_run_tsc_at(khz) ? khz : cpu->env.tsc_khz;
    }
    if (khz) {
        description_add(description, g_strdup(TSC),
                        g_strdup_printf("%" PRIu64, khz));
    }
    describe_free_number(description, primary, g_strdup(TSC_IS_SET),
                         tsc_is_set(cpu));
}

void cpu_model_describe(Description *description, const Description *primary)
{
    CPUX86State *env = cpu_env(first_cpu);

    /* Each vendor's CPUs have MSRs and system calls that the other's lack. */
    description_add(description, g_strdup("the CPU's vendor"),
                    object_property_get_str(OBJECT(first_cpu), "vendor", NULL));
    for (FeatureWord word = 0; word < FEATURE_WORDS; word++) {
        describe_number(description, word_key(word),
                        primary ? word_shared(env, word, primary)
                                : env->features[word]);
    }
    describe_free_number(description, primary, g_strdup(SIGNATURE),
                         env->cpuid_version);
    for (int i = 0; i < ARRAY_SIZE(env->cpuid_model); i++) {
        describe_free_number(description, primary, g_strdup_printf(NAME, i),
                             env->cpuid_model[i]);
    }
    describe_tsc(description, primary);
}

/* Evaluates to whether that has changed @field. */
#define ASSIGN(field, value)             \
    ({                                   \
        typeof(field) before_ = (field); \
        ((field) = (value)) != before_;  \
    })

/* Returns whether anything has changed. */
static bool cpu_adopt(CPUX86State *env, const Description *primary)
{
    uint64_t khz = description_get_number(primary, TSC);
    bool changed =
        ASSIGN(env->cpuid_version, description_get_number(primary, SIGNATURE));

    for (FeatureWord word = 0; word < FEATURE_WORDS; word++) {
        changed |= ASSIGN(env->features[word], word_shared(env, word, primary));
    }
    for (int i = 0; i < ARRAY_SIZE(env->cpuid_model); i++) {
        g_autofree char *key = g_strdup_printf(NAME, i);

        changed |=
            ASSIGN(env->cpuid_model[i], description_get_number(primary, key));
    }
    changed |= ASSIGN(env->tsc_khz, khz ?: env->tsc_khz);
    changed |= ASSIGN(env->user_tsc_khz,
                      description_get_number(primary, TSC_IS_SET) ? khz : 0);
    return changed;
}

/* KVM takes a new CPUID table and feature MSRs until the vCPU first runs. */
static void cpu_tell_kvm(CPUState *cpu, run_on_cpu_data data)
{
#ifdef CONFIG_KVM
    int ret;

    kvm_arch_destroy_vcpu(cpu);
    ret = kvm_arch_init_vcpu(cpu);
    if (ret < 0) {
        error_report("speculation: KVM refuses the primary's CPU: %s",
                     strerror(-ret));
        exit(1);
    }
#endif
}

void cpu_model_adopt(const Description *primary, bool changed)
{
    CPUState *cpu;

    CPU_FOREACH(cpu) {
        if (description_has_second_part(primary)) {
            changed |= cpu_adopt(cpu_env(cpu), primary);
        }
        if (changed && kvm_enabled()) {
            run_on_cpu(cpu, cpu_tell_kvm, RUN_ON_CPU_NULL);
        }
    }
}
