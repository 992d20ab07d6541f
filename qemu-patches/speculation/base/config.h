/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The properties of -object speculation. */
#ifndef SPECULATION_BASE_CONFIG_H
#define SPECULATION_BASE_CONFIG_H

#include "qapi/qapi-types-speculation-options.h"

#define SPEC_DEFAULT_SIZE UINT64_MAX

/* SpeculationProperties in the schema documents the members. */
typedef struct SpecConfig {
    char *journal;         /* NULL: beside the first writable image */
    uint64_t journal_size; /* SPEC_DEFAULT_SIZE unless it is given */
    bool xsync;
    bool rollback;
    bool eager_commit;
    bool mem_merge;
    bool fork;
    bool isolate;
    uint64_t history_limit; /* 0: by the VM's size */
    strList *allow;
    uint16List *early_explicit;
    uint16List *early_replica;
    uint64_t held_limit;
    uint64_t layer_limit; /* 0: the size of guest RAM */
    SpeculationRamBackend ram_backend;
} SpecConfig;

/*
 * NULL without the object.  Set before any chardev, disk, netdev or RAM is
 * created, and constant from then on.
 */
extern const SpecConfig *spec_config;

/* Set once QEMU exits, and drops what is open. */
extern bool spec_is_exiting;

/* For every QMP command.  Fails without the object, and once QEMU exits. */
bool spec_qmp_check_object(Error **errp);

#endif
