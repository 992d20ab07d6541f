/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Work on many vCPUs at once, under KVM.  Main loop only. */
#ifndef SPECULATION_STATE_X86_VCPUS_H
#define SPECULATION_STATE_X86_VCPUS_H

/* Runs on the thread of @cpu, without the BQL. */
typedef void SpecVcpuJob(CPUState *cpu, void *opaque);

/* How many vCPUs the host has cores for. */
int spec_vcpus_side_by_side(void);

/* Gives @job to the first @count vCPUs, and waits without the BQL. */
void spec_vcpus_run(int count, SpecVcpuJob *job, void *opaque);

/* A quicker cpu_synchronize_all_states(), for a pause. */
void spec_vcpus_read(void);

/* Nothing has changed what that has just read, so KVM need not get it back. */
void spec_vcpus_leave_unchanged(void);

#endif
