/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Tells the management layer that a rollback has undone its power button. */
#ifndef SPECULATION_CHANNELS_POWER_BUTTON_H
#define SPECULATION_CHANNELS_POWER_BUTTON_H

#include "qapi/qapi-emit-events.h"

void spec_power_button_init(void);

/* @event is about to leave.  Another may be sent ahead of it.  BQL. */
void spec_power_button_see_event(QAPIEvent event, QDict *message);

#endif
