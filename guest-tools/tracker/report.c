/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The verbs "status" and "why". */

#include <err.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "inspect.h"
#include "story.h"
#include "tracker.h"

/* One open mark that a process's output waits for. */
struct wait {
    int source;
    unsigned long long mark, committed;
    bool is_vm_wide;
    bool is_lasting; /* it will wait for each later mark too */
    struct story story;
};

static const char *state_name(const struct view *view)
{
    if (!view->records) {
        return "off";
    }
    return view->records->fallback ? "fallback" : "on";
}

static void print_state(const struct view *view)
{
    if (!view->records) {
        puts("The tracker is off, so all output waits for the whole VM. "
             "Run 'specvm-guest start'.");
    } else if (view->records->fallback) {
        printf("All output waits for the whole VM: %s\n",
               fallback_text(view->records->fallback));
    }
}

static void print_state_json(const struct view *view)
{
    printf("\"tracker\": \"%s\"", state_name(view));
    if (view->records && view->records->fallback) {
        printf(", \"reason\": \"%s\"", fallback_text(view->records->fallback));
    }
}

static bool is_hinted(const struct view *view, int source)
{
    return view->records && !view->records->fallback &&
           view->status.page.hinted_sources >> source & 1 &&
           view->status.floor.of[source] != SPECVM_MARK_ALL;
}

static void print_status_json(const struct view *view)
{
    const struct specvm_page *page = &view->status.page;

    putchar('{');
    print_state_json(view);
    if (view->records) {
        printf(
            ", \"tasks\": %u, \"address-spaces\": %u, \"skipped-hooks\": %llu",
            view_task_count(view), view_domain_count(view), view->skipped_runs);
    }
    printf(", \"marks\": {");
    for (int source = 0; source < SPECVM_SOURCES; source++) {
        printf("%s\"%s\": {\"latest\": %llu, \"committed\": %llu, "
               "\"hinted\": %s}",
               source ? ", " : "", source_names[source],
               page->latest.of[source], page->committed.of[source],
               is_hinted(view, source) ? "true" : "false");
    }
    puts("}}");
}

int tracker_status(bool as_json)
{
    struct view view;

    view_open(&view);
    if (as_json) {
        print_status_json(&view);
        return EXIT_SUCCESS;
    }
    print_state(&view);
    if (view.records && !view.records->fallback) {
        printf("The tracker is on, and follows %u tasks.\n",
               view_task_count(&view));
    }
    printf("%-8s %12s %12s  %s\n", "SOURCE", "LATEST", "COMMITTED", "HINTS");
    for (int source = 0; source < SPECVM_SOURCES; source++) {
        printf("%-8s %12llu %12llu  %s\n", source_names[source],
               view.status.page.latest.of[source],
               view.status.page.committed.of[source],
               is_hinted(&view, source) ? "on" : "off");
    }
    return EXIT_SUCCESS;
}

/* The process that has @pid as one of its threads. */
static pid_t process_of(pid_t pid)
{
    char path[64], line[256];
    pid_t process = pid;
    FILE *status;

    snprintf(path, sizeof(path), "/proc/%d/status", pid);
    status = fopen(path, "r");
    if (!status) {
        errx(EXIT_FAILURE, "there is no process %d.", pid);
    }
    while (fgets(line, sizeof(line), status)) {
        sscanf(line, "Tgid: %d", &process);
    }
    fclose(status);
    return process;
}

/* Returns whether output of the process would wait for @source now. */
static bool find_wait(const struct view *view, const struct dependency *own,
                      int source, struct wait *wait)
{
    const struct specvm_page *page = &view->status.page;
    __u64 mark = own->marks.of[source], floor = view->status.floor.of[source];
    __u32 step = own->steps[source];

    *wait = (struct wait){
        .source = source,
        .committed = page->committed.of[source],
        .story.is_whole = true,
    };
    if (view->records && floor > mark) {
        struct dependency all = view_dependency(view, FLOOR_DOMAIN);

        wait->is_vm_wide = true;
        mark = floor;
        step = all.marks.of[source] == floor ? all.steps[source] : 0;
    }

    /* The host ignores hints of this source, unless they say "all" anyway. */
    if (!is_hinted(view, source) && mark != SPECVM_MARK_ALL) {
        wait->is_vm_wide = true;
        mark = SPECVM_MARK_ALL;
        step = 0;
    }
    wait->is_lasting = mark == SPECVM_MARK_ALL;
    wait->mark = wait->is_lasting ? page->latest.of[source] : mark;
    if (step) {
        story_read(&wait->story, view->records, step);
    }
    return wait->mark > wait->committed;
}

static void print_wait(pid_t pid, const struct wait *wait)
{
    const struct step *last = &wait->story.steps[0];

    printf("%d waits for %s mark %llu (committed: %llu)%s%s", pid,
           source_names[wait->source], wait->mark, wait->committed,
           wait->is_lasting ? " and each later one" : "",
           wait->is_vm_wide ? ", as the whole VM does" : "");
    puts(wait->story.length || !wait->story.is_whole ? ":" : ".");
    story_print(&wait->story);

    /* These steps are another process's by nature. */
    if (wait->story.length && !wait->is_vm_wide && last->pid != (__u32)pid &&
        last->way != WAY_FORK && last->way != WAY_EXIT &&
        last->way != WAY_SIGNAL && last->way != WAY_KERNEL_SIGNAL) {
        printf("  %d shares memory with it, or did\n", pid);
    }
}

static void print_wait_json(const struct wait *wait)
{
    printf("{\"source\": \"%s\", \"mark\": %llu, \"committed\": %llu, "
           "\"vm-wide\": %s, \"lasting\": %s, ",
           source_names[wait->source], wait->mark, wait->committed,
           wait->is_vm_wide ? "true" : "false",
           wait->is_lasting ? "true" : "false");
    story_print_json(&wait->story);
    putchar('}');
}

int tracker_why(pid_t pid, bool as_json)
{
    struct wait waits[SPECVM_SOURCES];
    struct dependency own = {};
    struct view view;
    int count = 0;

    pid = process_of(pid);
    view_open(&view);
    if (view.records && !view.records->fallback) {
        __u32 domain = view_domain_of(&view, pid);

        /* Kernel threads have no state of their own. */
        own = view_dependency(&view, domain ? domain : KERNEL_DOMAIN);
    }
    for (int source = 0; source < SPECVM_SOURCES; source++) {
        count += find_wait(&view, &own, source, &waits[count]);
    }

    if (as_json) {
        printf("{\"pid\": %d, ", pid);
        print_state_json(&view);
        printf(", \"waits\": [");
        for (int i = 0; i < count; i++) {
            printf("%s", i ? ", " : "");
            print_wait_json(&waits[i]);
        }
        puts("]}");
        return EXIT_SUCCESS;
    }
    print_state(&view);
    for (int i = 0; i < count; i++) {
        print_wait(pid, &waits[i]);
    }
    if (!count) {
        printf("%d waits for nothing.\n", pid);
    }
    return EXIT_SUCCESS;
}
