/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * Starts the tracker: attaches its hooks, adopts the tasks that are there, and
 * only then hands it to the driver.  Hints begin with that last step.
 */

#include <bpf/bpf.h>
#include <bpf/btf.h>
#include <bpf/libbpf.h>
#include <err.h>
#include <errno.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "device.h"
#include "inspect.h"
#include "tracker-object.h"
#include "tracker.h"

#define SEE_VERBOSE "'specvm-guest start --verbose' shows more."

static int print_to_stderr(enum libbpf_print_level level, const char *format,
                           va_list arguments)
{
    return level == LIBBPF_DEBUG ? 0 : vfprintf(stderr, format, arguments);
}

static struct bpf_program *program_named(struct bpf_object *object,
                                         const char *name)
{
    return bpf_object__find_program_by_name(object, name);
}

/* Returns -1 if the kernel has no such function. */
static int parameter_count(const struct btf *kernel, const char *function)
{
    int id = btf__find_by_name_kind(kernel, function, BTF_KIND_FUNC);

    if (id < 0) {
        return -1;
    }
    return btf_vlen(btf__type_by_id(kernel, btf__type_by_id(kernel, id)->type));
}

/* Picks the programs that fit the kernel.  Returns whether io_uring's do. */
static bool choose_programs(struct bpf_object *object)
{
    struct btf *kernel = btf__load_vmlinux_btf();
    bool has_release, has_requests;
    int setattr;

    if (!kernel) {
        errx(EXIT_FAILURE, "this kernel has no BTF. Use Debian's, or build one "
                           "with CONFIG_DEBUG_INFO_BTF.");
    }
    setattr = parameter_count(kernel, "bpf_lsm_inode_setattr");
    if (setattr < 0) {
        errx(EXIT_FAILURE, "this kernel has no BPF LSM. Use Debian's, or build "
                           "one with CONFIG_BPF_LSM.");
    }

    /* Before this function came, a preempted LSM program was skipped too. */
    if (parameter_count(kernel, "__bpf_prog_enter_recur") < 0) {
        errx(EXIT_FAILURE, "this kernel may skip LSM hooks. Use Linux 6.2 or "
                           "later, or a current 6.1.");
    }
    has_release = parameter_count(kernel, "bpf_lsm_file_release") > 0;
    has_requests =
        btf__find_by_name_kind(kernel, "btf_trace_io_uring_submit_req",
                               BTF_KIND_TYPEDEF) > 0;
    btf__free(kernel);

    bpf_program__set_autoload(
        program_named(object, setattr == 2 ? "on_old_setattr" : "on_setattr"),
        true);
    bpf_program__set_autoload(program_named(object, "on_release"), has_release);
    bpf_program__set_autoload(program_named(object, "on_ring_request"),
                              has_requests);
    return has_release && has_requests;
}

static int map_fd(struct bpf_object *object, const char *name)
{
    return bpf_object__find_map_fd_by_name(object, name);
}

static struct tracker_records *load(struct bpf_object *object,
                                    const struct tracker_options *options)
{
    bool can_track_io_uring = choose_programs(object);
    struct tracker_records *records;

    if (options->max_tasks) {
        bpf_map__set_max_entries(bpf_object__find_map_by_name(object, "tasks"),
                                 options->max_tasks);
    }
    if (bpf_object__load(object)) {
        errx(EXIT_FAILURE, "the kernel refuses the tracker: %s. " SEE_VERBOSE,
             strerror(errno));
    }
    records = records_map(map_fd(object, ".bss"), true);
    records->layout = RECORDS_LAYOUT;
    records->can_track_io_uring = can_track_io_uring;
    records->domains[KERNEL_DOMAIN].shares_memory = true;
    for (int source = 0; source < SPECVM_SOURCES; source++) {
        records->domains[KERNEL_DOMAIN].needs.marks.of[source] =
            SPECVM_MARK_ALL;
    }
    return records;
}

static int attach(struct bpf_program *program)
{
    struct bpf_link *link = bpf_program__attach(program);

    if (!link) {
        errx(EXIT_FAILURE, "cannot attach to %s: %s. " SEE_VERBOSE,
             bpf_program__section_name(program), strerror(errno));
    }
    return bpf_link__fd(link);
}

