/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The saved state of NVMe controllers, which QEMU lacks.
 *
 * In a pause or a stopped VM a controller neither fetches commands nor posts
 * completions.  After a drain, each command that it has taken is therefore an
 * asynchronous event request, or is done and waits for its completion queue.
 *
 * A load must accept all that a guest can bring about, since a rollback cannot
 * be refused.  With shadow doorbells that is any head or tail at all.
 */
#include "qemu/osdep.h"
#include "block/block.h"
#include "hw/nvme/nvme.h"
#include "hw/nvme/dif.h"
#include "hw/pci/msix.h"
#include "migration/qemu-file-types.h"
#include "migration/vmstate.h"
#include "qemu/error-report.h"
#include "system/block-backend.h"
#include "system/runstate.h"
#include "speculation/base/participants.h"
#include "speculation/disk-hooks.h"
#include "speculation/hooks.h"
#include "speculation/nvme-hooks.h"
#include "speculation/state/devices/nvme.h"

#define FOREACH_NAMESPACE(ns, n)                         \
    for (int id_ = 1; id_ <= NVME_MAX_NAMESPACES; id_++) \
        if (((ns) = (n)->subsys->namespaces[id_]))

/* Options */

#define UNSAVED(what, fix) "has " what ", which cannot be rolled back. " fix

static const char *controller_objection(NvmeCtrl *n)
{
    if (n->params.cmb_size_mb) {
        return UNSAVED("a controller memory buffer", "Remove cmb_size_mb");
    }
    if (n->pmr.dev) {
        return UNSAVED("a persistent memory region", "Remove pmrdev");
    }
    if (n->params.sriov_max_vfs) {
        return UNSAVED("SR-IOV", "Remove sriov_max_vfs");
    }
    if (PCI_DEVICE(n)->spdm_port) {
        return UNSAVED("an SPDM server", "Remove spdm_port");
    }
    if (n->params.ioeventfd) {
        return UNSAVED("doorbells in the kernel", "Use ioeventfd=off");
    }
    /* Without that option, a controller makes its own as it is realized. */
    if (DEVICE(n)->realized ? n->id_ctrl.cmic & NVME_CMIC_MULTI_CTRL
                            : n->subsys != NULL) {
        return UNSAVED("a shared subsystem", "Remove subsys");
    }
    return NULL;
}

static const char *namespace_objection(NvmeNamespace *ns)
{
    return ns->params.zoned ? UNSAVED("zones", "Use zoned=off") : NULL;
}

const char *spec_nvme_objection(DeviceState *dev)
{
    if (object_dynamic_cast(OBJECT(dev), TYPE_NVME)) {
        return controller_objection(NVME(dev));
    }
    if (object_dynamic_cast(OBJECT(dev), TYPE_NVME_NS)) {
        return namespace_objection(NVME_NS(dev));
    }
    if (object_dynamic_cast(OBJECT(dev), TYPE_NVME_SUBSYS) &&
        NVME_SUBSYS(dev)->params.fdp.enabled) {
        return UNSAVED("flexible data placement", "Use fdp=off");
    }
    return NULL;
}

/* Standing still */

static GSList *deferred; /* of NvmeCtrl, each with a reference */

static void nvme_resume_all(void)
{
    while (deferred) {
        NvmeCtrl *n = deferred->data;

        deferred = g_slist_delete_link(deferred, deferred);
        for (int i = 0; DEVICE(n)->realized && i <= n->conf_ioqpairs; i++) {
            if (n->sq[i]) {
                qemu_bh_schedule(n->sq[i]->bh);
            }
            /* With nothing to post, it would repeat its interrupt. */
            if (n->cq[i] && !QTAILQ_EMPTY(&n->cq[i]->req_list)) {
                qemu_bh_schedule(n->cq[i]->bh);
            }
        }
        object_unref(n);
    }
}

static void nvme_run_state_changed(void *opaque, bool running, RunState state)
{
    if (running) {
        nvme_resume_all();
    }
}

static void nvme_resume_later(NvmeCtrl *n)
{
    static SpecParticipant participant = {
        .order = SPEC_ORDER_STATE,
        .resuming = nvme_resume_all,
    };
    static VMChangeStateEntry *handler;

    if (!handler) {
        spec_participant_add(&participant);
        handler =
            qemu_add_vm_change_state_handler(nvme_run_state_changed, NULL);
    }
    if (!g_slist_find(deferred, n)) {
        deferred = g_slist_prepend(deferred, object_ref(n));
    }
}

