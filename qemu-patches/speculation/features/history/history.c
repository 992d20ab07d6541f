/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Joins restore points and forks to the rest of the subsystem. */
#include "qemu/osdep.h"
#include "speculation/features/history/archive/jobs.h"
#include "speculation/features/history/disks/table.h"
#include "speculation/features/history/forks/become.h"
#include "speculation/features/history/forks/race.h"
#include "speculation/features/history/history.h"
#include "speculation/features/history/keep/head.h"
#include "speculation/features/history/keep/keep.h"
#include "speculation/features/history/keep/replace.h"
#include "speculation/features/history/keep/schedule.h"

void spec_history_init(void)
{
    table_init();
    head_init();
    keep_init();
    replace_init();
    schedule_init();
    become_init();
    race_init();
}

void spec_history_stop(void)
{
    jobs_stop();
}

void spec_history_shutdown(void)
{
    table_shutdown();
}
