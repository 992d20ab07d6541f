/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Gets a connection between primary and standby. */
#include "qemu/osdep.h"
#include <ifaddrs.h>
#include <net/if.h>
#include <gnutls/gnutls.h>
#include "io/channel-tls.h"
#include "io/dns-resolver.h"
#include "qapi/error.h"
#include "qemu/cutils.h"
#include "qemu/main-loop.h"
#include "qemu/sockets.h"
#include "speculation/features/replica/link/tls-key.h"
#include "speculation/features/replica/link/transport.h"

#define ATTEMPT_TIMEOUT_MS 5000

/* Exactly one step is pending at any time, and the last one frees this. */
struct Transport {
    TransportDone *done; /* NULL once called or cancelled */
    QIOChannelSocket *socket;
    QIOChannel *channel;
    QCryptoTLSCreds *creds;
    char *name; /* a client's peer, or a server's authz object */
    bool server;
    bool connected;
    guint timeout;
};

SocketAddress *transport_parse_uri(const char *uri, Error **errp)
{
    ERRP_GUARD();
    g_autofree char *text = g_strstrip(g_strdup(uri));
    SocketAddress *address;

    if (!g_str_has_prefix(text, "tcp:") && !g_str_has_prefix(text, "unix:")) {
        error_setg(errp, "'%s' is no address. Write tcp:HOST:PORT or unix:PATH",
                   uri);
        return NULL;
    }
    /* As a URL. */
    if (g_str_has_prefix(text, "tcp://")) {
        char *host = text + strlen("tcp://");

        if (g_str_has_suffix(host, "/")) {
            host[strlen(host) - 1] = '\0';
        }
        memmove(text + strlen("tcp:"), host, strlen(host) + 1);
    }
    address = socket_parse(text, errp);
    if (!address) {
        error_prepend(errp, "'%s' is not tcp:HOST:PORT or unix:PATH: ", uri);
    }
    return address;
}

char *transport_format_uri(const SocketAddress *address)
{
    const InetSocketAddress *inet = &address->u.inet;

    if (address->type == SOCKET_ADDRESS_TYPE_UNIX) {
        return g_strconcat("unix:", address->u.q_unix.path, NULL);
    }
    return strchr(inet->host, ':')
               ? g_strdup_printf("tcp:[%s]:%s", inet->host, inet->port)
               : g_strdup_printf("tcp:%s:%s", inet->host, inet->port);
}

strList *transport_host_addresses(void)
{
    strList *list = NULL, **tail = &list;
    struct ifaddrs *all;

    if (getifaddrs(&all)) {
        return NULL;
    }
    for (struct ifaddrs *each = all; each; each = each->ifa_next) {
        char text[NI_MAXHOST];

        /* An address with a scope means nothing on another host. */
        if (each->ifa_addr && each->ifa_flags & IFF_RUNNING &&
            !(each->ifa_flags & IFF_LOOPBACK) &&
            !getnameinfo(each->ifa_addr, sizeof(struct sockaddr_in6), text,
                         sizeof(text), NULL, 0, NI_NUMERICHOST) &&
            !strchr(text, '%')) {
            QAPI_LIST_APPEND(tail, g_strdup(text));
        }
    }
    freeifaddrs(all);
    return list;
}

static QCryptoTLSCreds *transport_find_creds(const char *id,
                                             QCryptoTLSCredsEndpoint endpoint,
                                             Error **errp)
{
    Object *obj = object_resolve_path_component(object_get_objects_root(), id);

    if (!obj || !object_dynamic_cast(obj, TYPE_QCRYPTO_TLS_CREDS)) {
        error_setg(errp,
                   "No TLS credentials have the id '%s'. Add a "
                   "tls-creds-x509 or tls-creds-psk object",
                   id);
        return NULL;
    }
    if (!object_dynamic_cast(obj, "tls-creds-psk") &&
        !(object_dynamic_cast(obj, "tls-creds-x509") &&
          object_property_get_bool(obj, "verify-peer", &error_abort))) {
        error_setg(errp,
                   "TLS credentials '%s' do not verify the peer. Use "
                   "tls-creds-x509 with verify-peer=on, or tls-creds-psk",
                   id);
        return NULL;
    }
    if (!qcrypto_tls_creds_check_endpoint(QCRYPTO_TLS_CREDS(obj), endpoint,
                                          errp)) {
        return NULL;
    }
    return QCRYPTO_TLS_CREDS(object_ref(obj));
}

bool transport_get_creds(const char *id, const char *key,
                         QCryptoTLSCredsEndpoint endpoint,
                         QCryptoTLSCreds **creds, Error **errp)
{
    if (id && key) {
        error_setg(errp, "Give 'tls-creds' or 'tls-key', not both");
        return false;
    }
    *creds = id    ? transport_find_creds(id, endpoint, errp)
             : key ? tls_key_creds(key, endpoint, errp)
                   : NULL;
    return *creds || (!id && !key);
}

static bool host_is_loopback(const char *numeric)
{
    return g_str_equal(numeric, "::1") || g_str_has_prefix(numeric, "127.") ||
           g_str_has_prefix(numeric, "::ffff:127.");
}

/* @address has been resolved. */
static bool transport_check_local(const SocketAddress *address, Error **errp)
{
    if (address->type == SOCKET_ADDRESS_TYPE_INET &&
        !host_is_loopback(address->u.inet.host)) {
        error_setg(errp,
                   "%s is on a network, where others could read the guest's "
                   "memory or pose as a side. Use TLS on both sides "
                   "(--tls-key-file; in QMP, 'tls-key'), or say that the "
                   "network is safe (--plain-text; 'plain-text')",
                   address->u.inet.host);
        return false;
    }
    return true;
}

