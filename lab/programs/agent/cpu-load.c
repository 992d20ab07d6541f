/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Loads that depend on a vCPU's timer and vector registers, and on hot pages.
 */

#include "agent.h"

#include <emmintrin.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

#define MAX_CPUS 16

static atomic_ulong wakeups[MAX_CPUS];
static int sleepers;

static void *sleep_on(void *opaque)
{
    int cpu = (intptr_t)opaque;
    cpu_set_t cpus;

    CPU_ZERO(&cpus);
    CPU_SET(cpu, &cpus);
    if (sched_setaffinity(0, sizeof(cpus), &cpus) == 0) {
        while (usleep(100 * 1000) == 0) {
            wakeups[cpu]++;
        }
    }
    return NULL;
}

/* sleepers: starts a sleep loop on each CPU, once; prints their wake-ups. */
static int cpu_sleepers(char **args, FILE *out)
{
    (void)args;
    while (sleepers < MAX_CPUS && sleepers < sysconf(_SC_NPROCESSORS_ONLN)) {
        spawn(sleep_on, (void *)(intptr_t)sleepers++);
    }
    for (int cpu = 0; cpu < sleepers; cpu++) {
        fprintf(out, "%lu\n", wakeups[cpu]);
    }
    return 0;
}
VERB("sleepers", 0, cpu_sleepers)

static atomic_ulong spins;
static atomic_bool spinning;

/*
 * spin [PAGES]: counts in a vector register and in that many pages, until
 * "spin-stop".  Fails if they ever disagree.
 */
static int cpu_spin(char **args, FILE *out)
{
    size_t count = args[0] ? atol(args[0]) : 1;
    volatile uint64_t (*pages)[PAGE / sizeof(uint64_t)] = calloc(count, PAGE);
    __m128i counter = _mm_setzero_si128();
    bool agree = true;

    if (!pages) {
        return complain(out, "calloc");
    }
    for (spinning = true; spinning && agree; spins++) {
        counter = _mm_add_epi64(counter, _mm_set1_epi64x(1));
        /* Keeps the compiler from counting elsewhere. */
        __asm__ volatile("" : "+x"(counter));
        for (size_t i = 0; i < count; i++) {
            agree &= ++pages[i][0] == (uint64_t)_mm_cvtsi128_si64(counter);
        }
    }
    free((void *)pages);
    fprintf(out, "%s\n", agree ? "agree" : "registers and memory disagree");
    return !agree;
}
VERB("spin", 0, cpu_spin)

/* spin-on: returns once "spin" has made another whole pass. */
static int cpu_spin_on(char **args, FILE *out)
{
    unsigned long enough = spins + 2;

    (void)args;
    (void)out;
    while (spins < enough) {
        usleep(1000);
    }
    return 0;
}
VERB("spin-on", 0, cpu_spin_on)

static int cpu_spin_stop(char **args, FILE *out)
{
    (void)args;
    (void)out;
    spinning = false;
    return 0;
}
VERB("spin-stop", 0, cpu_spin_stop)
