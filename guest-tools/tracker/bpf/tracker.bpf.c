/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The tracker follows marks from process to process, and on to TCP sockets.  It
 * may make output depend on too much, and never on too little.  It refuses
 * nothing.  docs/tracker.md says what it understands.
 *
 * Each part builds on those above it.
 */

#include "marks.h"
#include "domains.h"
#include "objects.h"
#include "things.h"
#include "mappings.h"
#include "tasks.h"
#include "sockets.h"
#include "files.h"
#include "readiness.h"
#include "processes.h"
#include "syscalls.h"

char licence[] SEC("license") = "GPL";
