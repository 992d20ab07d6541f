/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The standby's side of replication: it listens, and takes over.
 *
 * It has at most one link.  A connection that has not been accepted yet gives
 * way to a newer one, so a stray client cannot keep the primary out.  Once
 * there is a whole epoch, nobody gets to overwrite it.  With async, its primary
 * may come back at any time, even before we have missed it.
 */
#include "qemu/osdep.h"
#include "block/block-global-state.h"
#include "io/net-listener.h"
#include "migration/migration.h"
#include "qapi/clone-visitor.h"
#include "qapi/error.h"
#include "qapi/qapi-builtin-visit.h"
#include "qemu/coroutine.h"
#include "qemu/error-report.h"
#include "qemu/main-loop.h"
#include "qemu/timer.h"
#include "system/runstate.h"
#include "speculation/base/clock.h"
#include "speculation/features/replica/contents/addresses.h"
#include "speculation/features/replica/contents/machine-state.h"
#include "speculation/features/replica/link/transport.h"
#include "speculation/features/replica/session/baseline.h"
#include "speculation/features/replica/session/pair-file.h"
#include "speculation/features/replica/session/resume.h"
#include "speculation/features/replica/standby/receiver.h"
#include "speculation/features/replica/standby/standby.h"
#include "speculation/features/replica/standby/target.h"
#include "speculation/state/disk/stream.h"

/* How long a goodbye may be on its way. */
#define GOODBYE_DELAY_MS 2000
/* How long a takeover waits for the primary's consent. */
#define CONSENT_DELAY_MS 3000

static struct {
    QIONetListener *listener;
    QCryptoTLSCreds *creds;
    char *authz;
    strList *addresses;
    Transport *transport;
    Link *link;
    bool closing;             /* that link */
    Link *refusal;            /* tells a second primary why not */
    uint64_t request;         /* for consent, while a takeover is under way */
    uint64_t earlier_traffic; /* of this session's links */
    bool unusable;            /* a load of the devices has failed half way */
} standby;

static QEMUBH *step_bh;

static bool standby_is_active(void)
{
    return replica_status.state == SPECULATION_REPLICATION_STATE_STANDBY;
}

static void standby_refresh_status(void)
{
    ReceiverReport report = receiver_report();

    if (standby.link && report.accepted) {
        replica_status.last_epoch_ms = report.last_epoch_ns / SCALE_MS;
        replica_status.counters = report.counters;
        replica_status.counters.wire_bytes =
            standby.earlier_traffic + link_traffic(standby.link);
    }
}

static void standby_remember(void)
{
    Error *error = NULL;

    /* The older file still keeps these disks from running unasked. */
    if (!pair_file_write(&error)) {
        warn_report_err(error);
    }
}

static void standby_follow_receiver(SpeculationLinkState link)
{
    ReceiverReport report = receiver_report();
    bool changed = replica_status.synced != report.synced ||
                   replica_status.old_copy != report.old_copy ||
                   !qemu_uuid_is_equal(&replica_status.terms.session,
                                       &report.hello.terms.session);

    if (report.accepted) {
        replica_status.primary_ended &= link != SPECULATION_LINK_STATE_UP;
        replica_status.link = link;
        replica_status.terms = report.hello.terms;
        replica_status.dismissed =
            report.goodbye && report.hello.terms.confirm_restart;
        replica_status.synced = report.synced;
        replica_status.old_copy = report.old_copy;
        if (changed) {
            standby_remember();
        }
    }
}

