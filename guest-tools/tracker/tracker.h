/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The tracker's verbs.  Each returns an exit status, or exits with a reason. */
#ifndef SPECVM_TRACKER_TRACKER_H
#define SPECVM_TRACKER_TRACKER_H

#include <stdbool.h>
#include <sys/types.h>

struct tracker_options {
    unsigned max_tasks; /* 0 for the default */
    bool verbose;       /* shows libbpf's messages, and the verifier's */
};

/* The tracker outlives this process.  If it runs already, does nothing. */
int tracker_start(const struct tracker_options *options);

int tracker_stop(void);

/* Prints whether hints are on, and the VM's marks. */
int tracker_status(bool as_json);

/* Prints what the output of process @pid waits for, and how that came about. */
int tracker_why(pid_t pid, bool as_json);

#endif
