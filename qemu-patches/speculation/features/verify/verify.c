/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * Cuts intervals, shows them to the controller, and follows its verdicts.
 *
 * A closed interval is sent, then checked, then passed, each in order.  The
 * controller may hold a checked one back until it has seen what follows.
 * Without a controller the intervals stay, and the next one is sent them all.
 *
 * Each message is a row of little-endian u64:
 *
 *   to the controller
 *     INTERVAL    id, the id of the interval before it, and that of the
 * interval before each checkpoint that is kept; with the view's descriptor
 *     UNDONE   id: it and all later intervals are gone
 *     ENDED    verification is off
 *   from it
 *     CHECKED  id
 *     PASS     id: it and all before it are clean
 *     FOUND    id, whether to pause: back to the last interval that has passed
 *     CUT      close the open interval now: a held one waits for what is in it
 *     FINISH   check what there is, then end
 */
#include "qemu/osdep.h"
#include "qapi/clone-visitor.h"
#include "qapi/error.h"
#include "qapi/qapi-builtin-visit.h"
#include "qapi/qapi-commands-speculation.h"
#include "qemu/error-report.h"
#include "qemu/main-loop.h"
#include "qemu/timer.h"
#include "system/runstate.h"
#include "speculation/base/blockers.h"
#include "speculation/base/clock.h"
#include "speculation/base/config.h"
#include "speculation/base/controller-link.h"
#include "speculation/base/wait.h"
#include "speculation/core/bytes.h"
#include "speculation/core/ram/page-pool.h"
#include "speculation/features/rules/policy.h"
#include "speculation/features/verify/intervals.h"
#include "speculation/features/verify/options.h"
#include "speculation/features/verify/verify.h"
#include "speculation/hooks.h"
#include "speculation/timeline/explicit.h"
#include "speculation/timeline/pacer.h"

/* Intervals that are checked and held back, at which the VM waits. */
#define MAX_HELD_INTERVALS 64
/* With more than this, output closes no interval: it would only wait in that.
 */
#define EASY_HELD_INTERVALS 8
/* A busy guest runs at least so many times as long as a cut takes. */
#define LEAST_RUN_PER_CUT 3
/* How often the size of the open interval is looked at. */
#define TICK_MS 20

enum {
    MESSAGE_INTERVAL = 1,
    MESSAGE_UNDONE = 2,
    MESSAGE_ENDED = 3,
    MESSAGE_CHECKED = 4,
    MESSAGE_PASS = 5,
    MESSAGE_FOUND = 6,
    MESSAGE_FINISH = 7,
    MESSAGE_CUT = 8,
};

static struct {
    bool on;
    ControllerLink *link;
    VerifyOptions options;

    /* Ids of intervals */
    uint64_t sent;
    uint64_t checked;
    uint64_t wanted;    /* output waits for it */
    uint64_t demanded;  /* the controller waits for it */
    uint64_t finish_at; /* nonzero: the end comes once it has passed */

    Pacer pacer;
    int64_t next_tick_ns;
    bool has_complained;

    uint64_t passed_intervals;
    uint64_t passed_bytes;
    uint64_t findings;
} verify;

static bool is_standby;
static QEMUBH *step_bh;
static QEMUTimer step_timer;

bool spec_verify_is_on(void)
{
    return verify.on;
}

static bool verify_check_off(const char *action, Error **errp)
{
    if (verify.on) {
        error_setg(errp,
                   "Cannot %s while the VM is verified. Interrupt 'specvm "
                   "verify' first, or run 'specvm unverify'",
                   action);
    }
    return !verify.on;
}

static void verify_hurry(uint64_t id)
{
    if (verify.on && id > verify.wanted) {
        verify.wanted = id;
        qemu_bh_schedule(step_bh);
    }
}

bool spec_verify_hurry_all(const char *action, Error **errp)
{
    if (verify.on && !verify.link) {
        error_setg(errp,
                   "Cannot %s while the VM waits for its verifiers. Run "
                   "'specvm verify' or 'specvm unverify' first",
                   action);
        return false;
    }
    verify_hurry(intervals_open_id());
    return true;
}

