/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The name by which the journal knows a disk that is no file. */
#ifndef SPECULATION_STATE_DISK_IMAGE_ADDRESS_H
#define SPECULATION_STATE_DISK_IMAGE_ADDRESS_H

/*
 * For a node without children.  The result holds no secret, is the same
 * however the options were spelt, and is a file name that QEMU can open.
 */
char *address_of_node(BlockDriverState *bs);

#endif
