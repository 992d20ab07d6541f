/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The control channel: the virtio-serial port named "agent".
 *
 * Both ways a message is the line "@ID SIZE HEX", with a newline before it
 * too.  A request holds words that each end with a NUL; its reply has the same
 * id and holds a byte of exit status, then the output.  A rollback can cut a
 * line short or repeat a piece of it.  Such a line has the wrong size and is
 * ignored, and the next one is whole again.
 */

#include "agent.h"

#include <fcntl.h>
#include <glob.h>
#include <libgen.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MAX_WORDS 64
#define RETRY_US 10000

typedef struct Request {
    unsigned long id;
    char *words[MAX_WORDS + 1];
    char text[];
} Request;

static int port = -1;
static pthread_mutex_t reply_lock = PTHREAD_MUTEX_INITIALIZER;

static int open_port(void)
{
    glob_t names;
    int fd = -1;

    glob("/sys/class/virtio-ports/*/name", 0, NULL, &names);
    for (size_t i = 0; i < names.gl_pathc && fd < 0; i++) {
        FILE *file = fopen(names.gl_pathv[i], "re");
        char text[64];

        if (file && fgets(text, sizeof(text), file) &&
            strcmp(text, "agent\n") == 0) {
            snprintf(text, sizeof(text), "/dev/%s",
                     strrchr(dirname(names.gl_pathv[i]), '/') + 1);
            fd = open(text, O_RDWR | O_CLOEXEC);
        }
        if (file) {
            fclose(file);
        }
    }
    globfree(&names);
    return fd;
}

static void reply(unsigned long id, const char *data, size_t size)
{
    static const char digits[] = "0123456789abcdef";
    char *line = malloc(2 * size + 64);
    char *end = line + sprintf(line, "\n@%lu %zu ", id, size);

    for (size_t i = 0; i < size; i++) {
        *end++ = digits[(data[i] >> 4) & 15];
        *end++ = digits[data[i] & 15];
    }
    *end++ = '\n';
    pthread_mutex_lock(&reply_lock);
    write_all(port, line, end - line);
    pthread_mutex_unlock(&reply_lock);
    free(line);
}

static void *serve_request(void *opaque)
{
    Request *request = opaque;
    char *output;
    size_t size;
    FILE *out = open_memstream(&output, &size);
    int status;

    fputc(0, out);
    status = verb_run(request->words, out);
    fclose(out);
    output[0] = status;
    reply(request->id, output, size);
    free(output);
    free(request);
    return NULL;
}

static int digit_value(char digit)
{
    return digit <= '9' ? digit - '0' : digit - 'a' + 10;
}

static Request *parse_request(const char *line)
{
    unsigned long id;
    size_t size;
    int start = 0;
    Request *request;

    if (sscanf(line, "@%lu %zu %n", &id, &size, &start) != 2 ||
        strlen(line + start) != 2 * size + 1) {
        return NULL;
    }
    request = calloc(1, sizeof(*request) + size + 1);
    request->id = id;
    for (size_t i = 0; i < size; i++) {
        const char *pair = line + start + 2 * i;

        request->text[i] = digit_value(pair[0]) << 4 | digit_value(pair[1]);
    }
    for (size_t at = 0, count = 0; at < size && count < MAX_WORDS; count++) {
        request->words[count] = request->text + at;
        at += strlen(request->text + at) + 1;
    }
    return request;
}

/* listen: serves the host's requests for ever. */
static int control_listen(char **args, FILE *out)
{
    char *line = NULL;
    size_t capacity = 0;
    FILE *in;

    (void)args;
    while ((port = open_port()) < 0) {
        usleep(RETRY_US);
    }
    in = fdopen(port, "r");
    while (in) {
        Request *request;

        if (getline(&line, &capacity, in) < 0) {
            /* The port reads as empty while the host is not connected. */
            clearerr(in);
            usleep(RETRY_US);
        } else if ((request = parse_request(line))) {
            spawn(serve_request, request);
        }
    }
    return complain(out, "fdopen");
}
VERB("listen", 0, control_listen)
