/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * For QEMU's NVMe controller, after its own header.  Call with the BQL.  Unlike
 * other hooks these work without the speculation object too, so that a saved VM
 * can move between a QEMU that has one and a QEMU that has none.
 */
#ifndef SPECULATION_NVME_HOOKS_H
#define SPECULATION_NVME_HOOKS_H

extern const VMStateDescription speculation_nvme_vmstate;

/*
 * Whether the controller must leave its queues alone, since its state may be
 * saved or loaded now.  If so, all of them are looked at again later.
 */
bool speculation_nvme_defer(NvmeCtrl *n);

/* As blk_flush(), but the BQL is not held until stalled storage comes back. */
void speculation_nvme_flush(BlockBackend *blk);

/* The same for blk_aio_cancel(), but it ends only one step of the request. */
void speculation_nvme_cancel(NvmeCtrl *n, BlockAIOCB *request);

/* What the patch makes public. */

void nvme_ctrl_reset(NvmeCtrl *n, NvmeResetType rst);
void nvme_init_sq(NvmeSQueue *sq, NvmeCtrl *n, uint64_t dma_addr, uint16_t sqid,
                  uint16_t cqid, uint16_t size);
void nvme_init_cq(NvmeCQueue *cq, NvmeCtrl *n, uint64_t dma_addr, uint16_t cqid,
                  uint16_t vector, uint16_t size, uint16_t irq_enabled);

#endif
