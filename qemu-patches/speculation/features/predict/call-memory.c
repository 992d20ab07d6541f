/* SPDX-License-Identifier: GPL-2.0-or-later */
/* A struct specvm_call in the guest's RAM. */
#include "qemu/osdep.h"
#include "hw/pci/pci_device.h"
#include "qemu/log.h"
#include "speculation/features/predict/call-memory.h"

#define FIELD_ADDRESS(memory, field) \
    ((memory)->address + offsetof(struct specvm_call, field))

static bool memory_copy(CallMemory *memory, uint64_t address, void *buffer,
                        size_t size, DMADirection direction)
{
    if (pci_dma_rw(memory->device, address, buffer, size, direction,
                   (MemTxAttrs){ .memory = true }) != MEMTX_OK) {
        qemu_log_mask(LOG_GUEST_ERROR,
                      "specvm: a call names 0x%" PRIx64 ", which is not RAM\n",
                      address);
        return false;
    }
    return true;
}

static bool memory_copy_pages(CallMemory *memory, uint8_t *buffer, size_t size,
                              DMADirection direction)
{
    for (size_t done = 0; done < size; done += SPECVM_CALL_PAGE_SIZE) {
        if (!memory_copy(memory, memory->pages[done / SPECVM_CALL_PAGE_SIZE],
                         buffer + done, MIN(size - done, SPECVM_CALL_PAGE_SIZE),
                         direction)) {
            return false;
        }
    }
    return true;
}

bool call_memory_open(CallMemory *memory, PCIDevice *device, uint64_t address)
{
    uint32_t outcome;

    *memory = (CallMemory){ .device = device, .address = address };
    return address && QEMU_IS_ALIGNED(address, SPECVM_CALL_ALIGN) &&
           memory_copy(memory, FIELD_ADDRESS(memory, request), &memory->request,
                       sizeof(memory->request), DMA_DIRECTION_TO_DEVICE) &&
           memory_copy(memory, FIELD_ADDRESS(memory, reply.outcome), &outcome,
                       sizeof(outcome), DMA_DIRECTION_TO_DEVICE) &&
           outcome == SPECVM_PENDING;
}

/* Also clears what follows the name, so that nothing else travels with it. */
static bool resolver_name_check(char name[SPECVM_RESOLVER_SIZE])
{
    size_t length = 0;

    while (length < SPECVM_RESOLVER_SIZE && g_ascii_isgraph(name[length])) {
        length++;
    }
    if (!length || length == SPECVM_RESOLVER_SIZE || name[length]) {
        return false;
    }
    memset(name + length, 0, SPECVM_RESOLVER_SIZE - length);
    return true;
}

static bool request_check(struct specvm_request *request)
{
    if (request->question_length > SPECVM_QUESTION_MAX ||
        request->capacity > SPECVM_ANSWER_MAX) {
        return false;
    }
    switch (request->operation) {
    case SPECVM_CALL_ASK:
        return !(request->flags & ~SPECVM_CALL_EXACT) && !request->prediction &&
               resolver_name_check(request->resolver);
    case SPECVM_CALL_ABORT:
    case SPECVM_CALL_LIST:
        return !request->flags && !request->question_length;
    default:
        return false;
    }
}

GBytes *call_memory_read(CallMemory *memory)
{
    size_t length = memory->request.question_length;
    size_t count = DIV_ROUND_UP(MAX(length, memory->request.capacity),
                                SPECVM_CALL_PAGE_SIZE);
    g_autofree uint8_t *question = NULL;

    if (!request_check(&memory->request)) {
        return NULL;
    }
    memory->pages = g_new(uint64_t, count);
    question = g_malloc(length);
    if (!memory_copy(memory, FIELD_ADDRESS(memory, pages), memory->pages,
                     count * sizeof(uint64_t), DMA_DIRECTION_TO_DEVICE) ||
        !memory_copy_pages(memory, question, length, DMA_DIRECTION_TO_DEVICE)) {
        return NULL;
    }
    return g_bytes_new_take(g_steal_pointer(&question), length);
}

void call_memory_write(CallMemory *memory, struct specvm_reply reply,
                       GBytes *answer)
{
    size_t size = 0;
    const void *bytes = answer ? g_bytes_get_data(answer, &size) : NULL;

    reply.length = MIN(size, memory->request.capacity);
    if (reply.outcome == SPECVM_ANSWERED && size > reply.length) {
        reply.outcome = SPECVM_TOO_LARGE;
        reply.length = size;
    } else if (!memory_copy_pages(memory, (uint8_t *)bytes, reply.length,
                                  DMA_DIRECTION_FROM_DEVICE)) {
        reply.outcome = SPECVM_MALFORMED;
        reply.length = 0;
    }
    memory_copy(memory, FIELD_ADDRESS(memory, reply), &reply,
                offsetof(struct specvm_reply, outcome),
                DMA_DIRECTION_FROM_DEVICE);
    memory_copy(memory, FIELD_ADDRESS(memory, reply.outcome), &reply.outcome,
                sizeof(reply.outcome), DMA_DIRECTION_FROM_DEVICE);
}

void call_memory_clear(CallMemory *memory)
{
    g_clear_pointer(&memory->pages, g_free);
}
