/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* libspecvm: the driver's calls, as functions. */

#include "specvm.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/ioctl.h>

#include "specvm-calls.h"
#include "specvm-driver.h"

_Static_assert(SPECVM_MAX_QUESTION == SPECVM_QUESTION_MAX &&
                   SPECVM_MAX_ANSWER == SPECVM_ANSWER_MAX &&
                   SPECVM_MAX_OPEN == SPECVM_LISTED_MAX,
               "specvm.h has the device's limits");

static const int outcome_errors[] = {
    [SPECVM_NO_RESOLVER] = ENOENT,     [SPECVM_REFUSED] = EPERM,
    [SPECVM_FAILED] = EREMOTEIO,       [SPECVM_DISABLED] = EOPNOTSUPP,
    [SPECVM_MALFORMED] = EINVAL,       [SPECVM_BUSY] = EAGAIN,
    [SPECVM_NO_CONTROLLER] = ENOTCONN, [SPECVM_TIMED_OUT] = ETIMEDOUT,
    [SPECVM_TOO_LARGE] = ERANGE,       [SPECVM_NOT_OPEN] = ESRCH,
    [SPECVM_ENCLOSES_OTHERS] = EBUSY,
};

static int fail(int error)
{
    errno = error;
    return -1;
}

static int call(int vm, struct specvm_call_args *args)
{
    size_t known = sizeof(outcome_errors) / sizeof(*outcome_errors);
    uint32_t outcome;

    if (ioctl(vm, SPECVM_IOC_CALL, args) < 0) {
        return -1;
    }
    outcome = args->reply.outcome;
    if (outcome != SPECVM_ANSWERED) {
        return fail(outcome < known ? outcome_errors[outcome] : EPROTO);
    }
    return 0;
}

int specvm_open(void)
{
    int vm = open(SPECVM_PREDICT_PATH, O_RDWR | O_CLOEXEC);

    return vm < 0 && errno == ENOENT ? fail(ENODEV) : vm;
}

int specvm_ask(int vm, const char *resolver, const void *question,
               size_t length, void *buffer, size_t capacity, unsigned flags,
               struct specvm_answer *answer)
{
    struct specvm_call_args args = {
        .request.operation = SPECVM_CALL_ASK,
        .request.flags = flags & SPECVM_EXACT ? SPECVM_CALL_EXACT : 0,
        .request.question_length = length,
        .request.capacity =
            capacity < SPECVM_MAX_ANSWER ? capacity : SPECVM_MAX_ANSWER,
        .question = (uintptr_t)question,
        .answer = (uintptr_t)buffer,
    };
    int result;

    *answer = (struct specvm_answer){ 0 };
    if (flags & ~SPECVM_EXACT || strlen(resolver) >= SPECVM_RESOLVER_SIZE) {
        return fail(EINVAL);
    }
    if (length > SPECVM_MAX_QUESTION) {
        return fail(EMSGSIZE);
    }
    strcpy(args.request.resolver, resolver);

    result = call(vm, &args);
    answer->length = args.reply.length;
    answer->prediction = args.reply.prediction;
    answer->corrected = args.reply.flags & SPECVM_REPLY_CORRECTED;
    return result;
}

int specvm_barrier(int vm)
{
    return ioctl(vm, SPECVM_IOC_BARRIER);
}

int specvm_list(int vm, struct specvm_speculation *list, size_t count)
{
    struct specvm_listed listed[SPECVM_LISTED_MAX];
    struct specvm_call_args args = {
        .request.operation = SPECVM_CALL_LIST,
        .request.capacity = sizeof(listed),
        .answer = (uintptr_t)listed,
    };
    size_t open;

    if (call(vm, &args) < 0) {
        return -1;
    }
    open = args.reply.length / sizeof(*listed);
    for (size_t i = 0; i < open && i < count; i++) {
        list[i] = (struct specvm_speculation){
            .id = listed[i].mark,
            .age_ms = listed[i].age_ms,
            .is_prediction = listed[i].flags & SPECVM_LISTED_PREDICTION,
        };
    }
    return open;
}

int specvm_abort(int vm, uint64_t prediction)
{
    struct specvm_call_args args = {
        .request.operation = SPECVM_CALL_ABORT,
        .request.prediction = prediction,
    };

    return call(vm, &args) < 0 ? -1 : fail(EPROTO);
}

const char *specvm_strerror(int error)
{
    switch (error) {
    case ENODEV:
        return "there is no " SPECVM_PREDICT_PATH ". Give the VM '-device "
               "specvm-pci,predictions=on', and run 'modprobe specvm'";
    case EACCES:
        return "permission denied. Join the group specvm-predict";
    case EOPNOTSUPP:
        return "the host does not allow predictions. Run 'specvm enable "
               "--predictions' there, or give specvm-pci predictions=on";
    case ENOTCONN:
        return "nobody answers questions. Run 'specvm predict' on the host";
    case ENOENT:
        return "the host has no resolver of that name";
    case EPERM:
        return "the resolver does not take this question";
    case EREMOTEIO:
        return "the resolver could not get the answer";
    case ETIMEDOUT:
        return "no answer came before the host's deadline";
    case EAGAIN:
        return "the VM asks too much at once. Try again later";
    case EINVAL:
        return "the call is malformed. A resolver's name has 1 to 31 ASCII "
               "characters, and no space";
    case EMSGSIZE:
        return "the question is longer than 64 KiB";
    case ERANGE:
        return "the answer does not fit. Ask again with a larger buffer";
    case ESRCH:
        return "no such prediction is open";
    case EBUSY:
        return "that would undo a speculation of the host's own";
    default:
        return strerror(error);
    }
}