/* The number of closed intervals with an id above @after, and up to @last. */
static unsigned verify_count(uint64_t after, uint64_t last)
{
    unsigned count = 0;

    FOREACH_CLOSED_INTERVAL(interval) {
        count += interval->id > after && interval->id <= last;
    }
    return count;
}

static unsigned verify_unchecked(void)
{
    return verify_count(verify.checked, UINT64_MAX);
}

static bool verify_is_behind(void)
{
    return verify_unchecked() > verify.options.ahead ||
           intervals_closed_count() > verify.options.ahead + MAX_HELD_INTERVALS;
}

/* Follows every change of the intervals or the controller, at once. */
static void verify_update(void)
{
    bool is_needed = verify.on && !is_standby;
    bool waits =
        is_needed && verify.link &&
        (verify_is_behind() || verify.finish_at || !intervals_open_id());

    if (!waits && spec_wait_is_set(SPECULATION_WAIT_REASON_VERIFIER_BEHIND)) {
        pacer_restart(&verify.pacer);
    }
    spec_wait_set(SPECULATION_WAIT_REASON_VERIFIER_BEHIND, waits);
    spec_wait_set(SPECULATION_WAIT_REASON_VERIFIER_ABSENT,
                  verify.on && !verify.link);
    spec_policy_hold_from(intervals_oldest_id(), verify.options.exempt);
    qemu_bh_schedule(step_bh);
}

static void verify_send(uint16_t type, const GByteArray *payload, const int *fd)
{
    struct iovec iov = { payload->data, payload->len };

    if (verify.link) {
        controller_link_send(verify.link, type, &iov, 1, fd, fd != NULL);
    }
}

static void verify_send_interval(Interval *interval)
{
    g_autoptr(GByteArray) payload = g_byte_array_new();
    int fd = view_fd(interval->view);
    Speculation *each;

    bytes_append(payload, interval->id, 8);
    bytes_append(payload, interval->speculation->checkpoint->predecessor, 8);
    QTAILQ_FOREACH(each, &spec_open, next) {
        bytes_append(payload, each->checkpoint->predecessor, 8);
    }
    verify_send(MESSAGE_INTERVAL, payload, &fd);
    verify.sent = interval->id;
}

/* Others' speculations can close many intervals, and each takes a descriptor.
 */
static void verify_send_intervals(void)
{
    unsigned under_way = verify_count(verify.checked, verify.sent);

    FOREACH_CLOSED_INTERVAL(interval) {
        if (interval->id > verify.sent && under_way <= VERIFY_MAX_AHEAD) {
            verify_send_interval(interval);
            under_way++;
        }
    }
}

static bool verify_prepare(Error **errp)
{
    return !verify.on || intervals_prepare(errp);
}

static void verify_opened(uint64_t id)
{
    if (verify.on) {
        intervals_open(id);
        pacer_restart(&verify.pacer);
        verify_update();
    }
}

static void verify_rolled_back(const SpecRollback *rollback)
{
    if (verify.on) {
        g_autoptr(GByteArray) payload = g_byte_array_new();

        bytes_append(payload, rollback->id, 8);
        verify_send(MESSAGE_UNDONE, payload, NULL);
        verify_update();
    }
}

static void verify_turn_on(void)
{
    verify.on = true;
    spec_explicit_require_pass(true);
}

/* The link is gone afterwards.  No interval may be left that has not passed. */
static void verify_end(void)
{
    g_autoptr(GByteArray) nothing = g_byte_array_new();
    typeof(verify) old = verify;

    verify_send(MESSAGE_ENDED, nothing, NULL);
    verify = (typeof(verify)){};
    spec_explicit_require_pass(false);
    intervals_end();
    verify_update();
    spec_explicit_pass(UINT64_MAX);
    g_clear_pointer(&old.link, controller_link_free);
    verify_options_clear(&old.options);
}

/* Cutting */

static bool verify_is_finished(void)
{
    return verify.finish_at && intervals_open_id() > verify.finish_at &&
           !intervals_closed_count() && intervals_open_is_empty();
}

static bool verify_open_is_large(void)
{
    if (spec_now_ns() < verify.next_tick_ns) {
        return false;
    }
    verify.next_tick_ns = spec_now_ns() + TICK_MS * SCALE_MS;
    return intervals_open_bytes() +
               spec_ram()->count_uncollected() * POOL_PAGE_SIZE >=
           verify.options.epoch_size;
}

