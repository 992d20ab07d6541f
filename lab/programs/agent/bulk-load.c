/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Loads that move as much as they can, of bytes that do not compress. */

#include "agent.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#define PIECE (1 << 20)
#define PIECES 4

static char *random_piece(size_t number)
{
    static char *pieces;

    if (!pieces) {
        pieces = aligned_alloc(PAGE, PIECES * PIECE);
        for (size_t at = 0; at < PIECES * PIECE; at += PAGE) {
            fill_page(pieces + at, at);
        }
    }
    return pieces + number % PIECES * PIECE;
}

static void bulk_converse(int fd)
{
    static char ignored[PIECE];
    char wish = 0;

    if (read(fd, &wish, 1) == 1 && wish == '<') {
        for (size_t i = 0; write_all(fd, random_piece(i), PIECE); i++) {
        }
    } else {
        while (read(fd, ignored, sizeof(ignored)) > 0) {
        }
    }
    close(fd);
}

static void *bulk_accept(void *listener)
{
    int fd;

    while ((fd = accept4((intptr_t)listener, NULL, NULL, SOCK_CLOEXEC)) >= 0) {
        bulk_converse(fd);
    }
    return NULL;
}

/*
 * bulk-serve PORT: for one client at a time.  Sends without end to one whose
 * first byte is "<", and reads all that another sends before it hangs up.
 */
static int bulk_serve(char **args, FILE *out)
{
    int fd = listen_on(args[0]);

    if (fd < 0) {
        return complain(out, args[0]);
    }
    random_piece(0);
    spawn(bulk_accept, (void *)(intptr_t)fd);
    return 0;
}
VERB("bulk-serve", 1, bulk_serve)

/* bulk-write DEVICE MIB: from its start, a MiB at a time, and then a flush. */
static int bulk_write(char **args, FILE *out)
{
    int fd = open(args[0], O_WRONLY | O_DIRECT | O_CLOEXEC);
    bool ok = fd >= 0;
    int status;

    for (long i = 0; ok && i < atol(args[1]); i++) {
        ok = write_all(fd, random_piece(i), PIECE);
    }
    status = ok && fdatasync(fd) == 0 ? 0 : complain(out, args[0]);
    close(fd);
    return status;
}
VERB("bulk-write", 2, bulk_write)