bool speculation_nvme_defer(NvmeCtrl *n)
{
    if (runstate_is_running() && !speculation_is_paused()) {
        return false;
    }
    nvme_resume_later(n);
    return true;
}

void speculation_nvme_flush(BlockBackend *blk)
{
    BlockDriverState *bs = blk_bs(blk);

    if (!bs || spec_disk_image_of(bs) == bs) {
        blk_flush(blk);
        return;
    }
    /* A drained filter completes it early, and holds output instead. */
    bdrv_drained_begin(bs);
    bdrv_flush(bs);
    bdrv_drained_end(bs);
}

void speculation_nvme_cancel(NvmeCtrl *n, BlockAIOCB *request)
{
    NvmeNamespace *ns;

    blk_aio_cancel_async(request);
    FOREACH_NAMESPACE(ns, n)
    {
        nvme_ns_drain(ns);
    }
}

/* Queues.  Each list is of entries that follow a byte of 1, and ends in a 0. */

static bool list_has_more(QEMUFile *f)
{
    return qemu_get_byte(f) && !qemu_file_get_error(f);
}

static void request_put(QEMUFile *f, NvmeRequest *req)
{
    qemu_put_byte(f, true);
    qemu_put_be16(f, req->sq->sqid);
    qemu_put_be16(f, req->status);
    qemu_put_buffer(f, (uint8_t *)&req->cqe, sizeof(req->cqe));
}

/* Takes it from its queue's free ones.  NULL if it cannot be one of @cq's. */
static NvmeRequest *request_get(QEMUFile *f, NvmeCQueue *cq)
{
    NvmeCtrl *n = cq->ctrl;
    uint16_t sqid = qemu_get_be16(f);
    NvmeSQueue *sq = sqid <= n->conf_ioqpairs ? n->sq[sqid] : NULL;
    NvmeRequest *req = sq ? QTAILQ_FIRST(&sq->req_list) : NULL;

    if (!req || sq->cqid != cq->cqid) {
        return NULL;
    }
    QTAILQ_REMOVE(&sq->req_list, req, entry);
    req->status = qemu_get_be16(f);
    qemu_get_buffer(f, (uint8_t *)&req->cqe, sizeof(req->cqe));
    return req;
}

static void cq_put(QEMUFile *f, NvmeCQueue *cq)
{
    qemu_put_byte(f, true);
    qemu_put_be16(f, cq->cqid);
    qemu_put_be64(f, cq->dma_addr);
    qemu_put_be16(f, cq->size);
    qemu_put_be16(f, cq->vector);
    qemu_put_be16(f, cq->irq_enabled);
    qemu_put_be32(f, cq->head);
    qemu_put_be32(f, cq->tail);
    qemu_put_byte(f, cq->phase);
}

/* The largest queue that mqes can allow has a size that wraps. */
static bool queue_is_possible(NvmeCtrl *n, uint16_t id, uint16_t size)
{
    return n->page_bits && id <= n->conf_ioqpairs &&
           (size || n->params.mqes == UINT16_MAX);
}

static bool cq_get(QEMUFile *f, NvmeCtrl *n)
{
    uint16_t id = qemu_get_be16(f);
    uint64_t address = qemu_get_be64(f);
    uint16_t size = qemu_get_be16(f);
    uint16_t vector = qemu_get_be16(f);
    uint16_t irq_enabled = qemu_get_be16(f);
    NvmeCQueue *cq;

    if (!queue_is_possible(n, id, size) || n->cq[id] ||
        vector >= n->conf_msix_qsize) {
        return false;
    }
    cq = id ? g_new0(NvmeCQueue, 1) : &n->admin_cq;
    nvme_init_cq(cq, n, address, id, vector, size, irq_enabled);
    cq->head = qemu_get_be32(f);
    cq->tail = qemu_get_be32(f);
    cq->phase = qemu_get_byte(f) & 1;
    return true;
}

