/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The gate of each audio backend.
 *
 *   cards -> front -> gate -> released -> voice -> backend
 *
 * The front is a silent backend.  It gives the cards their pace, and mixes,
 * converts and scales what they play, so that only samples reach the gate.
 *
 * Late sound delays all that follows it.  So sound never makes the VM wait:
 * what exceeds a second is dropped, and silence is skipped to catch up.
 */
#include "qemu/osdep.h"
#include "audio/audio.h"
#include "qemu/buffer.h"
#include "qemu/cutils.h"
#include "qemu/timer.h"
#include "speculation/base/config.h"
#include "speculation/gate/output.h"
#include "speculation/timeline/explicit.h"
#include "speculation/viewer-hooks.h"

#define AUDIO_CAP "speculation"
#include "audio/audio_int.h"

#define FRAME_BYTES 4 /* 16 bits, stereo */
#define SPICE_FREQUENCY 48000
#define MAX_BACKLOG_MS 1000
/* Silence is skipped while more than this waits to be played. */
#define EASY_BACKLOG_MS 100
/* The voice stays on through shorter gaps, which a viewer's buffer bridges. */
#define LINGER_MS 300

typedef struct SoundChannel {
    SpecChannel channel;
    QEMUSoundCard card;
    SWVoiceOut *voice;
    int frequency;
    Buffer released;
    int64_t last_sound_ms;
    bool front_is_tainted; /* it has a sample left from a failed speculation */
} SoundChannel;

static SoundChannel *sound_of(SpecChannel *channel)
{
    return container_of(channel, SoundChannel, channel);
}

static size_t sound_bytes(SoundChannel *sound, int ms)
{
    return (size_t)sound->frequency * ms / 1000 * FRAME_BYTES;
}

static void sound_play(void *opaque, int room)
{
    int64_t now_ms = qemu_clock_get_ms(QEMU_CLOCK_VIRTUAL);
    SoundChannel *sound = opaque;
    Buffer *released = &sound->released;

    if (!buffer_empty(released)) {
        buffer_advance(released, AUD_write(sound->voice, released->buffer,
                                           MIN(room, released->offset)));
        sound->last_sound_ms = now_ms;
    } else if (now_ms - sound->last_sound_ms > LINGER_MS) {
        AUD_set_active_out(sound->voice, false);
    }
}

static bool sound_send(SpecChannel *channel, SpecItem *item)
{
    SoundChannel *sound = sound_of(channel);

    if (sound->released.offset < sound_bytes(sound, MAX_BACKLOG_MS)) {
        buffer_reserve(&sound->released, item->gate.bytes);
        buffer_append(&sound->released, item->data, item->gate.bytes);
        AUD_set_active_out(sound->voice, true);
    }
    return true;
}

static bool sound_is_wanted(SoundChannel *sound, const void *buf, int size)
{
    AudioState *backend = sound->card.state;
    size_t held = sound->channel.output.bytes;
    bool behind =
        (spec_open_count() && !spec_channel_bypasses(&sound->channel)) ||
        sound->released.offset + held > sound_bytes(sound, EASY_BACKLOG_MS);

    if (backend->dev->driver == AUDIODEV_DRIVER_NONE &&
        QLIST_EMPTY(&backend->cap_head)) {
        return false; /* not even a VNC viewer listens */
    }
    return held < MIN(sound_bytes(sound, MAX_BACKLOG_MS),
                      spec_config->held_limit / 4) &&
           !(behind && buffer_is_zero(buf, size));
}

static void sound_capture(void *opaque, const void *buf, int size)
{
    SoundChannel *sound = opaque;

    if (sound->front_is_tainted) {
        sound->front_is_tainted = false;
    } else if (sound_is_wanted(sound, buf, size)) {
        spec_output_hold_bytes(&sound->channel, buf, size);
    }
}

static void sound_ignore_state(void *opaque, audcnotification_e state)
{
}

static void sound_ignore_exit(void *opaque)
{
}

static void sound_rolled_back(SpecChannel *channel, bool drop_input)
{
    sound_of(channel)->front_is_tainted = true;
}

static const SpecChannelOps sound_ops = {
    .send = sound_send,
    .rolled_back = sound_rolled_back,
};

static AudioState *sound_new_front(SoundChannel *sound)
{
    AudiodevPerDirectionOptions *out = g_new0(AudiodevPerDirectionOptions, 1);
    Audiodev *dev = g_new0(Audiodev, 1);

    out->has_frequency = true;
    out->frequency = sound->frequency;
    dev->id = g_strconcat("#gate-", sound->channel.name, NULL);
    dev->driver = AUDIODEV_DRIVER_NONE;
    dev->u.none.out = out;
    return audio_new_unlisted(dev);
}

void speculation_sound_attach(AudioState *backend)
{
    static struct audio_capture_ops capture_ops = {
        .notify = sound_ignore_state,
        .capture = sound_capture,
        .destroy = sound_ignore_exit,
    };
    struct audsettings settings = {
        .nchannels = 2,
        .fmt = AUDIO_FORMAT_S16,
        .endianness = AUDIO_HOST_ENDIANNESS,
    };
    SoundChannel *sound;

    if (!spec_config || backend->front) {
        return;
    }
    sound = g_new0(SoundChannel, 1);
    sound->card.state = backend;
    sound->frequency = settings.freq =
        g_str_equal(backend->drv->name, "spice")
            ? SPICE_FREQUENCY
            : audio_get_pdo_out(backend->dev)->frequency;
    buffer_init(&sound->released, "speculation-sound");
    spec_channel_add(&sound->channel, &sound_ops,
                     SPECULATION_CHANNEL_KIND_AUDIO, backend->dev->id, "sound");

    /* Once there is a front, voices open on that. */
    sound->voice = AUD_open_out(&sound->card, NULL, "speculation", sound,
                                sound_play, &settings);
    backend->front = sound_new_front(sound);
    /* A new backend knows of no VM start before its own. */
    backend->front->vm_running = backend->vm_running;
    AUD_add_capture(backend->front, &settings, &capture_ops, sound);
}