/* The kernel's own link would skip these for a task that preempts them. */
static bool is_run_by_driver(struct bpf_program *program)
{
    static const char *const names[] = { "on_call", "on_return", "on_exit",
                                         "on_ring_request" };

    for (size_t i = 0; i < sizeof(names) / sizeof(*names); i++) {
        if (strcmp(bpf_program__name(program), names[i]) == 0) {
            return true;
        }
    }
    return false;
}

static void give_to_driver(int device, struct bpf_program *program)
{
    if (ioctl(device, SPECVM_IOC_HOOK, bpf_program__fd(program)) == 0) {
        return;
    }
    if (errno == ENOTTY) {
        errx(EXIT_FAILURE, "the loaded driver is older than this program. "
                           "Reboot, or load the module specvm anew.");
    }
    err(EXIT_FAILURE, "the driver refuses %s",
        bpf_program__section_name(program));
}

/*
 * Returns how many @links there are.  The hooks that end a record go first, and
 * on_fork, which makes the first records, goes last.
 */
static unsigned attach_hooks(struct bpf_object *object, int device, int *links)
{
    struct bpf_program *last = program_named(object, "on_fork"), *program;
    unsigned count = 0;

    bpf_object__for_each_program(program, object) {
        if (!bpf_program__autoload(program) || program == last ||
            bpf_program__expected_attach_type(program) == BPF_TRACE_ITER) {
            continue;
        }
        if (is_run_by_driver(program)) {
            give_to_driver(device, program);
        } else {
            links[count++] = attach(program);
        }
    }
    links[count++] = attach(last);
    return count;
}

static void iterate(int link)
{
    int iterator = bpf_iter_create(link);
    ssize_t result;
    char nothing;

    do {
        result = read(iterator, &nothing, 1);
    } while (result < 0 && (errno == EAGAIN || errno == EINTR));
    if (result < 0) {
        err(EXIT_FAILURE, "cannot list the running tasks");
    }
    close(iterator);
}

static void adopt(struct bpf_object *object, struct tracker_records *records)
{
    int tasks = attach(program_named(object, "adopt_tasks"));
    int mappings = attach(program_named(object, "adopt_mappings"));

    iterate(tasks);
    iterate(mappings);
    records->adopts_watchers = true;
    iterate(mappings);

    /* Again, for those whose fork was under way. */
    iterate(tasks);
    iterate(mappings);
    __atomic_store_n(&records->has_started, true, __ATOMIC_SEQ_CST);
}

int tracker_start(const struct tracker_options *options)
{
    LIBBPF_OPTS(bpf_object_open_opts, open_options, .object_name = "specvm");
    int links[SPECVM_MAX_LINKS];
    struct specvm_tracker tracker = { .link_fds = (uintptr_t)links };
    struct tracker_records *records;
    struct specvm_status status;
    struct bpf_object *object;
    int device = device_open(&status);
    struct stat ignored;

    if (status.flags & SPECVM_STATUS_TRACKING) {
        return EXIT_SUCCESS;
    }
    libbpf_set_print(options->verbose ? print_to_stderr : NULL);
    object = bpf_object__open_mem(tracker_object, sizeof(tracker_object) - 1,
                                  &open_options);
    if (!object) {
        err(EXIT_FAILURE, "cannot read the tracker's programs");
    }
    records = load(object, options);
    tracker.link_count = attach_hooks(object, device, links);

    /* Attaching succeeds even if the kernel never calls these hooks. */
    stat("/", &ignored);
    if (!__atomic_load_n(&records->has_seen_hook, __ATOMIC_SEQ_CST)) {
        errx(EXIT_FAILURE, "the kernel's BPF LSM is off. Add 'bpf' to lsm= on "
                           "the kernel's command line, and reboot.");
    }
    adopt(object, records);
    if (records->fallback) {
        errx(EXIT_FAILURE, "%s", fallback_text(records->fallback));
    }

    tracker.state_map_fd = map_fd(object, ".data.specvm");
    tracker.socket_map_fd = map_fd(object, "socket_marks");
    if (ioctl(device, SPECVM_IOC_TRACK, &tracker) < 0 && errno != EBUSY) {
        err(EXIT_FAILURE, "the driver refuses the tracker");
    }
    return EXIT_SUCCESS;
}

int tracker_stop(void)
{
    struct specvm_status status;

    if (ioctl(device_open(&status), SPECVM_IOC_UNTRACK) < 0 &&
        errno != ENOENT) {
        err(EXIT_FAILURE, "cannot stop the tracker");
    }
    return EXIT_SUCCESS;
}
