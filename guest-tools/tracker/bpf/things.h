/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * From an inode, a socket or a descriptor to a struct thing.  This is the
 * allowlist of objects.  Both ends of a channel have the same key.
 */
#ifndef SPECVM_TRACKER_THINGS_H
#define SPECVM_TRACKER_THINGS_H

#include "objects.h"

#define THING_VOLATILE 0x01 /* a file that no disk is behind */
#define THING_OVERLAY 0x02
#define THING_MAPPED 0x04
#define THING_CONTENT 0x08 /* the change is one that a mapping shows */
#define THING_FLUSHES 0x10
#define THING_FAILED 0x20 /* a socket with an error from who knows where */
#define THING_DATAGRAM 0x40

/* Key spaces, beside those that a way names. */
enum {
    SPACE_TCP_CONNECT = WAY_COUNT,
    SPACE_TCP_LISTEN,
    SPACE_UDP_SENT,
};

static __always_inline bool carries_marks(const struct thing *thing)
{
    return thing->way != WAY_NONE && thing->way < WAY_DEVICE;
}

static __always_inline bool is_in_file_system(const struct thing *thing)
{
    return thing->way == WAY_FILE || thing->way == WAY_DIRECTORY;
}

static __always_inline void thing_set(struct thing *thing, enum way way,
                                      __u64 name)
{
    *thing = (struct thing){ .key = key_of(way, name), .way = way };
}

static __always_inline void thing_to_lock(struct thing *thing)
{
    thing->key = key_of(WAY_LOCK, thing->key);
    thing->way = WAY_LOCK;
}

/* Local file systems that change only through the hooks are tracked. */
static __always_inline void describe_inode(struct inode *inode,
                                           struct thing *thing, bool typed)
{
    struct super_block *super = PEEK(typed, inode, i_sb);
    __u32 type = PEEK(typed, inode, i_mode) & S_IFMT;
    __u64 generation = PEEK(typed, inode, i_generation);

    thing->device = PEEK(typed, super, s_dev);
    thing->detail = PEEK(typed, inode, i_ino);
    thing->key = key_of(generation << 32 | thing->device, thing->detail);
    thing->way = type == S_IFDIR ? WAY_DIRECTORY : WAY_FILE;
    thing->flags = 0;
    if (type == S_IFIFO) {
        thing->way = WAY_PIPE;
        return;
    }
    switch ((__u32)PEEK(typed, super, s_magic)) {
    case EXT4_SUPER_MAGIC:
    case XFS_SUPER_MAGIC:
    case BTRFS_SUPER_MAGIC:
    case F2FS_SUPER_MAGIC:
    case SQUASHFS_MAGIC:
    case EROFS_SUPER_MAGIC_V1:
        return;
    case TMPFS_MAGIC:
    case RAMFS_MAGIC:
    case HUGETLBFS_MAGIC:
        thing->flags = THING_VOLATILE;
        return;
    case OVERLAYFS_SUPER_MAGIC:
        thing->flags = THING_OVERLAY;
        return;
    case SOCKFS_MAGIC:
    case ANON_INODE_FS_MAGIC:
    case DEVPTS_SUPER_MAGIC:
        if (type != S_IFDIR) {
            thing->way = WAY_NONE; /* the inode says nothing of the channel */
            return;
        }
    }
    thing->key = 0;
    thing->way = WAY_OTHER_FILE;
}

/* Without addresses: a container's or a mapped one may differ between ends. */
static __always_inline __u64 tcp_key(__u16 port, __u16 other)
{
    return key_of(WAY_TCP,
                  port < other ? port << 16 | other : other << 16 | port);
}

static __always_inline void describe_unix(struct sock *sk, struct thing *thing,
                                          bool typed)
{
    __u64 address = typed ? address_of(sk) : (__u64)sk;
    bool is_datagram = PEEK(typed, sk, sk_type) == SOCK_DGRAM;

    if (!is_datagram) {
        address += (__u64)FETCH((struct unix_sock *)address, peer);
    }
    thing_set(thing, WAY_UNIX, address);
    thing->flags = is_datagram ? THING_DATAGRAM : 0;
}

static __always_inline void describe_socket(struct sock *sk,
                                            struct thing *thing, bool typed)
{
    __u16 family = PEEK(typed, sk, __sk_common.skc_family);
    __u16 protocol, type, port, peer_port;

    if (family == AF_UNIX) {
        describe_unix(sk, thing, typed);
        thing->flags |= PEEK(typed, sk, sk_err) ? THING_FAILED : 0;
        return;
    }
    *thing = (struct thing){ .way = WAY_OTHER_SOCKET, .detail = family };
    if (family != AF_INET && family != AF_INET6) {
        return;
    }
    protocol = PEEK(typed, sk, sk_protocol);
    type = PEEK(typed, sk, sk_type);

    /* A connection that has ended keeps only this copy of its port. */
    port = PEEK(typed, sk, __sk_common.skc_num);
    if (!port) {
        port = bpf_ntohs(FETCH((struct inet_sock *)sk, inet_sport));
    }