static void standby_close_link(StreamFrameType last_word)
{
    uint64_t traffic = standby.earlier_traffic + link_traffic(standby.link);
    bool hung_up = link_peer_has_hung_up(standby.link);
    ReceiverReport report;
    bool on_purpose;
    Error *error;

    standby.closing = true;
    error = link_close(g_steal_pointer(&standby.link), last_word);
    standby.closing = false;
    report = receiver_report();
    if (report.accepted) {
        replica_status.last_epoch_ms = report.last_epoch_ns / SCALE_MS;
        replica_status.counters = report.counters;
        replica_status.counters.wire_bytes = traffic;
        standby.earlier_traffic = receiver_awaits_return() ? traffic : 0;
        standby.unusable |= report.unloadable;
        replica_status.primary_ended = hung_up || report.primary_quits;
    }
    /* A link that we drop for a newer one has had no goodbye. */
    on_purpose = last_word || report.goodbye || report.primary_quits;
    standby_follow_receiver(!report.last_epoch_ns ? SPECULATION_LINK_STATE_NONE
                            : error || !on_purpose
                                ? SPECULATION_LINK_STATE_LOST
                                : SPECULATION_LINK_STATE_CLOSED);
    if (error) {
        replica_status_set_error(error);
        error_free(error);
    }
}

static void standby_close_refusal(void)
{
    if (standby.refusal) {
        error_free(link_close(g_steal_pointer(&standby.refusal), 0));
    }
}

/* Also while link_close() waits for the reader. */
static void standby_receiver_changed(void)
{
    if (standby_is_active() && (standby.link || standby.closing)) {
        standby_follow_receiver(SPECULATION_LINK_STATE_UP);
        qemu_bh_schedule(step_bh);
    }
}

static void standby_step(void *opaque)
{
    if (standby.refusal && link_has_ended(standby.refusal)) {
        standby_close_refusal();
    }
    if (!standby.link) {
        return;
    }
    if (link_has_ended(standby.link)) {
        standby_close_link(0);
    } else {
        standby_follow_receiver(SPECULATION_LINK_STATE_UP);
    }
    replica_status_publish();
}

static bool standby_refuse(Link *link, StreamFrameType type,
                           const uint8_t *payload, size_t length, Error **errp)
{
    link_send(link, STREAM_REFUSE, RECEIVER_IS_TAKEN,
              strlen(RECEIVER_IS_TAKEN));
    return false;
}

static void standby_connected(QIOChannel *channel, int fd, Error *error)
{
    static const LinkOps refusal_ops = { .received = standby_refuse };

    standby.transport = NULL;
    if (standby.link && (!receiver_report().accepted ||
                         (channel && receiver_awaits_return()))) {
        standby_close_link(0);
    }
    if (standby.link || standby.unusable ||
        (replica_status.synced && !receiver_awaits_return())) {
        if (channel) {
            standby_close_refusal();
            standby.refusal = link_new(channel, fd, &refusal_ops, step_bh);
        }
    } else if (error) {
        replica_status_set_error(error);
    } else {
        receiver_begin_link();
        g_clear_pointer(&replica_status.error, g_free);
        standby.link = link_new(channel, fd, &receiver_link_ops, step_bh);
    }
    error_free(error);
    replica_status_publish();
}

static void standby_accept(QIONetListener *listener, QIOChannelSocket *socket,
                           void *opaque)
{
    g_clear_pointer(&standby.transport, transport_cancel);
    standby.transport = transport_accept(socket, standby.creds, standby.authz,
                                         standby_connected);
}

static void standby_stop_listening(void)
{
    replica_status.addresses = NULL;
    g_clear_pointer(&standby.transport, transport_cancel);
    standby_close_refusal();
    if (standby.listener) {
        qio_net_listener_disconnect(standby.listener);
        g_clear_pointer(&standby.listener, object_unref);
    }
    g_clear_pointer(&standby.creds, object_unref);
    g_clear_pointer(&standby.authz, g_free);
    g_clear_pointer(&standby.addresses, qapi_free_strList);
}

/* Returns where it listens. */
static char *standby_listen(SocketAddress *address, Error **errp)
{
    g_autoptr(SocketAddress) bound = NULL;

    standby.listener = qio_net_listener_new();
    if (qio_net_listener_open_sync(standby.listener, address, 4, errp) < 0 ||
        !(bound = qio_channel_socket_get_local_address(
              standby.listener->sioc[0], errp))) {
        g_clear_pointer(&standby.listener, object_unref);
        return NULL;
    }
    qio_net_listener_set_client_func(standby.listener, standby_accept, NULL,
                                     NULL);
    if (bound->type == SOCKET_ADDRESS_TYPE_INET &&
        (g_str_equal(bound->u.inet.host, "::") ||
         g_str_equal(bound->u.inet.host, "0.0.0.0"))) {
        standby.addresses = transport_host_addresses();
    }
    return transport_format_uri(bound);
}

