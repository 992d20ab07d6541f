/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * tenant ROUNDS: runs a real-mode VM that counts in a register and in memory,
 * and says whether the two agree.  With 0 it says when it runs, and goes on
 * until SIGTERM.
 */

#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/kvm.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>

#define PAGE 4096

/* A round ends when the count wraps. */
static const uint8_t code[] = {
    0x40,                   /* again: inc ax */
    0xff, 0x06, 0x00, 0x10, /* inc word [0x1000] */
    0x3b, 0x06, 0x00, 0x10, /* cmp ax, [0x1000] */
    0x75, 0x08,             /* jne differ */
    0x85, 0xc0,             /* test ax, ax */
    0x75, 0xf1,             /* jnz again */
    0xe6, 0x80,             /* out 0x80, al */
    0xeb, 0xed,             /* jmp again */
    0xf4,                   /* differ: hlt */
};

static volatile sig_atomic_t ended;

static void end(int number)
{
    ended = number;
}

static int call(int fd, unsigned long request, void *argument)
{
    int ret = ioctl(fd, request, argument);

    if (ret < 0) {
        err(1, "ioctl %#lx", request);
    }
    return ret;
}

static void *map(size_t size, int flags, int fd)
{
    void *start = mmap(NULL, size, PROT_READ | PROT_WRITE, flags, fd, 0);

    if (start == MAP_FAILED) {
        err(1, "mmap");
    }
    return start;
}

static int create_vcpu(void)
{
    int vm = call(open("/dev/kvm", O_RDWR), KVM_CREATE_VM, NULL);
    void *ram = map(2 * PAGE, MAP_PRIVATE | MAP_ANONYMOUS, -1);
    struct kvm_userspace_memory_region slot = {
        .memory_size = 2 * PAGE,
        .userspace_addr = (uintptr_t)memcpy(ram, code, sizeof(code)),
    };
    struct kvm_regs regs = { .rflags = 2 };
    struct kvm_sregs sregs;
    int vcpu = call(vm, KVM_CREATE_VCPU, NULL);

    call(vm, KVM_SET_USER_MEMORY_REGION, &slot);
    call(vcpu, KVM_GET_SREGS, &sregs);
    sregs.cs.base = sregs.cs.selector = 0;
    call(vcpu, KVM_SET_SREGS, &sregs);
    call(vcpu, KVM_SET_REGS, &regs);
    return vcpu;
}

int main(int argc, char **argv)
{
    long wanted = argc > 1 ? atol(argv[1]) : 0, rounds = 0;
    int vcpu = create_vcpu();
    struct kvm_run *run = map(PAGE, MAP_SHARED, vcpu);

    signal(SIGTERM, end);
    while (!rounds || (wanted ? rounds < wanted : !ended)) {
        if (ioctl(vcpu, KVM_RUN, NULL) < 0) {
            if (errno != EINTR) {
                err(1, "KVM_RUN");
            }
        } else if (run->exit_reason == KVM_EXIT_IO) {
            if (!rounds++ && !wanted) {
                puts("running");
                fflush(stdout);
            }
        } else {
            errx(1, "differ: exit reason %u", run->exit_reason);
        }
    }
    puts("agree");
    return 0;
}
