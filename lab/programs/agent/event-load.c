/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Loads that keep an exception or an SMI in flight on a vCPU. */

#include "agent.h"

#include <signal.h>
#include <stdatomic.h>
#include <sys/io.h>
#include <ucontext.h>
#include <unistd.h>

#define UNUSED_PORT 0x80
#define SMI_PORT 0xb2
#define UNKNOWN_SMI_COMMAND 0x10

/* In the error code of a page fault. */
#define FAULT_IS_WRITE 2

static atomic_bool running;
static atomic_long wrong_faults;

/* Both instructions of events_fault() are one byte long. */
static void skip_instruction(int number, siginfo_t *info, void *context)
{
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    bool writes = *(uint8_t *)registers[REG_RIP] == 0x6c; /* insb */

    (void)number;
    wrong_faults += writes != !!(registers[REG_ERR] & FAULT_IS_WRITE) ||
                    info->si_addr != (void *)PAGE;
    registers[REG_RIP]++;
}

/* KVM emulates string I/O, so it is KVM that raises these page faults. */
static void events_fault(void)
{
    __asm__ volatile("insb; outsb"
                     :
                     : "d"(UNUSED_PORT), "D"(PAGE), "S"(PAGE)
                     : "memory");
}

static void events_enter_smm(void)
{
    outb(UNKNOWN_SMI_COMMAND, SMI_PORT);
}

static int events_repeat(void (*event)(void), FILE *out)
{
    if (ioperm(UNUSED_PORT, SMI_PORT - UNUSED_PORT + 1, 1) < 0) {
        return complain(out, "ioperm");
    }
    for (running = true; running;) {
        event();
    }
    return 0;
}

/* fault-load: takes page faults until "events-stop"; prints the wrong ones. */
static int events_fault_load(char **args, FILE *out)
{
    struct sigaction old,
        action = { .sa_sigaction = skip_instruction, .sa_flags = SA_SIGINFO };
    int status;

    (void)args;
    sigaction(SIGSEGV, &action, &old);
    status = events_repeat(events_fault, out);
    sigaction(SIGSEGV, &old, NULL);
    fprintf(out, "%ld\n", (long)wrong_faults);
    return status;
}
VERB("fault-load", 0, events_fault_load)

/* smi-load: enters SMM again and again, until "events-stop". */
static int events_smi_load(char **args, FILE *out)
{
    (void)args;
    return events_repeat(events_enter_smm, out);
}
VERB("smi-load", 0, events_smi_load)

/* events-stop: ends either load, once it has begun. */
static int events_stop(char **args, FILE *out)
{
    (void)args;
    (void)out;
    while (!atomic_exchange(&running, false)) {
        usleep(1000);
    }
    return 0;
}
VERB("events-stop", 0, events_stop)
