/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * TLS credentials for a pre-shared key that is in no file.  A management layer
 * can then make one key for each session, for a QEMU that it reaches only
 * through the monitor and that may open no files.
 */
#ifndef SPECULATION_FEATURES_REPLICA_LINK_TLS_KEY_H
#define SPECULATION_FEATURES_REPLICA_LINK_TLS_KEY_H

#include "crypto/tlscreds.h"

/* Returns a reference.  A server's key replaces that of any earlier server. */
QCryptoTLSCreds *tls_key_creds(const char *hex,
                               QCryptoTLSCredsEndpoint endpoint, Error **errp);

#endif
