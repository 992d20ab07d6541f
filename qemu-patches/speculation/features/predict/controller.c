/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The controller that runs the resolvers. */
#include "qemu/osdep.h"
#include "qapi/clone-visitor.h"
#include "qapi/error.h"
#include "qapi/qapi-builtin-visit.h"
#include "qapi/qapi-commands-speculation-predict.h"
#include "qemu/bswap.h"
#include "speculation/base/config.h"
#include "speculation/base/controller-link.h"
#include "speculation/features/predict/controller.h"

#define DEFAULT_DEADLINE_MS 30000
#define MAX_DEADLINE_MS 600000
#define DEFAULT_RATE 10000
#define MAX_RATE 1000000

enum {
    MESSAGE_QUESTION = 1,
    MESSAGE_RELEASE,
    MESSAGE_FORGET,
    MESSAGE_PREDICTION,
    MESSAGE_ANSWER,
};

/* Begins every payload.  Little-endian. */
typedef struct Head {
    uint64_t serial;
    uint32_t flags;   /* QuestionFlags, or one of these two */
    uint32_t outcome; /* of an answer */
} Head;

#define ANSWER_EQUIVALENT 1
#define FORGET_LATE 1

static const ControllerOps *ops;
static ControllerLink *connection;
static int64_t current_deadline_ms = DEFAULT_DEADLINE_MS;
static int64_t current_rate = DEFAULT_RATE;
static strList *current_exempt;

void controller_init(const ControllerOps *new_ops)
{
    ops = new_ops;
}

bool controller_is_present(void)
{
    return connection;
}

int64_t controller_deadline_ms(void)
{
    return current_deadline_ms;
}

int64_t controller_max_rate(void)
{
    return current_rate;
}

const strList *controller_exempt(void)
{
    return current_exempt;
}

void controller_ask(uint64_t serial, QuestionFlags flags,
                    const char resolver[SPECVM_RESOLVER_SIZE], GBytes *question)
{
    Head head = { cpu_to_le64(serial), cpu_to_le32(flags) };
    struct iovec parts[] = {
        { &head, sizeof(head) },
        { (void *)resolver, SPECVM_RESOLVER_SIZE },
        { (void *)g_bytes_get_data(question, NULL),
          g_bytes_get_size(question) },
    };

    controller_link_send(connection, MESSAGE_QUESTION, parts, ARRAY_SIZE(parts),
                         NULL, 0);
}

static void controller_tell(uint16_t type, uint64_t serial, uint32_t flags)
{
    Head head = { cpu_to_le64(serial), cpu_to_le32(flags) };

    controller_link_send(connection, type,
                         &(struct iovec){ &head, sizeof(head) }, 1, NULL, 0);
}

void controller_release(uint64_t serial)
{
    controller_tell(MESSAGE_RELEASE, serial, 0);
}

void controller_forget(uint64_t serial, bool is_late)
{
    controller_tell(MESSAGE_FORGET, serial, is_late ? FORGET_LATE : 0);
}

static bool controller_message(void *opaque, uint16_t type,
                               const uint8_t *payload, size_t length)
{
    g_autoptr(GBytes) body = NULL;
    uint64_t serial;
    uint32_t flags, outcome;

    if (length < sizeof(Head) || length - sizeof(Head) > SPECVM_ANSWER_MAX) {
        return false;
    }
    serial = ldq_le_p(payload + offsetof(Head, serial));
    flags = ldl_le_p(payload + offsetof(Head, flags));
    outcome = ldl_le_p(payload + offsetof(Head, outcome));
    body = g_bytes_new(payload + sizeof(Head), length - sizeof(Head));

    if (type == MESSAGE_PREDICTION && !flags && !outcome) {
        ops->predicted(serial, body);
    } else if (type == MESSAGE_ANSWER && outcome == SPECVM_ANSWERED &&
               flags <= ANSWER_EQUIVALENT) {
        ops->answered(serial, outcome, body, flags);
    } else if (type == MESSAGE_ANSWER && outcome > SPECVM_ANSWERED &&
               outcome <= SPECVM_FAILED && !flags) {
        ops->answered(serial, outcome, body, false);
    } else {
        return false;
    }
    return true;
}

static void controller_closed(void *opaque)
{
    g_clear_pointer(&connection, controller_link_free);
    ops->left();
}

static bool exempt_check(const strList *names, Error **errp)
{
    for (; names; names = names->next) {
        const strList *allowed = spec_config->allow;

        while (allowed && !g_str_equal(allowed->value, names->value)) {
            allowed = allowed->next;
        }
        if (!allowed) {
            error_setg(errp,
                       "Cannot exempt '%s' from predictions. Name a channel "
                       "as the object's allow property does",
                       names->value);
            return false;
        }
    }
    return true;
}

void qmp_speculation_resolve(const char *fd, bool has_deadline_ms,
                             int64_t deadline_ms, bool has_max_rate,
                             int64_t max_rate, bool has_exempt, strList *exempt,
                             Error **errp)
{
    static const ControllerLinkOps link_ops = {
        .message = controller_message,
        .closed = controller_closed,
    };

    deadline_ms = has_deadline_ms ? deadline_ms : DEFAULT_DEADLINE_MS;
    max_rate = has_max_rate ? max_rate : DEFAULT_RATE;
    if (!spec_qmp_check_object(errp) || !exempt_check(exempt, errp)) {
        return;
    }
    if (!ops) {
        error_setg(errp, "This VM may not ask for predictions. Start it with "
                         "-device specvm-pci,predictions=on, or after 'specvm "
                         "enable --predictions'");
    } else if (connection) {
        error_setg(errp, "Another controller answers this VM's questions. End "
                         "that one first");
    } else if (deadline_ms < 1 || deadline_ms > MAX_DEADLINE_MS) {
        error_setg(errp,
                   "Parameter 'deadline-ms' must be from 1 to %d (10 minutes)",
                   MAX_DEADLINE_MS);
    } else if (max_rate < 1 || max_rate > MAX_RATE) {
        error_setg(errp, "Parameter 'max-rate' must be from 1 to %d", MAX_RATE);
    } else if ((connection = controller_link_open(fd, &link_ops, NULL, errp))) {
        current_deadline_ms = deadline_ms;
        current_rate = max_rate;
        qapi_free_strList(current_exempt);
        current_exempt = QAPI_CLONE(strList, exempt);
        ops->arrived();
    }
}
