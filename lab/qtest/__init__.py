# SPDX-License-Identifier: GPL-2.0-or-later
"""A VM without an operating system, in which the test plays the guest.

    with bare_guest(Serial("uart"), Nic("net")) as guest:
        speculation = guest.vm.begin(deadline=60)
        guest.ports["uart"].say("never seen")
        guest.step(60)

No vCPU runs, and no clock moves by itself. The drivers keep their state in the guest's RAM, so
a rollback takes them back too. Unlike a vCPU, they go on while the VM waits or is stopped.
"""
