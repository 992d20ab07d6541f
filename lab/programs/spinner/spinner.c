/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * spinner SECONDS: for the nested host.  Its first CPU runs a KVM guest that
 * only an interrupt can stop, while its second restores FPU state all the time.
 * Prints how often the guest was entered.
 */

#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/kvm.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <time.h>
#include <unistd.h>

#define PAGE 4096
#define INTERRUPT_US 500

/* The top of the address space, with a jump to itself at the reset vector. */
static _Alignas(PAGE) uint8_t rom[PAGE] = { [PAGE - 16] = 0xeb, 0xfe };

static int check(int result, const char *what)
{
    if (result < 0) {
        err(1, "%s", what);
    }
    return result;
}

static void move_to(int cpu)
{
    cpu_set_t cpus;

    CPU_ZERO(&cpus);
    CPU_SET(cpu, &cpus);
    check(sched_setaffinity(0, sizeof(cpus), &cpus), "sched_setaffinity");
}

static void *restore_fpu(void *opaque)
{
    _Alignas(16) uint8_t state[512];

    move_to(1);
    __asm__ volatile("fxsave %0" : "=m"(state));
    for (;;) {
        __asm__ volatile("fxrstor %0" : : "m"(state));
    }
    return opaque;
}

static int create_vcpu(void)
{
    struct kvm_userspace_memory_region region = {
        .guest_phys_addr = (1ULL << 32) - PAGE,
        .memory_size = PAGE,
        .userspace_addr = (uintptr_t)rom,
    };
    int kvm = check(open("/dev/kvm", O_RDWR), "/dev/kvm");
    int vm = check(ioctl(kvm, KVM_CREATE_VM, 0), "KVM_CREATE_VM");

    check(ioctl(vm, KVM_SET_USER_MEMORY_REGION, &region), "memory region");
    return check(ioctl(vm, KVM_CREATE_VCPU, 0), "KVM_CREATE_VCPU");
}

static void interrupt(int number)
{
    (void)number;
}

int main(int argc, char **argv)
{
    unsigned long entries = 0;
    pthread_t thread;
    time_t end;
    int vcpu;

    if (argc != 2) {
        errx(2, "usage: spinner SECONDS");
    }
    vcpu = create_vcpu();
    if (pthread_create(&thread, NULL, restore_fpu, NULL)) {
        errx(1, "cannot start a thread");
    }
    move_to(0);
    signal(SIGALRM, interrupt);
    ualarm(INTERRUPT_US, INTERRUPT_US);
    for (end = time(NULL) + atoi(argv[1]); time(NULL) < end; entries++) {
        if (ioctl(vcpu, KVM_RUN, 0) == 0 || errno != EINTR) {
            errx(1, "the guest stopped by itself");
        }
    }
    printf("%lu\n", entries);
    return 0;
}