    if (type == SOCK_STREAM && protocol == IPPROTO_TCP) {
        peer_port = bpf_ntohs(PEEK(typed, sk, __sk_common.skc_dport));
        thing->way = WAY_TCP;
        thing->detail = port;
        thing->key = peer_port ? tcp_key(port, peer_port)
                               : key_of(SPACE_TCP_LISTEN, port);
    } else if (type == SOCK_DGRAM && protocol == IPPROTO_UDP) {
        thing_set(thing, WAY_UDP, port);
        thing->detail = port;
        thing->flags = THING_DATAGRAM;
        thing->flags |= PEEK(typed, sk, sk_err) ? THING_FAILED : 0;
    } else {
        return;
    }
    if (!port) {
        thing->key = key_of(thing->way, address_of(sk));
    }
}

static __always_inline void describe_device(struct file *file, __u32 number,
                                            struct thing *thing)
{
    /* null, zero, full, random and urandom */
    const __u32 mute_minors = 1 << 3 | 1 << 5 | 1 << 7 | 1 << 8 | 1 << 9;
    __u32 major = number >> MINOR_BITS, minor = number % (1 << MINOR_BITS);
    struct tty_file_private *opened;
    struct tty_struct *tty, *other;

    *thing = (struct thing){ .way = WAY_DEVICE, .detail = number };
    if (major == MEM_MAJOR && minor < 32 && mute_minors >> minor & 1) {
        thing->way = WAY_NONE;
    } else if (major == PTY_SLAVE_MAJOR ||
               (major == TTYAUX_MAJOR && minor <= 2)) {
        opened = FETCH(file, private_data);
        tty = FETCH(opened, tty);
        other = FETCH(tty, link);
        if (other) {
            thing_set(thing, WAY_PTY, (__u64)tty + (__u64)other);
        }
    }
}

/* These files share one inode, so only their names tell them apart. */
static __always_inline __u64 anonymous_name(struct file *file)
{
    struct dentry *dentry = FETCH(file, f_path.dentry);

    return load_word(FETCH(dentry, d_name.name));
}

#define NAME_STARTS(name, text) ((name) == *(const __u64 *)(text))

static __always_inline void describe_anonymous(struct file *file,
                                               struct thing *thing)
{
    __u64 name = anonymous_name(file);
    __u64 object = (__u64)FETCH(file, private_data);

    if (NAME_STARTS(name, "[eventpoll]")) {
        thing_set(thing, WAY_EPOLL, object);
    } else if (NAME_STARTS(name, "[timerfd]")) {
        thing_set(thing, WAY_EVENT, object);
    } else if (NAME_STARTS(name, "[eventfd]")) {
        thing_set(thing,
                  READ_ONCE(records.has_async_io) ? WAY_DEVICE : WAY_EVENT,
                  object);
    } else if (NAME_STARTS(name, "[signalfd]")) {
        thing_set(thing, WAY_NONE, 0); /* the signal has brought its marks */
    } else {
        /* An answer to seccomp, fanotify or a user fault lets another go on. */
        thing_set(thing, WAY_OTHER_FILE, 0);
    }
}

/* @address is that of a struct file, or 0. */
__noinline int describe_file(__u64 address, struct thing *thing)
{
    struct file *file = (struct file *)address;
    struct socket *socket;
    struct inode *inode;

    if (!thing) {
        return 0;
    }
    if (!file) {
        thing_set(thing, WAY_DEVICE, 0);
        return 0;
    }
    inode = FETCH(file, f_inode);
    switch (FETCH(inode, i_mode) & S_IFMT) {
    case S_IFSOCK:
        socket = FETCH(file, private_data);
        describe_socket(FETCH(socket, sk), thing, false);
        break;
    case S_IFCHR:
        describe_device(file, FETCH(inode, i_rdev), thing);
        break;
    case S_IFBLK:
        thing_set(thing, WAY_OTHER_FILE, 0);
        break;
    default:
        describe_inode(inode, thing, false);
        if (thing->way == WAY_NONE) {
            describe_anonymous(file, thing);
        }
    }
    return 0;
}

static __always_inline struct fdtable *current_descriptors(void)
{
    return bpf_get_current_task_btf()->files->fdt;
}

/* The address of the current task's file @fd, or 0. */
__noinline __u64 file_of(__u32 fd)
{
    struct fdtable *table = current_descriptors();

    return fd < table->max_fds ? load_word(table->fd + fd) : 0;
}

/* Whether another process may see this file's position move. */
static __always_inline bool shares_position(struct file *file, bool typed)
{
    struct file___ref *newer = (void *)file;

    if (bpf_core_field_exists(file->f_count)) {
        return PEEK(typed, file, f_count.counter) > 1;
    }
    return !bpf_core_field_exists(newer->f_ref) ||
           PEEK(typed, newer, f_ref.refcnt.counter) != 0;
}

#endif
