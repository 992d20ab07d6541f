/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The shortcut: while no source can hold anything, output may go around the
 * gate, as vhost's does.  Taking it and leaving it is slow, so it opens only
 * after some quiet seconds.  BQL, unless noted.
 */
#ifndef SPECULATION_GATE_SHORTCUT_H
#define SPECULATION_GATE_SHORTCUT_H

typedef struct SpecShortcutUser {
    /* Whether all its earlier output has left. */
    bool (*is_ready)(void);
    /* Acts on spec_shortcut_is_open().  If that is false, it sends no more. */
    void (*follow)(void);
} SpecShortcutUser;

/* There is one user, for good.  Further calls do nothing. */
void spec_shortcut_use(const SpecShortcutUser *user);

bool spec_shortcut_is_open(void);

/* From now on, all output passes the gate.  Every pause begins with this. */
void spec_shortcut_close(void);

/* The same in any thread, once a mark has risen and before the guest hears. */
void coroutine_fn spec_shortcut_co_close(void);

#endif
