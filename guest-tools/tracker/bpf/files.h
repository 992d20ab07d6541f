/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The hooks for files, directories, pipes, terminals and mappings. */
#ifndef SPECVM_TRACKER_FILES_H
#define SPECVM_TRACKER_FILES_H

#include "sockets.h"

#define MAX_DESCRIPTORS 16384

static __always_inline void change_inode(struct task_state *task,
                                         struct inode *inode,
                                         struct thing *thing, __u32 flags)
{
    if (!is_in_file_system(thing)) {
        if (thing->way == WAY_NONE) {
            thing->way = WAY_OTHER_FILE;
        }
        task_use(task, thing, USE_WRITE);
        return;
    }
    if (inode->i_flags & S_SYNC || inode->i_sb->s_flags & SB_SYNCHRONOUS) {
        flags |= THING_FLUSHES;
    }
    if (thing->way == WAY_DIRECTORY &&
        (inode->i_flags & S_DIRSYNC || inode->i_sb->s_flags & SB_DIRSYNC)) {
        flags |= THING_FLUSHES;
    }
    thing->flags |= flags;

    /* A mapping that this misses is made later, and sees the change's count. */
    task_change(task, thing);
    if (flags & THING_CONTENT && inode->i_mapping->i_mmap.rb_root.rb_node) {
        thing->flags |= THING_MAPPED;
        task_change(task, thing);
    }
}

/* For a change whose success depends on what the inode is or holds. */
static __always_inline int change_dentry(struct dentry *dentry, __u32 flags)
{
    struct task_state *task = task_current();
    struct inode *inode = dentry->d_inode;
    struct thing thing = {};

    if (task && inode) {
        describe_inode(inode, &thing, true);
        task_use(task, &thing, USE_TAKE);
        change_inode(task, inode, &thing, flags);
    }
    return 0;
}

/*
 * Called for each directory on a path, and for what is opened.  Whoever adds or
 * removes a name asks for the right to write to its directory.
 */
SEC("lsm/inode_permission")
int BPF_PROG(on_permission, struct inode *inode, int mask)
{
    struct task_state *task = task_current();
    __u32 type = inode->i_mode & S_IFMT;
    struct thing thing = {};

    if (!task) {
        return 0;
    }
    describe_inode(inode, &thing, true);
    if (type == S_IFCHR && inode->i_rdev >> MINOR_BITS == PTY_SLAVE_MAJOR) {
        /* The master can tell, and there is no file yet to name the pair. */
        thing.way = WAY_OTHER_FILE;
        task_use(task, &thing, USE_WRITE);
        return 0;
    }

    /* Opening a FIFO wakes its other end. */
    task_use(task, &thing, type == S_IFIFO ? USE_READ : USE_TAKE);
    if (type == S_IFDIR && (mask & (MAY_WRITE | MAY_ACCESS)) == MAY_WRITE) {
        change_inode(task, inode, &thing, 0);
    }
    return 0;
}

SEC("lsm/inode_getattr")
int BPF_PROG(on_stat, const struct path *path)
{
    struct task_state *task = task_current();
    struct thing thing = {};

    if (!READ_ONCE(records.has_seen_hook)) {
        records.has_seen_hook = true;
    }
    describe_inode(path->dentry->d_inode, &thing, true);
    task_use(task, &thing, USE_TAKE);
    return 0;
}

/* The loader picks the one that fits the kernel. */
SEC("?lsm/inode_setattr")
int BPF_PROG(on_setattr, void *idmap, struct dentry *dentry, struct iattr *attr)
{
    return change_dentry(dentry,
                         attr->ia_valid & ATTR_SIZE ? THING_CONTENT : 0);
}

SEC("?lsm/inode_setattr")
int BPF_PROG(on_old_setattr, struct dentry *dentry, struct iattr *attr)
{
    return change_dentry(dentry,
                         attr->ia_valid & ATTR_SIZE ? THING_CONTENT : 0);
}

/* These change a link count and a time, which an open descriptor shows. */
SEC("lsm/inode_link")
int BPF_PROG(on_link, struct dentry *old)
{
    return change_dentry(old, 0);
}

SEC("lsm/inode_unlink")
int BPF_PROG(on_unlink, struct inode *directory, struct dentry *dentry)
{
    return change_dentry(dentry, 0);
}

SEC("lsm/inode_rmdir")
int BPF_PROG(on_rmdir, struct inode *directory, struct dentry *dentry)
{
    return change_dentry(dentry, 0);
}

SEC("lsm/inode_rename")
int BPF_PROG(on_rename, struct inode *from, struct dentry *moved,
             struct inode *to, struct dentry *replaced)
{
    change_dentry(moved, 0);
    return change_dentry(replaced, 0);
}

SEC("lsm/file_permission")
int BPF_PROG(on_read_write, struct file *file, int mask)
{
    struct inode *inode = file->f_inode;
    __u32 type = inode->i_mode & S_IFMT;
    struct task_state *task;
    struct thing thing = {};

    if (type == S_IFSOCK) {
        if (mask & MAY_WRITE) {
            socket_take_pages(file);
        }
        return 0;
    }
    task = task_current();
    if (!task) {
        return 0;
    }
    if (type == S_IFREG || type == S_IFDIR || type == S_IFIFO) {
        describe_inode(inode, &thing, true);
    }
    if (thing.way == WAY_NONE) {
        describe_file(address_of(file), &thing);
    }

    if (!is_in_file_system(&thing)) {
        task_use(task, &thing, mask & MAY_WRITE ? USE_WRITE : USE_READ);
    } else if (mask & MAY_WRITE) {
        /* A direct write is durable if the disk has no write cache. */
        change_inode(task, inode, &thing,
                     file->f_flags & (O_DSYNC | O_DIRECT)
                         ? THING_CONTENT | THING_FLUSHES
                         : THING_CONTENT);
    } else {
        task_use(task, &thing,
                 shares_position(file, true) ? USE_READ : USE_TAKE);
    }
    return 0;
}

