/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The gates of character devices.  BQL. */
#ifndef SPECULATION_CHANNELS_CHAR_H
#define SPECULATION_CHANNELS_CHAR_H

struct SpecCharChannel;

void spec_char_init(void);

/* Whether a rule wants the device to wait. */
bool spec_char_is_blocked(const struct SpecCharChannel *chr);

#endif
