/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Gets a connection between primary and standby, with TLS if asked.  BQL. */
#ifndef SPECULATION_FEATURES_REPLICA_LINK_TRANSPORT_H
#define SPECULATION_FEATURES_REPLICA_LINK_TRANSPORT_H

#include "crypto/tlscreds.h"
#include "io/channel-socket.h"

SocketAddress *transport_parse_uri(const char *uri, Error **errp);
char *transport_format_uri(const SocketAddress *address);

/* The IP addresses of this host that another may reach. */
strList *transport_host_addresses(void);

/*
 * Sets @creds to a reference to the object @id, to new credentials for @key,
 * or to NULL if both are.  Refuses credentials that do not verify the peer.
 */
bool transport_get_creds(const char *id, const char *key,
                         QCryptoTLSCredsEndpoint endpoint,
                         QCryptoTLSCreds **creds, Error **errp);

/* These fail unless no other host can be at the other end.  They name TLS. */
bool transport_check_listener_is_local(SocketAddress *address, Error **errp);
bool transport_check_peer_is_local(QIOChannel *plain, Error **errp);

/* An attempt that is under way.  It ends with its callback or a cancel. */
typedef struct Transport Transport;

/*
 * Called once, and never from the function that began the attempt.  Gets either
 * @error, or a reference to a non-blocking @channel that runs over @fd.
 */
typedef void TransportDone(QIOChannel *channel, int fd, Error *error);

/* @creds may be NULL. */
Transport *transport_connect(SocketAddress *address, QCryptoTLSCreds *creds,
                             const char *hostname, TransportDone *done);
Transport *transport_accept(QIOChannelSocket *socket, QCryptoTLSCreds *creds,
                            const char *authz, TransportDone *done);

void transport_cancel(Transport *transport);

#endif
