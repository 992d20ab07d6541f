/* SPDX-License-Identifier: GPL-2.0-or-later */
/* What a rollback or takeover needs of x86 vCPUs, mostly under KVM. */
#ifndef SPECULATION_STATE_X86_X86_H
#define SPECULATION_STATE_X86_X86_H

/*
 * A vCPU that has not run since it was last read would not be read again,
 * although its APIC may have taken interrupts.  The vCPUs are paused.
 */
void spec_x86_forget_last_reading(void);

/*
 * Whether pages of guest RAM may be exchanged for others with the same
 * contents.  Not while a vCPU runs a VM of its own on Intel: the CPU then holds
 * that VM's APIC pages by their host addresses.  The vCPUs are paused.
 */
bool spec_x86_check_remap(Error **errp);

/* Whether no vCPU has anything to do just now.  They need not be paused. */
bool spec_x86_is_idle(void);

/* Reads the vCPUs, which a rollback is about to reset and load. */
void spec_x86_before_reset(void);

/* Whether a vCPU under TCG has yet to take an interrupt. */
bool spec_x86_has_pending_interrupt(void);

/*
 * Whether the guest has run VMs of its own under KVM.  Then a vCPU is fit for a
 * load only once KVM has been given all of its reset state: KVM overwrites new
 * registers as it leaves such a VM.  The registers must be synchronized.
 */
bool spec_x86_has_run_vms(void);

/*
 * The vCPUs' state has been loaded but not yet handed to KVM, and the guest
 * has run for @elapsed_ns since it was saved.
 */
void spec_x86_loaded(int64_t elapsed_ns);

/* Sets kvmclock.  The vCPUs are paused. */
void spec_x86_set_clock(uint64_t ns);

/* Has the guest's lockup and stall detectors excuse a jump of the clock. */
void spec_x86_tell_stopped(void);

#endif