bool transport_check_listener_is_local(SocketAddress *address, Error **errp)
{
    g_autofree SocketAddress **all = NULL;
    size_t count = 0;
    bool local = !qio_dns_resolver_lookup_sync(qio_dns_resolver_get_instance(),
                                               address, &count, &all, errp);

    for (size_t i = 0; i < count; i++) {
        local = local && transport_check_local(all[i], errp);
        qapi_free_SocketAddress(all[i]);
    }
    return local;
}

bool transport_check_peer_is_local(QIOChannel *plain, Error **errp)
{
    g_autoptr(SocketAddress) peer =
        qio_channel_socket_get_remote_address(QIO_CHANNEL_SOCKET(plain), errp);

    return peer && transport_check_local(peer, errp);
}

void transport_cancel(Transport *transport)
{
    transport->done = NULL;
    g_clear_handle_id(&transport->timeout, g_source_remove);
    if (transport->connected) {
        /* Makes a TLS handshake end. */
        shutdown(transport->socket->fd, SHUT_RDWR);
    }
}

static void transport_finish(Transport *transport, Error *error)
{
    g_clear_handle_id(&transport->timeout, g_source_remove);
    if (!transport->done) {
        error_free(error);
    } else if (error) {
        transport->done(NULL, -1, error);
    } else {
        object_ref(transport->channel);
        transport->done(transport->channel, transport->socket->fd, NULL);
    }
    object_unref(transport->channel);
    object_unref(transport->socket);
    object_unref(transport->creds);
    g_free(transport->name);
    g_free(transport);
}

static gboolean transport_timed_out(void *opaque)
{
    Transport *transport = opaque;
    TransportDone *done = transport->done;
    Error *error = NULL;

    error_setg(&error, "no %s within %d s",
               transport->connected ? "TLS handshake" : "connection",
               ATTEMPT_TIMEOUT_MS / 1000);
    transport->timeout = 0;
    transport_cancel(transport);
    done(NULL, -1, error);
    return G_SOURCE_REMOVE;
}

/* GnuTLS names only the symptom, and QEMU passes on only its text. */
static void transport_explain(Transport *transport, Error **errp)
{
    g_autofree char *symptom = g_strdup(error_get_pretty(*errp));
    const char *peer = transport->server ? "primary" : "standby";
    bool is_plain =
        strstr(symptom, gnutls_strerror(GNUTLS_E_UNEXPECTED_PACKET));

    if (!is_plain &&
        !object_dynamic_cast(OBJECT(transport->creds), "tls-creds-psk")) {
        return;
    }
    if (g_str_has_suffix(symptom, ".")) {
        symptom[strlen(symptom) - 1] = '\0';
    }
    g_clear_pointer(errp, error_free);
    error_setg(errp,
               "the %s probably %s. Give both sides the same key, as with "
               "--tls-key-file and a copy of the standby's file (%s)",
               peer, is_plain ? "does not use TLS" : "has another key",
               symptom);
}

static void transport_secured(QIOTask *task, void *opaque)
{
    Error *error = NULL;

    if (qio_task_propagate_error(task, &error)) {
        transport_explain(opaque, &error);
    }
    transport_finish(opaque, error);
}

static void transport_secure(void *opaque)
{
    Transport *transport = opaque;
    QIOChannel *plain = QIO_CHANNEL(transport->socket);
    Error *error = NULL;
    QIOChannelTLS *tls;

    transport->connected = true;
    qio_channel_set_blocking(plain, false, NULL);
    qio_channel_set_delay(plain, false);
    if (!transport->creds || !transport->done) {
        transport->channel = QIO_CHANNEL(object_ref(plain));
        transport_finish(transport, NULL);
        return;
    }
    tls = transport->server
              ? qio_channel_tls_new_server(plain, transport->creds,
                                           transport->name, &error)
              : qio_channel_tls_new_client(plain, transport->creds,
                                           transport->name, &error);
    if (!tls) {
        transport_finish(transport, error);
        return;
    }
    /* The handshake may end at once, and frees the transport as it does. */
    transport->channel = QIO_CHANNEL(object_ref(tls));
    qio_channel_tls_handshake(tls, transport_secured, transport, NULL, NULL);
    object_unref(tls);
}

static void transport_connected(QIOTask *task, void *opaque)
{
    Error *error = NULL;

    if (qio_task_propagate_error(task, &error)) {
        transport_finish(opaque, error);
    } else {
        transport_secure(opaque);
    }
}

static Transport *transport_new(QCryptoTLSCreds *creds, const char *name,
                                TransportDone *done)
{
    Transport *transport = g_new0(Transport, 1);

    transport->done = done;
    transport->creds = (QCryptoTLSCreds *)object_ref(creds);
    transport->name = g_strdup(name);
    transport->timeout =
        g_timeout_add(ATTEMPT_TIMEOUT_MS, transport_timed_out, transport);
    return transport;
}

Transport *transport_connect(SocketAddress *address, QCryptoTLSCreds *creds,
                             const char *hostname, TransportDone *done)
{
    Transport *transport = transport_new(creds, hostname, done);

    transport->socket = qio_channel_socket_new();
    qio_channel_socket_connect_async(
        transport->socket, address, transport_connected, transport, NULL, NULL);
    return transport;
}

Transport *transport_accept(QIOChannelSocket *socket, QCryptoTLSCreds *creds,
                            const char *authz, TransportDone *done)
{
    Transport *transport = transport_new(creds, authz, done);

    transport->server = true;
    transport->socket = QIO_CHANNEL_SOCKET(object_ref(socket));
    aio_bh_schedule_oneshot(iohandler_get_aio_context(), transport_secure,
                            transport);
    return transport;
}