/* An overlay's mappings are those of the file beneath it. */
static __always_inline struct file *describe_mapped(struct file *file,
                                                    struct thing *thing)
{
    struct thing beneath = {};
    void *real;

    describe_file((__u64)file, thing);
    if (thing->way != WAY_FILE || !(thing->flags & THING_OVERLAY)) {
        return file;
    }
    real = FETCH(file, private_data);
    if (LINUX_KERNEL_VERSION >= KERNEL_VERSION(6, 13, 0)) {
        /* The first member of a struct ovl_file, which only a module knows. */
        real = (void *)load_word(real);
    }
    describe_file((__u64)real, &beneath);
    if (beneath.way != WAY_FILE &&
        LINUX_KERNEL_VERSION >= KERNEL_VERSION(6, 13, 0)) {
        return file; /* in case that has changed */
    }
    *thing = beneath;
    return real;
}

/*
 * Deals with the mapping of anything but a tracked file, and returns false.
 * Nobody trusts the other ways into such memory, but an overlay has some.
 */
static __always_inline bool mapping_is_tracked(__u32 domain,
                                               const struct thing *thing,
                                               bool is_shared, bool may_write)
{
    if (thing->way == WAY_FILE && !(thing->flags & THING_OVERLAY)) {
        return true;
    }
    if (thing->way != WAY_NONE) {
        domain_follow(domain, ALL_SOURCES, WAY_MAPPING, 0);
    }
    if (is_shared) {
        domain_at(domain)->shares_memory = true;
    }
    if (thing->way == WAY_FILE && may_write) {
        fall_back(FALLBACK_SHARING);
    }
    return false;
}

/* Also called for exec and for System V shared memory. */
SEC("lsm/mmap_file")
int BPF_PROG(on_mmap, void *mapped, unsigned long wanted,
             unsigned long protection, unsigned long flags)
{
    struct file *file = (struct file *)address_of(mapped);
    bool is_shared = flags & MAP_SHARED, may_write = false;
    struct address_space *space;
    struct task_state *task;
    struct thing thing = {};

    if (!file && !is_shared) {
        return 0;
    }
    task = task_current();
    if (!task) {
        return 0;
    }
    if (file) {
        may_write = is_shared && FETCH(file, f_mode) & FMODE_WRITE;
        file = describe_mapped(file, &thing);
    }
    if (!mapping_is_tracked(task->domain, &thing, is_shared, may_write)) {
        return 0;
    }
    space = FETCH(file, f_mapping);
    mapping_prepare(thing.key, space);
    task_use(task, &thing, USE_TAKE);
    if (may_write) {
        thing.detail = (__u64)space;
        task_note(task, &thing, ROLE_SHARE);
    } else {
        task_note(task, &thing, ROLE_WATCH);
    }
    return 0;
}

SEC("lsm/inode_free_security")
int BPF_PROG(on_inode_free, struct inode *inode)
{
    struct thing thing = {};

    describe_inode(inode, &thing, true);
    if (is_in_file_system(&thing)) {
        mapping_forget(thing.key);
    }
    return 0;
}

/* A close ends a stream for its peer, and releases a file's locks. */
static __always_inline void thing_close(struct thing *thing,
                                        const struct dependency *needs)
{
    if (is_in_file_system(thing)) {
        thing_to_lock(thing);
    }
    if (carries_marks(thing)) {
        object_raise(thing->key, needs);
    } else if (thing->way == WAY_OTHER_SOCKET &&
               (thing->detail == AF_INET || thing->detail == AF_INET6)) {
        domain_learn(FLOOR_DOMAIN, needs, thing->way, thing->detail);
    }
}

__noinline int file_close(__u64 file, const struct dependency *needs)
{
    struct thing thing = {};

    if (file) {
        describe_file(file, &thing);
        thing_close(&thing, needs);
    }
    return 0;
}

static long close_descriptor(__u32 fd, struct dependency *needs)
{
    file_close(file_of(fd), needs);
    return 0;
}

/* Before the task closes any number of its descriptors. */
__noinline int task_close_all(struct task_state *task)
{
    __u32 count = current_descriptors()->max_fds;
    struct dependency needs = {};

    if (!task || !task_read(task, &needs)) {
        return 0;
    }
    if (count > MAX_DESCRIPTORS) {
        return domain_learn(FLOOR_DOMAIN, &needs, WAY_EXIT, 0);
    }
    bpf_loop(count, close_descriptor, &needs, 0);
    return 0;
}

/*
 * Newer kernels also show a last close that no descriptor stands for: by
 * io_uring, with a mapping, or of a file that was under way in a socket.
 */
SEC("?lsm/file_release")
int BPF_PROG(on_release, struct file *file)
{
    struct task_state *task = task_current();
    struct dependency needs = {};

    if (task && domain_read(task->domain, &needs)) {
        file_close(address_of(file), &needs);
    }
    return 0;
}

#endif
