/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * A TPM on swtpm, as a part of checkpoints and of the disks.  BQL, outside
 * coroutines.  Every function works in a VM without one.
 */
#ifndef SPECULATION_STATE_TPM_TPM_H
#define SPECULATION_STATE_TPM_TPM_H

/* Before spec_disk_init(). */
void spec_tpm_init(void);

/* "1.2" or "2.0"; NULL without a TPM. */
const char *spec_tpm_version(void);

/* Text by which another VM can see whether its swtpm takes this TPM's state. */
char *spec_tpm_sample(void);

/* That check, for a VM that has not run.  Its own state stays as it is. */
bool spec_tpm_check_sample(const char *sample, Error **errp);

/*
 * Leaves the state to swtpm alone until the journal is in use again.  No
 * speculation is open.
 */
bool spec_tpm_release(Error **errp);

/* Gives swtpm what has committed.  Just before spec_disk_shutdown(). */
void spec_tpm_shutdown(void);

#endif
