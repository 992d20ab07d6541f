/* SPDX-License-Identifier: GPL-2.0-or-later */
/* TLS credentials for a pre-shared key that is in no file. */
#include "qemu/osdep.h"
#include "crypto/tlscredspriv.h"
#include "crypto/tlscredspsk.h"
#include "qapi/error.h"
#include "speculation/features/replica/link/tls-key.h"

#define MIN_KEY_BYTES 16
#define MAX_KEY_BYTES 64
/* As tls-creds-psk's default, so that the other side may use a file. */
#define USER_NAME "qemu"

/* GnuTLS gives its callback nothing of ours. */
static char server_key[2 * MAX_KEY_BYTES + 1];

static gnutls_datum_t tls_key_datum(const char *hex)
{
    return (gnutls_datum_t){ (unsigned char *)hex, strlen(hex) };
}

static int tls_key_look_up(gnutls_session_t session, const char *user,
                           gnutls_datum_t *key)
{
    gnutls_datum_t hex = tls_key_datum(server_key);

    return gnutls_hex_decode2(&hex, key) < 0 ? -1 : 0;
}

static int tls_key_load_server(QCryptoTLSCredsPSK *creds, const char *hex)
{
    int ret = gnutls_psk_allocate_server_credentials(&creds->data.server);

    if (ret >= 0) {
        g_strlcpy(server_key, hex, sizeof(server_key));
        gnutls_psk_set_server_credentials_function(creds->data.server,
                                                   tls_key_look_up);
    }
    return ret;
}

static int tls_key_load_client(QCryptoTLSCredsPSK *creds, const char *hex)
{
    gnutls_datum_t key = tls_key_datum(hex);
    int ret = gnutls_psk_allocate_client_credentials(&creds->data.client);

    return ret < 0 ? ret
                   : gnutls_psk_set_client_credentials(creds->data.client,
                                                       USER_NAME, &key,
                                                       GNUTLS_PSK_KEY_HEX);
}

QCryptoTLSCreds *tls_key_creds(const char *hex,
                               QCryptoTLSCredsEndpoint endpoint, Error **errp)
{
    size_t digits = strspn(hex, "0123456789abcdefABCDEF");
    QCryptoTLSCredsPSK *creds;
    int ret;

    if (hex[digits] || digits % 2 || digits < 2 * MIN_KEY_BYTES ||
        digits > 2 * MAX_KEY_BYTES) {
        error_setg(errp,
                   "Parameter 'tls-key' must be %d to %d bytes in hexadecimal",
                   MIN_KEY_BYTES, MAX_KEY_BYTES);
        return NULL;
    }
    /* Completing the object would look for files. */
    creds = QCRYPTO_TLS_CREDS_PSK(object_new(TYPE_QCRYPTO_TLS_CREDS_PSK));
    creds->parent_obj.endpoint = endpoint;
    ret = endpoint == QCRYPTO_TLS_CREDS_ENDPOINT_SERVER
              ? tls_key_load_server(creds, hex)
              : tls_key_load_client(creds, hex);
    if (ret < 0) {
        error_setg(errp, "Cannot use 'tls-key': %s", gnutls_strerror(ret));
        object_unref(creds);
        return NULL;
    }
    return &creds->parent_obj;
}