static bool standby_has_primary(void)
{
    return standby.link && receiver_report().accepted;
}

void coroutine_fn standby_await_goodbye(void)
{
    int64_t until_ms = spec_now_ms() + GOODBYE_DELAY_MS;

    while (standby_has_primary() &&
           (spec_now_ms() < until_ms || link_is_ending(standby.link))) {
        qemu_co_sleep_ns(QEMU_CLOCK_REALTIME, SCALE_MS);
    }
}

static bool standby_check_start(const SpeculationStandbyOptions *options,
                                Error **errp)
{
    bool paused =
        options->has_from_paused && options->from_paused && resume_is_unused();

    if (!(paused || runstate_check(RUN_STATE_INMIGRATE)) ||
        migration_incoming_get_current()->state != MIGRATION_STATUS_NONE) {
        error_setg(errp, "Only a VM that has not run can be a standby. Start "
                         "QEMU with -incoming defer");
    } else if (standby.unusable) {
        error_setg(errp, "A load of the primary's state has failed half way. "
                         "Start QEMU again");
    } else if (standby_has_primary()) {
        error_setg(errp, "This standby has a primary. Run "
                         "speculation-unprotect there first");
    } else if (options->tls_authz && !options->tls_creds) {
        error_setg(errp, "Parameter 'tls-authz' needs 'tls-creds'");
    } else if (options->plain_text &&
               (options->tls_creds || options->tls_key)) {
        error_setg(errp, "Give 'plain-text' or TLS, not both");
    } else {
        return true;
    }
    return false;
}

void standby_start(const SpeculationStandbyOptions *options, Error **errp)
{
    g_autoptr(SocketAddress) address = NULL;
    QCryptoTLSCreds *creds = NULL;
    bool old_copy;
    char *bound;

    if (!standby_check_start(options, errp) ||
        !(address = transport_parse_uri(options->uri, errp)) ||
        !transport_get_creds(options->tls_creds, options->tls_key,
                             QCRYPTO_TLS_CREDS_ENDPOINT_SERVER, &creds, errp) ||
        (!creds && !options->plain_text &&
         !transport_check_listener_is_local(address, errp))) {
        return;
    }
    if (standby.link) {
        standby_close_link(0);
    }
    standby_stop_listening();
    standby.creds = creds;
    standby.authz = g_strdup(options->tls_authz);
    bound = standby_listen(address, errp);
    if (!bound || !spec_disk_receive_start(errp)) {
        g_free(bound);
        standby_stop_listening();
        return;
    }

    if (options->untouched) {
        baseline_vouch();
    }
    old_copy = replica_status.has_role &&
               (replica_status.role == SPECULATION_ROLE_PRIMARY ||
                replica_status.synced || replica_status.old_copy);
    resume_become_standby();
    replica_status_reset(SPECULATION_REPLICATION_STATE_STANDBY,
                         SPECULATION_ROLE_STANDBY);
    /* Until a primary says otherwise; for the file, in case none comes. */
    replica_status.terms.confirm_restart =
        options->has_from_paused && options->from_paused;
    replica_status.uri = bound;
    replica_status.addresses = standby.addresses;
    replica_status.refresh = standby_refresh_status;
    replica_status.old_copy = old_copy;
    standby.earlier_traffic = 0;
    receiver_reset(old_copy, standby_receiver_changed);
    if (!pair_file_write(errp)) {
        standby_stop_listening();
    }
    replica_status_publish();
}

static bool standby_check_synced(Error **errp)
{
    if (!standby_is_active()) {
        error_setg(errp, "This VM is no standby. Give the command to the VM "
                         "that ran speculation-standby");
    } else if (replica_status.dismissed) {
        error_setg(errp, "The primary has dismissed this standby: its guest "
                         "has ended, or runs on alone. Protect it again");
    } else if (standby.unusable || !receiver_report().synced) {
        error_setg(errp,
                   "This standby has no whole epoch to take over from. Wait "
                   "until it is synced, or replicate to it again%s%s",
                   replica_status.error ? ". Its last error: " : "",
                   replica_status.error ?: "");
    } else {
        return true;
    }
    return false;
}