/* INT64_MAX if only a message or output can make a cut due. */
static int64_t verify_cut_time(void)
{
    int64_t period_ns = verify.options.interval_ns;
    bool is_awaited;

    if (verify.demanded && verify.demanded >= intervals_open_id()) {
        return 0;
    }
    if (is_standby || verify_is_behind()) {
        return INT64_MAX;
    }
    if (verify.finish_at) {
        return intervals_open_id() <= verify.finish_at ||
                       !intervals_closed_count()
                   ? 0
                   : INT64_MAX;
    }
    if (!intervals_open_id() || verify_open_is_large()) {
        return 0;
    }
    /* An interval that only queues behind another gains nothing by being early.
     */
    is_awaited = verify.wanted >= intervals_open_id() &&
                 verify_unchecked() < verify.options.workers &&
                 verify_count(0, verify.checked) <= EASY_HELD_INTERVALS;
    return MIN(verify.pacer.since_ns + period_ns,
               is_awaited ? pacer_awaited_ns(&verify.pacer, LEAST_RUN_PER_CUT)
                          : INT64_MAX);
}

/* If that fails, the open interval goes on, and holds all that it held. */
static bool verify_cut(void)
{
    int64_t start_ns = spec_now_ns();
    Error *error = NULL;

    if (!spec_explicit_cut(false, &error)) {
        if (!verify.has_complained) {
            warn_report("speculation: cannot close an interval: %s",
                        error_get_pretty(error));
        }
        verify.has_complained = true;
        error_free(error);
        return false;
    }
    verify.has_complained = false;
    pacer_add_cost(&verify.pacer, verify.pacer.since_ns - start_ns);
    return true;
}

static void verify_step(void *opaque)
{
    int64_t tick_ns = spec_now_ns() + TICK_MS * SCALE_MS, cut_ns;

    timer_del(&step_timer);
    if (!verify.link || spec_is_exiting) {
        return;
    }
    if (verify_is_finished()) {
        verify_end();
        return;
    }
    cut_ns = verify_cut_time();
    if (cut_ns > spec_now_ns()) {
        tick_ns = MIN(tick_ns, cut_ns);
    } else {
        verify_cut();
    }
    verify_send_intervals();
    timer_mod_ns(&step_timer, tick_ns);
}

/* The controller's messages */

static void verify_pass(uint64_t id)
{
    FOREACH_CLOSED_INTERVAL(interval) {
        if (interval->id <= id) {
            verify.passed_intervals++;
            verify.passed_bytes += view_size(interval->view);
        }
    }
    intervals_pass(id);
}

/* To where the oldest interval began.  There is one. */
static void verify_go_back(SpeculationInput input, SpeculationFailReason reason)
{
    spec_explicit_roll_back(spec_open_lookup(intervals_oldest_id()), input,
                            reason);
}

/* Another rollback may have undone the interval, and replayed its input. */
static void verify_reject(uint64_t id, bool pause)
{
    verify.findings++;
    if (pause && runstate_is_running()) {
        vm_stop(RUN_STATE_PAUSED);
    }
    if (verify_count(id - 1, id)) {
        verify_go_back(SPECULATION_INPUT_DROP, SPECULATION_FAIL_REASON_FINDING);
    }
}

static void verify_finish(void)
{
    if (is_standby) {
        verify_end();
    } else if (!verify.finish_at) {
        verify.finish_at = spec_open_last_id();
    }
}

static bool verify_message(void *opaque, uint16_t type, const uint8_t *payload,
                           size_t length)
{
    ByteReader reader = { .at = payload, .left = length };
    uint64_t id = type >= MESSAGE_FINISH ? 0 : bytes_get(&reader, 8);
    bool pause = type == MESSAGE_FOUND && bytes_get(&reader, 8);

    if (type < MESSAGE_CHECKED || type > MESSAGE_CUT || reader.overrun ||
        reader.left || id > verify.sent) {
        return false;
    }
    if (spec_is_exiting) {
        return true;
    }
    if (type == MESSAGE_FINISH) {
        verify_finish();
    } else if (type == MESSAGE_CUT) {
        verify.demanded = intervals_open_id();
    } else if (type == MESSAGE_FOUND) {
        verify_reject(id, pause);
    } else {
        /* If that interval has been undone, the verdict still covers older
         * ones.
         */
        verify.checked = MAX(verify.checked, id);
        if (type == MESSAGE_PASS) {
            verify_pass(id);
        }
    }
    verify_update();
    return true;
}

