/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Verbs that play and record, through the kernel's OSS interface. */

#include "agent.h"

#include <fcntl.h>
#include <linux/soundcard.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <unistd.h>

#define FRAMES 1024
#define HALF_WAVE_FRAMES 64
#define LEVEL_STEP 1000

static atomic_int level;
static atomic_long played; /* frames, of the present tone */
static atomic_bool playing;

static int open_sound(int access)
{
    int fd = open("/dev/dsp", access | O_CLOEXEC);
    int fragments = 8 << 16 | 12, format = AFMT_S16_LE;
    int channels = 2, rate = 48000;

    if (fd < 0 || ioctl(fd, SNDCTL_DSP_SETFRAGMENT, &fragments) ||
        ioctl(fd, SNDCTL_DSP_SETFMT, &format) ||
        ioctl(fd, SNDCTL_DSP_CHANNELS, &channels) ||
        ioctl(fd, SNDCTL_DSP_SPEED, &rate)) {
        return -1;
    }
    return fd;
}

static void turn_up(void)
{
    int fd = open("/dev/mixer", O_RDWR | O_CLOEXEC);
    int full = 100 << 8 | 100;

    /* A card may lack either. */
    ioctl(fd, SOUND_MIXER_WRITE_VOLUME, &full);
    ioctl(fd, SOUND_MIXER_WRITE_PCM, &full);
    close(fd);
}

static void *play(void *opaque)
{
    int fd = (intptr_t)opaque, now;
    int16_t wave[FRAMES][2];

    while ((now = level)) {
        for (int i = 0; i < FRAMES; i++) {
            wave[i][0] = wave[i][1] =
                now * (i / HALF_WAVE_FRAMES % 2 ? LEVEL_STEP : -LEVEL_STEP);
        }
        played += write_all(fd, wave, sizeof(wave)) ? FRAMES : 0;
    }
    close(fd);
    playing = false;
    return NULL;
}

/* tone LEVEL: plays a square wave of LEVEL thousands from now on; 0 ends it. */
static int sound_tone(char **args, FILE *out)
{
    intptr_t fd;

    level = atoi(args[0]);
    played = 0;
    while (!level && playing) {
        usleep(10000);
    }
    if (level && !playing) {
        turn_up();
        fd = open_sound(O_WRONLY);
        if (fd < 0) {
            return complain(out, "/dev/dsp");
        }
        playing = true;
        spawn(play, (void *)fd);
    }
    return 0;
}
VERB("tone", 1, sound_tone)

/* played: prints how many frames of the tone the card has taken. */
static int sound_played(char **args, FILE *out)
{
    (void)args;
    fprintf(out, "%ld\n", (long)played);
    return 0;
}
VERB("played", 0, sound_played)

/* record: takes a moment of sound from the microphone. */
static int sound_record(char **args, FILE *out)
{
    int fd = open_sound(O_RDONLY);
    int16_t wave[FRAMES][2];

    (void)args;
    if (fd < 0 || read(fd, wave, sizeof(wave)) <= 0) {
        return complain(out, "/dev/dsp");
    }
    close(fd);
    return 0;
}
VERB("record", 0, sound_record)
