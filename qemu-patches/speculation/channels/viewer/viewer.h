/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The gates of all that a SPICE or VNC viewer sees and hears.  BQL. */
#ifndef SPECULATION_CHANNELS_VIEWER_VIEWER_H
#define SPECULATION_CHANNELS_VIEWER_VIEWER_H

/* Before any device or viewer exists. */
void spec_indicators_init(void);

/* Whether the device's surface stands for a screen that is off. */
bool spec_screen_is_blank(QemuConsole *con);

/* Forgets the cursor that is not in a frame yet, and hides it. */
void spec_screen_reset_cursor(QemuConsole *con);

#endif
