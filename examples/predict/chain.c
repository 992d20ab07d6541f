/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * Prints a chain of web pages, each of which names the next in its first line.
 * No lookup can start before the last has ended, unless that is predicted.
 *
 *     cc -o chain chain.c $(pkg-config --cflags --libs libspecvm)
 *     ./chain /first
 */
#include <err.h>
#include <errno.h>
#include <specvm.h>
#include <stdio.h>
#include <string.h>

int main(int argc, char **argv)
{
    char path[4096], page[4096];
    struct specvm_answer answer;
    int vm = specvm_open();

    if (argc != 2) {
        errx(2, "usage: chain PATH");
    }
    snprintf(path, sizeof(path), "%s", argv[1]);
    while (vm >= 0 && *path) {
        if (specvm_ask(vm, "http", path, strlen(path), page, sizeof(page) - 1,
                       0, &answer) < 0) {
            errx(1, "%s: %s", path, specvm_strerror(errno));
        }
        page[answer.length] = '\0';

        /* If the page is a wrong prediction, nobody ever sees this. */
        fputs(page, stdout);
        snprintf(path, sizeof(path), "%.*s", (int)strcspn(page, "\n"), page);
    }
    fflush(stdout);
    if (vm < 0 || specvm_barrier(vm) < 0) {
        errx(1, "%s", specvm_strerror(errno));
    }
    return 0;
}
