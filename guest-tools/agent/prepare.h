/* SPDX-License-Identifier: GPL-2.0-or-later */
/* What has to be there before a file system can become an xsync mount. */
#ifndef SPECVM_PREPARE_H
#define SPECVM_PREPARE_H

/*
 * Returns a descriptor of the device, with an agent serving it.  Early in a
 * boot, this loads the driver and starts the agent.  On failure returns -1, and
 * sets @reason to the cause and its fix.
 */
int prepare_device(const char **reason);

#endif
