/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * What the patches in series/ connect for displays and sound.  All is called
 * with the BQL.  In a VM without the speculation object, no hook changes
 * anything.
 */
#ifndef SPECULATION_VIEWER_HOOKS_H
#define SPECULATION_VIEWER_HOOKS_H

#include "qemu/notify.h"
#include "speculation/hooks.h"

struct Audiodev;
struct AudioState;
struct DisplaySurface;
struct VirtIOGPU;
struct virtio_gpu_simple_resource;
struct virtio_gpu_transfer_to_host_2d;

/* The gate of one graphic console. */
typedef struct SpecScreen SpecScreen;

/* Viewers see @message until the first frame.  NULL without the object. */
SpecScreen *speculation_screen_new(QemuConsole *con, const char *message);

/* The surface that viewers may see.  Listeners are told when it goes. */
struct DisplaySurface *speculation_screen_shown(SpecScreen *screen);

/* The device has a new surface.  Takes the old one, which may be NULL. */
void speculation_screen_replace(SpecScreen *screen, struct DisplaySurface *old);

/* The device has drawn on its own surface. */
void speculation_screen_damage(SpecScreen *screen, int x, int y, int w, int h);

/* What the device has just drawn stands for a screen that is off. */
void speculation_screen_blanked(QemuConsole *con);

/* Has the device draw, and takes a frame of what has changed. */
void speculation_screen_update(SpecScreen *screen);

/*
 * The surface for a screendump, or NULL if @con has no gate.  Gives held
 * frames a moment to be released.
 */
struct DisplaySurface *coroutine_fn
speculation_screen_co_dump(QemuConsole *con);

/* Each of these returns true if it has taken its arguments. */
bool speculation_screen_hold_cursor(SpecScreen *screen, QEMUCursor *cursor);
bool speculation_screen_hold_pointer(SpecScreen *screen, int x, int y,
                                     bool visible);
bool speculation_hold_leds(int leds);

/* Calls @show now, or once all that the VM depends on has committed. */
typedef void SpecIndicator(uint64_t value);
void speculation_indicate(SpecIndicator *show, uint64_t value);

/* The pointer's mode as viewers know it.  NULL and false: ask the devices. */
NotifierList *speculation_mouse_mode_notifiers(void);
bool speculation_shown_mouse_mode(QemuConsole *con, bool *absolute);

/* A card is about to use @backend.  Sets backend->front. */
void speculation_sound_attach(struct AudioState *backend);

bool speculation_gpu_realize(struct VirtIOGPU *g, Error **errp);
bool speculation_gpu_is_gated(struct VirtIOGPU *g);
/* Returns true if it has set res->image, which is NULL for lack of room. */
bool speculation_gpu_alloc(struct VirtIOGPU *g,
                           struct virtio_gpu_simple_resource *res);
void speculation_gpu_free(struct VirtIOGPU *g,
                          struct virtio_gpu_simple_resource *res);
/* Returns true if it has done @transfer, whose rectangle is within @res. */
bool speculation_gpu_transfer(struct VirtIOGPU *g,
                              struct virtio_gpu_simple_resource *res,
                              struct virtio_gpu_transfer_to_host_2d *transfer);
/* For speculation_state_file: the resources, without their pixels. */
void speculation_gpu_save(struct VirtIOGPU *g, QEMUFile *f);
bool speculation_gpu_load(struct VirtIOGPU *g, QEMUFile *f);

/* What the patches add to QEMU's own files. */

/* The listener of @con after @dcl, or with NULL the first. */
DisplayChangeListener *qemu_console_next_listener(QemuConsole *con,
                                                  DisplayChangeListener *dcl);

/* Takes @dev.  The backend is not among those that the monitor lists. */
struct AudioState *audio_new_unlisted(struct Audiodev *dev);

#endif