static void sq_put(QEMUFile *f, NvmeSQueue *sq)
{
    qemu_put_byte(f, true);
    qemu_put_be16(f, sq->sqid);
    qemu_put_be64(f, sq->dma_addr);
    qemu_put_be16(f, sq->size);
    qemu_put_be16(f, sq->cqid);
    qemu_put_be32(f, sq->head);
    qemu_put_be32(f, sq->tail);
}

static bool sq_get(QEMUFile *f, NvmeCtrl *n)
{
    uint16_t id = qemu_get_be16(f);
    uint64_t address = qemu_get_be64(f);
    uint16_t size = qemu_get_be16(f);
    uint16_t cqid = qemu_get_be16(f);
    NvmeSQueue *sq;

    if (!queue_is_possible(n, id, size) || n->sq[id] || !id != !cqid ||
        cqid > n->conf_ioqpairs || !n->cq[cqid]) {
        return false;
    }
    sq = id ? g_new0(NvmeSQueue, 1) : &n->admin_sq;
    nvme_init_sq(sq, n, address, id, cqid, size);
    sq->head = qemu_get_be32(f);
    sq->tail = qemu_get_be32(f);
    return true;
}

static void events_put(QEMUFile *f, NvmeCtrl *n)
{
    NvmeAsyncEvent *event;

    for (int i = 0; i < n->outstanding_aers; i++) {
        request_put(f, n->aer_reqs[i]);
    }
    qemu_put_byte(f, false);
    QTAILQ_FOREACH(event, &n->aer_queue, entry) {
        qemu_put_byte(f, true);
        qemu_put_byte(f, event->result.event_type);
        qemu_put_byte(f, event->result.event_info);
        qemu_put_byte(f, event->result.log_page);
    }
    qemu_put_byte(f, false);
}

static bool events_get(QEMUFile *f, NvmeCtrl *n)
{
    while (list_has_more(f)) {
        NvmeRequest *req = n->cq[0] ? request_get(f, n->cq[0]) : NULL;

        if (!req || n->outstanding_aers > n->params.aerl) {
            return false;
        }
        QTAILQ_INSERT_TAIL(&req->sq->out_req_list, req, entry);
        n->aer_reqs[n->outstanding_aers++] = req;
    }
    while (list_has_more(f)) {
        NvmeAsyncEvent *event;

        if (n->aer_queued == n->params.aer_max_queued) {
            return false;
        }
        event = g_new0(NvmeAsyncEvent, 1);
        event->result.event_type = qemu_get_byte(f) % BITS_PER_BYTE;
        event->result.event_info = qemu_get_byte(f);
        event->result.log_page = qemu_get_byte(f);
        QTAILQ_INSERT_TAIL(&n->aer_queue, event, entry);
        n->aer_queued++;
    }
    return true;
}

static int queues_put(QEMUFile *f, void *opaque, size_t size,
                      const VMStateField *field, JSONWriter *vmdesc)
{
    NvmeCtrl *n = opaque;
    NvmeRequest *req;

    for (int i = 0; i <= n->conf_ioqpairs; i++) {
        if (n->cq[i]) {
            cq_put(f, n->cq[i]);
        }
    }
    qemu_put_byte(f, false);
    for (int i = 0; i <= n->conf_ioqpairs; i++) {
        if (n->sq[i]) {
            sq_put(f, n->sq[i]);
        }
    }
    qemu_put_byte(f, false);
    for (int i = 0; i <= n->conf_ioqpairs; i++) {
        if (n->cq[i]) {
            QTAILQ_FOREACH(req, &n->cq[i]->req_list, entry) {
                request_put(f, req);
            }
            qemu_put_byte(f, false);
        }
    }
    events_put(f, n);
    return 0;
}

static int queues_get(QEMUFile *f, void *opaque, size_t size,
                      const VMStateField *field)
{
    NvmeCtrl *n = opaque;

    while (list_has_more(f)) {
        if (!cq_get(f, n)) {
            return -EINVAL;
        }
    }
    while (list_has_more(f)) {
        if (!sq_get(f, n)) {
            return -EINVAL;
        }
    }
    for (int i = 0; i <= n->conf_ioqpairs; i++) {
        while (n->cq[i] && list_has_more(f)) {
            NvmeRequest *req = request_get(f, n->cq[i]);

            if (!req) {
                return -EINVAL;
            }
            QTAILQ_INSERT_TAIL(&n->cq[i]->req_list, req, entry);
        }
    }
    return events_get(f, n) ? 0 : -EINVAL;
}