static void verify_closed(void *opaque)
{
    g_clear_pointer(&verify.link, controller_link_free);
    verify.sent = verify.checked = verify.finish_at = 0;
    warn_report("speculation: the verifiers' controller has gone. The VM waits "
                "for 'specvm verify' or 'specvm unverify'");
    verify_update();
}

/* Starting and ending */

void spec_verify_set_standby(bool standby)
{
    if (standby != is_standby) {
        is_standby = standby;
        verify_update();
    }
}

void spec_verify_inherit(void)
{
    verify_turn_on();
    verify_update();
}

bool spec_verify_prepare_run(Error **errp)
{
    return !verify.on || intervals_open_id() || spec_explicit_cut(false, errp);
}

static bool verify_check_start(Error **errp)
{
    if (verify.link) {
        error_setg(errp, "This VM has its verifiers already. Give them all to "
                         "one 'specvm verify', or end the other first");
        return false;
    }
    if (!spec_config->rollback) {
        error_setg(errp, "Cannot verify a VM with rollback=off. Start it "
                         "without that option");
    }
    return spec_config->rollback;
}

void qmp_speculation_verify(SpeculationVerifyOptions *options, Error **errp)
{
    static const ControllerLinkOps ops = {
        .message = verify_message,
        .closed = verify_closed,
    };
    bool needs_interval = !verify.on && !is_standby;
    ControllerLink *link;

    if (!spec_qmp_check_object(errp) || !verify_options_check(options, errp) ||
        !verify_check_start(errp) ||
        !(link = controller_link_open(options->fd, &ops, NULL, errp))) {
        return;
    }
    verify_turn_on();
    verify.link = link;
    verify_options_set(&verify.options, options);
    if (needs_interval && !spec_explicit_cut(true, errp)) {
        verify_end();
    }
    verify_update();
}

void qmp_speculation_unverify(bool has_input, SpeculationInput input,
                              Error **errp)
{
    if (!spec_qmp_check_object(errp)) {
        return;
    }
    if (!verify.on) {
        error_setg(errp, "This VM is not verified");
        return;
    }
    if (intervals_oldest_id()) {
        verify_go_back(has_input ? input : SPECULATION_INPUT_REPLAY,
                       SPECULATION_FAIL_REASON_REQUEST);
    }
    verify_end();
}

SpeculationVerificationInfo *spec_verify_query(void)
{
    SpeculationVerificationInfo *info;

    if (!verify.on) {
        return NULL;
    }
    info = g_new(SpeculationVerificationInfo, 1);
    *info = (SpeculationVerificationInfo){
        .controller = verify.link != NULL,
        .verifiers = QAPI_CLONE(strList, verify.options.verifiers),
        .exempt = QAPI_CLONE(strList, verify.options.exempt),
        .pending = intervals_closed_count(),
        .pending_bytes = intervals_bytes(),
        .passed = verify.passed_intervals,
        .passed_bytes = verify.passed_bytes,
        .findings = verify.findings,
    };
    return info;
}

/* Soon, so that no rollback leads back before a reset or a wake-up. */
static void verify_state_changed(void *opaque, bool running, RunState state)
{
    if (running && !speculation_is_restoring()) {
        verify_hurry(intervals_open_id());
    }
}

void spec_verify_init(void)
{
    static SpecParticipant participant = {
        .order = SPEC_ORDER_FEATURE,
        .prepare = verify_prepare,
        .opened = verify_opened,
        .awaited = verify_hurry,
        .rolled_back = verify_rolled_back,
    };

    intervals_init();
    spec_participant_add(&participant);
    spec_blocker_add(SPEC_ACTION_INTERFERE, verify_check_off);
    spec_blocker_add(SPEC_ACTION_RESHAPE, verify_check_off);
    qemu_add_vm_change_state_handler(verify_state_changed, NULL);
    step_bh = aio_bh_new(iohandler_get_aio_context(), verify_step, NULL);
    spec_timer_init(&step_timer, SCALE_NS, verify_step, NULL);
}
