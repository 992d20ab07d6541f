/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * What the patches in series/ connect.  All is called with the BQL.  In a VM
 * without the speculation object, no hook changes anything.
 */
#ifndef SPECULATION_HOOKS_H
#define SPECULATION_HOOKS_H

#include "qapi/qapi-types-run-state.h"

struct CharBackend;
struct InputEvent;
struct NetQueue;
struct Netdev;
struct VMStateField;

typedef void SpecPacketSent(NetClientState *sender, ssize_t len);

/* Refusals.  Each returns false and sets @errp to refuse. */
bool speculation_check_device(DeviceState *dev, Error **errp);
bool speculation_check_netdev(const char *type, Error **errp);
/* @action completes the sentence "Cannot ...". */
bool speculation_check_idle(const char *action, Error **errp);
/* The same, for what a VM cannot do while it is a primary or standby either. */
bool speculation_check_fixed(const char *action, Error **errp);
bool speculation_check_reset(Error **errp);
/* Also hands RAM, the dirty log and the images back to QEMU. */
bool speculation_prepare_migration(Error **errp);

/* The host is about to press a button of the guest, or to move its balloon. */
void speculation_prepare_host_request(void);

/* Returns true if it has made another backend in the place of @netdev. */
bool speculation_replace_netdev(const struct Netdev *netdev,
                                NetClientState *peer);

/* Whether tap does without vhost for good.  If so, closes the descriptor. */
bool speculation_replaces_vhost(const char *netdev, const char *vhostfd);
/* Whether vhost may serve the virtio NIC of @nc now. */
bool speculation_allows_vhost(NetClientState *nc);

/* QEMU exits.  The VM has stopped; disks and backends are still open. */
void speculation_shutdown(void);

/*
 * KVM is about to write-protect the pages of a slot that are set in
 * @to_protect.  Clears some.  @start is a ram_addr_t.  Needs no BQL.
 */
void speculation_spare_hot_pages(uint64_t start, uint64_t size,
                                 unsigned long *to_protect);

/* Whether the vCPUs must stay paused although the VM is running. */
bool speculation_vcpus_wait(void);

/* Whether the guest is held still for a checkpoint, although it "runs". */
bool speculation_is_paused(void);

/* Whether the present stop, reset or load is part of a rollback. */
bool speculation_is_restoring(void);

/* The guest reads a counter of time that soon wraps. */
typedef enum SpecCounter {
    SPEC_COUNTER_ACPI_PM,
    SPEC_COUNTER_HPET,
    SPEC_COUNTERS,
} SpecCounter;
void speculation_counter_read(SpecCounter counter);

/* @block has its host memory and is about to be listed. */
bool speculation_ram_add(RAMBlock *block, Error **errp);
void speculation_ram_remove(RAMBlock *block);
/* Returns true and sets @ret if it has dealt with the discard. */
bool speculation_ram_discard(RAMBlock *block, uint64_t start, size_t length,
                             int *ret);

/* The file that a checkpoint is saving to or loading from, else NULL. */
extern QEMUFile *speculation_state_file;
/* Each returns true if it has dealt with all @count elements. */
bool speculation_put_array(QEMUFile *f, const struct VMStateField *field,
                           void *elements, int count, int size);
bool speculation_get_array(QEMUFile *f, const struct VMStateField *field,
                           void *elements, int count, int size);
void speculation_note_subsection(const VMStateDescription *vmsd, void *opaque);

/* @nc is a queue of a NIC.  Attaching sets nc->gate. */
void speculation_net_attach(NetClientState *nc);
void speculation_net_detach(NetClientState *nc);
/* Returns as qemu_sendv_packet_async() does. */
ssize_t speculation_net_send(NetClientState *nc, unsigned flags,
                             const struct iovec *iov, int iovcnt,
                             SpecPacketSent *sent_cb);
/* Completes a send that the gate has delayed.  @nc may be any client. */
void speculation_net_complete(NetClientState *nc);
bool speculation_net_can_receive(NetClientState *nc);
void speculation_net_received(NetClientState *nc, const struct iovec *iov,
                              int iovcnt);

/* @be belongs to a device.  Attaching sets be->gate. */
bool speculation_char_attach(struct CharBackend *be, Error **errp);
void speculation_char_detach(struct CharBackend *be);
void speculation_char_wrap_handlers(struct CharBackend *be);
/* Tells the backend through the gate that the guest opens or closes it. */
void speculation_char_set_open(struct CharBackend *be, bool open);

/*
 * Each of the following returns true if it has taken its argument, and the
 * caller must do nothing more.
 */
bool speculation_char_hold(struct CharBackend *be, const uint8_t *buf, int len);
/* @event is NULL for the end of a group of events. */
bool speculation_input_event(QemuConsole *src, struct InputEvent *event);
/* @event is a QAPIEvent.  Any thread may call this without the BQL. */
bool speculation_hold_event(int event, QDict *message);
/* A vCPU may call this without the BQL. */
bool speculation_hold_shutdown(ShutdownCause cause);
bool speculation_hold_suspend(void);
bool speculation_hold_panic(GuestPanicInformation *info);
bool speculation_hold_watchdog(WatchdogAction action);
bool speculation_hold_eject(DeviceState *dev);
/* QMP's "cont", which is put off, or refused with @errp. */
bool speculation_hold_cont(Error **errp);

/* What the patches add to QEMU's own files. */

typedef void SaveVMSectionFunc(const char *name, uint32_t instance,
                               const VMStateDescription *vmsd, void *opaque,
                               void *data);
/* Visits the devices' sections in the order in which they must be loaded. */
void qemu_savevm_foreach_vmsd(SaveVMSectionFunc *func, void *data);

/* Whether requests wait in @blk for the end of a drained section. */
bool blk_has_queued_requests(BlockBackend *blk);

/* The part of qemu_sendv_packet_async() that comes after the gate. */
ssize_t qemu_net_forward(NetClientState *sender, const struct iovec *iov,
                         int iovcnt, SpecPacketSent *sent_cb);
void qemu_net_queue_prepend(struct NetQueue *queue, NetClientState *sender,
                            const uint8_t *buf, size_t size);

#endif