/* Namespaces */

static const enum BlockAcctType counted[] = { BLOCK_ACCT_READ,
                                              BLOCK_ACCT_WRITE };

static int namespaces_put(QEMUFile *f, void *opaque, size_t size,
                          const VMStateField *field, JSONWriter *vmdesc)
{
    NvmeCtrl *n = opaque;
    NvmeNamespace *ns;

    FOREACH_NAMESPACE(ns, n)
    {
        BlockAcctStats *stats = blk_get_stats(ns->blkconf.blk);

        qemu_put_be16(f, nvme_nsid(ns));
        qemu_put_byte(f, ns->id_ns.flbas);
        qemu_put_byte(f, ns->id_ns.dps);
        qemu_put_byte(f, ns->attached != 0);
        qemu_put_byte(f, test_bit(nvme_nsid(ns), n->changed_nsids));
        qemu_put_byte(f, blk_enable_write_cache(ns->blkconf.blk));
        qemu_put_be16(f, ns->status);
        qemu_put_be32(f, ns->features.err_rec);
        for (int i = 0; i < ARRAY_SIZE(counted); i++) {
            qemu_put_be64(f, stats->nr_bytes[counted[i]] + ns->bias[i].bytes);
            qemu_put_be64(f, stats->nr_ops[counted[i]] + ns->bias[i].ops);
        }
    }
    return 0;
}

/* The guest may have formatted it. */
static bool namespace_get_format(QEMUFile *f, NvmeNamespace *ns)
{
    uint8_t flbas = qemu_get_byte(f);
    uint8_t dps = qemu_get_byte(f);
    unsigned format = NVME_ID_NS_FLBAS_INDEX(flbas);
    unsigned protection = NVME_ID_NS_DPS_TYPE(dps);

    if (flbas == ns->id_ns.flbas && dps == ns->id_ns.dps) {
        return true;
    }
    if (format >= ns->nlbaf || protection > NVME_ID_NS_DPS_TYPE_3 ||
        (protection && ns->id_ns.lbaf[format].ms < nvme_pi_tuple_size(ns))) {
        return false;
    }
    ns->id_ns.flbas = flbas;
    ns->id_ns.dps = dps;
    nvme_ns_init_format(ns);
    return true;
}

static int namespaces_get(QEMUFile *f, void *opaque, size_t size,
                          const VMStateField *field)
{
    NvmeCtrl *n = opaque;
    NvmeNamespace *ns;

    bitmap_zero(n->changed_nsids, NVME_CHANGED_NSID_SIZE);
    FOREACH_NAMESPACE(ns, n)
    {
        BlockAcctStats *stats = blk_get_stats(ns->blkconf.blk);

        if (qemu_get_be16(f) != nvme_nsid(ns) || !namespace_get_format(f, ns)) {
            return -EINVAL;
        }
        ns->attached = qemu_get_byte(f) != 0;
        n->namespaces[nvme_nsid(ns)] = ns->attached ? ns : NULL;
        if (qemu_get_byte(f)) {
            set_bit(nvme_nsid(ns), n->changed_nsids);
        }
        blk_set_enable_write_cache(ns->blkconf.blk, qemu_get_byte(f));
        ns->status = qemu_get_be16(f);
        ns->features.err_rec = qemu_get_be32(f);
        for (int i = 0; i < ARRAY_SIZE(counted); i++) {
            ns->bias[i].bytes = qemu_get_be64(f) - stats->nr_bytes[counted[i]];
            ns->bias[i].ops = qemu_get_be64(f) - stats->nr_ops[counted[i]];
        }
    }
    return 0;
}

/* The controller */

static bool nvme_has_commands_running(NvmeCtrl *n)
{
    size_t taken = 0;
    NvmeRequest *req;

    for (int i = 0; i <= n->conf_ioqpairs; i++) {
        if (n->sq[i]) {
            QTAILQ_FOREACH(req, &n->sq[i]->out_req_list, entry) {
                taken++;
            }
        }
    }
    return taken != n->outstanding_aers;
}

