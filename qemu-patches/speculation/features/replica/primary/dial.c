/* SPDX-License-Identifier: GPL-2.0-or-later */
/* How a primary reaches its standby. */
#include "qemu/osdep.h"
#include "qapi/error.h"
#include "speculation/features/replica/primary/dial.h"

static struct {
    SocketAddress *address;
    QCryptoTLSCreds *creds;
    char *hostname;
    bool needs_local_peer; /* it has no TLS, and no leave to do without */
    Transport *transport;
    TransportDone *done;
} dial;

char *dial_configure(const SpeculationReplicateOptions *options, Error **errp)
{
    const char *hostname = options->tls_hostname;

    if (hostname && !options->tls_creds) {
        error_setg(errp, "Parameter 'tls-hostname' needs 'tls-creds'");
        return NULL;
    }
    if (options->plain_text && (options->tls_creds || options->tls_key)) {
        error_setg(errp, "Give 'plain-text' or TLS, not both");
        return NULL;
    }
    if (!(dial.address = transport_parse_uri(options->uri, errp)) ||
        !transport_get_creds(options->tls_creds, options->tls_key,
                             QCRYPTO_TLS_CREDS_ENDPOINT_CLIENT, &dial.creds,
                             errp)) {
        dial_forget();
        return NULL;
    }
    if (!hostname && dial.address->type == SOCKET_ADDRESS_TYPE_INET) {
        hostname = dial.address->u.inet.host;
    }
    dial.hostname = g_strdup(hostname);
    dial.needs_local_peer = !dial.creds && !options->plain_text;
    return transport_format_uri(dial.address);
}

void dial_forget(void)
{
    dial_cancel();
    qapi_free_SocketAddress(dial.address);
    object_unref(dial.creds);
    g_free(dial.hostname);
    memset(&dial, 0, sizeof(dial));
}

static void dial_connected(QIOChannel *channel, int fd, Error *error)
{
    dial.transport = NULL;
    if (!error && dial.needs_local_peer &&
        !transport_check_peer_is_local(channel, &error)) {
        g_clear_pointer(&channel, object_unref);
    }
    dial.done(channel, fd, error);
}

void dial_start(TransportDone *done)
{
    dial.done = done;
    dial.transport = transport_connect(dial.address, dial.creds, dial.hostname,
                                       dial_connected);
}

void dial_cancel(void)
{
    g_clear_pointer(&dial.transport, transport_cancel);
}