static bool standby_run(Error **errp)
{
    ERRP_GUARD();
    int64_t elapsed_ns;

    if (!spec_disk_receive_finish(errp)) {
        return false;
    }
    bdrv_activate_all(errp);
    if (*errp || !pair_file_remove(errp)) {
        return false;
    }
    elapsed_ns = spec_now_ns() - receiver_report().last_epoch_ns;
    if (!machine_state_take_over(target_machine_state(), elapsed_ns, errp)) {
        error_prepend(errp, "The primary's state does not load: ");
        replica_status_set_error(*errp);
        standby.unusable = true;
        standby_remember();
        return false;
    }
    return true;
}

static bool standby_has_consent(void)
{
    ReceiverReport report = receiver_report();

    return standby.request && report.consent == standby.request &&
           !report.goodbye;
}

void coroutine_fn standby_await_consent(void)
{
    static uint64_t requests;
    int64_t until_ms = spec_now_ms() + CONSENT_DELAY_MS;

    if (!standby.link || !receiver_report().synced ||
        replica_status.terms.is_async) {
        return;
    }
    standby.request = ++requests;
    receiver_ask_consent(standby.link, standby.request);
    while (standby.link && !standby_has_consent() && spec_now_ms() < until_ms) {
        qemu_co_sleep_ns(QEMU_CLOCK_REALTIME, SCALE_MS);
    }
}

static bool standby_check_terms(const TakeoverTerms *terms, Error **errp)
{
    bool goodbye = receiver_report().goodbye;

    if (terms->only_in_session && goodbye) {
        error_setg(errp, "The primary has ended this session, and may run on "
                         "alone. To take over anyway, name no session");
    } else if (terms->only_with_consent && replica_status.terms.is_async &&
               !receiver_report().primary_quits) {
        error_setg(errp,
                   "This standby trails its primary, so a takeover loses the "
                   "guest's last work. Use a switchover if the primary runs. "
                   "If it is gone, take over with --force (in QMP, without "
                   "'only-with-consent')");
    } else if (terms->only_with_consent && !replica_status.primary_ended &&
               !standby_has_consent()) {
        error_setg(errp,
                   "The primary may be running (%s). Make sure that it is not, "
                   "then take over with --force (in QMP, without "
                   "'only-with-consent')",
                   goodbye ? "it has unprotected"
                           : replica_status.error ?: "it does not answer");
    } else {
        return true;
    }
    return false;
}

static void standby_try_takeover(const TakeoverTerms *terms, Error **errp)
{
    if (!standby_check_synced(errp) || !standby_check_terms(terms, errp)) {
        return;
    }
    if (standby.link) {
        /* A live primary is not deposed for a standby that cannot run. */
        if (!spec_disk_receive_check(errp)) {
            return;
        }
        spec_disk_receive_hurry();
        standby_close_link(STREAM_TAKEOVER);
    }
    /* The last frames may have changed either. */
    if (standby_check_terms(terms, errp) && standby_check_synced(errp) &&
        standby_run(errp)) {
        replica_status.state = SPECULATION_REPLICATION_STATE_OFF;
        addresses_announce();
        standby_stop_listening();
        receiver_free();
    }
    replica_status_publish();
}

void standby_take_over(const TakeoverTerms *terms, Error **errp)
{
    standby_try_takeover(terms, errp);
    if (standby.link && standby.request) {
        receiver_ask_consent(standby.link, 0);
    }
    standby.request = 0;
}

void standby_shutdown(void)
{
    if (standby.link) {
        spec_disk_receive_hurry();
        standby_close_link(0);
    }
    standby_stop_listening();
}

void standby_init(void)
{
    step_bh = aio_bh_new(iohandler_get_aio_context(), standby_step, NULL);
}