/* Only a VM without the speculation object can have an option that is amiss. */
static int nvme_check_options(NvmeCtrl *n)
{
    const char *objection = controller_objection(n);
    NvmeNamespace *ns;

    FOREACH_NAMESPACE(ns, n)
    {
        objection = objection ?: namespace_objection(ns);
    }
    if (objection) {
        error_report("nvme: the controller %s", objection);
        return -ENOTSUP;
    }
    return 0;
}

static int nvme_pre_save(void *opaque)
{
    return nvme_has_commands_running(opaque) ? -EBUSY
                                             : nvme_check_options(opaque);
}

static int nvme_pre_load(void *opaque)
{
    nvme_ctrl_reset(opaque, NVME_RESET_FUNCTION);
    return nvme_check_options(opaque);
}

/* It is 0 until the guest first enables the controller. */
static bool nvme_page_size_is_valid(void *opaque, int version_id)
{
    NvmeCtrl *n = opaque;

    return !n->page_bits ||
           (n->page_bits >= 12 &&
            n->page_bits <= 12 + NVME_CAP_MPSMAX(ldq_le_p(&n->bar.cap)));
}

static int nvme_post_load(void *opaque, int version_id)
{
    NvmeCtrl *n = opaque;

    n->page_size = n->page_bits ? 1 << n->page_bits : 0;
    n->max_prp_ents = n->page_size / sizeof(uint64_t);
    nvme_resume_later(n);
    return 0;
}

static const VMStateInfo queues_info = { "queues", queues_get, queues_put };
static const VMStateInfo namespaces_info = { "namespaces", namespaces_get,
                                             namespaces_put };

/* The registers that the guest can change, without a CMB or PMR. */
#define REGISTER_BYTES (NVME_REG_CMBLOC - NVME_REG_INTMS)

const VMStateDescription speculation_nvme_vmstate = {
    .name = "nvme",
    .version_id = 1,
    .minimum_version_id = 1,
    .pre_save = nvme_pre_save,
    .pre_load = nvme_pre_load,
    .post_load = nvme_post_load,
    .fields =
        (const VMStateField[]){
            VMSTATE_PCI_DEVICE(parent_obj, NvmeCtrl),
            VMSTATE_MSIX(parent_obj, NvmeCtrl),
            VMSTATE_BUFFER_UNSAFE(bar.intms, NvmeCtrl, 0, REGISTER_BYTES),
            VMSTATE_UINT16(page_bits, NvmeCtrl),
            VMSTATE_VALIDATE("page size", nvme_page_size_is_valid),
            VMSTATE_BOOL(qs_created, NvmeCtrl),
            VMSTATE_UINT32(irq_status, NvmeCtrl),
            VMSTATE_INT32(cq_pending, NvmeCtrl),
            VMSTATE_UINT64(host_timestamp, NvmeCtrl),
            VMSTATE_UINT64(timestamp_set_qemu_clock_ms, NvmeCtrl),
            VMSTATE_UINT64(starttime_ms, NvmeCtrl),
            VMSTATE_UINT8(smart_critical_warning, NvmeCtrl),
            VMSTATE_UINT8(aer_mask, NvmeCtrl),
            VMSTATE_UINT32(dmrsl, NvmeCtrl),
            VMSTATE_UINT16(features.temp_thresh_hi, NvmeCtrl),
            VMSTATE_UINT16(features.temp_thresh_low, NvmeCtrl),
            VMSTATE_UINT32(features.async_config, NvmeCtrl),
            VMSTATE_BUFFER_UNSAFE(features.hbs, NvmeCtrl, 0,
                                  sizeof(NvmeHostBehaviorSupport)),
            VMSTATE_UINT32(dn, NvmeCtrl),
            VMSTATE_UINT32(atomic.atomic_max_write_size, NvmeCtrl),
            VMSTATE_BOOL(atomic.atomic_writes, NvmeCtrl),
            /* The queues find their shadow doorbells by these. */
            VMSTATE_BOOL(dbbuf_enabled, NvmeCtrl),
            VMSTATE_UINT64(dbbuf_dbs, NvmeCtrl),
            VMSTATE_UINT64(dbbuf_eis, NvmeCtrl),
            { .name = "queues", .info = &queues_info, .flags = VMS_SINGLE },
            { .name = "namespaces",
              .info = &namespaces_info,
              .flags = VMS_SINGLE },
            VMSTATE_END_OF_LIST(),
        },
};
