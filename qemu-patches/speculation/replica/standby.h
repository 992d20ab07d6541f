/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The standby's side of replication.  Call from the main loop itself. */
#ifndef SPECULATION_REPLICA_STANDBY_H
#define SPECULATION_REPLICA_STANDBY_H

void standby_init(void);

/* speculation-standby and speculation-takeover in the schema say what for. */
void standby_start(const char *uri, const char *tls_creds,
                   const char *tls_authz, Error **errp);
/* With @only_in_session, fails if the primary has said goodbye. */
void standby_take_over(bool only_in_session, Error **errp);

void standby_shutdown(void);

/* Brings what changes all the time up to date in replica_status. */
void standby_refresh_status(void);

#endif
