/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Records the input of keyboards and pointers for replay.  BQL. */
#ifndef SPECULATION_CHANNELS_INPUT_H
#define SPECULATION_CHANNELS_INPUT_H

void spec_input_init(void);

#endif
