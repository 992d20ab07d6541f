/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * FUSE callbacks.  The kernel caches nothing, so a cut takes effect at once.
 * It also keeps the file locks, since there are no callbacks for them.
 */
#include "operations.h"

#include "device.h"
#include "overlap.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

typedef struct Listing {
    GPtrArray *names;
    GArray *attributes;
} Listing;

static Node *node_of(fuse_ino_t ino)
{
    return ino == FUSE_ROOT_ID ? device.root : (Node *)(uintptr_t)ino;
}

static Node *child_of(fuse_ino_t parent, const char *name)
{
    return g_hash_table_lookup(node_of(parent)->entries, name);
}

static nlink_t count_names(const Node *directory, const Node *node)
{
    GHashTableIter entries;
    nlink_t count = 0;
    void *entry;

    g_hash_table_iter_init(&entries, directory->entries);
    while (g_hash_table_iter_next(&entries, NULL, &entry)) {
        const Node *child = entry;

        count += child->entries ? count_names(child, node) : child == node;
    }
    return count;
}

static struct stat attributes_of(const Node *node)
{
    return (struct stat){
        .st_ino = node->number,
        .st_mode = node->mode,
        .st_nlink = MAX(count_names(device.root, node), 1),
        .st_uid = node->owner,
        .st_gid = node->group,
        .st_mtim = { node->written_at / G_USEC_PER_SEC,
                     node->written_at % G_USEC_PER_SEC * 1000 },
        .st_size = node->contents ? contents_size(node->contents) : 0,
        .st_blocks =
            node->contents ? contents_allocated(node->contents) / 512 : 0,
    };
}

/* Gives the kernel a reference, which op_forget() takes back. */
static struct fuse_entry_param entry_of(Node *node)
{
    return (struct fuse_entry_param){ .ino = (uintptr_t)node_ref(node),
                                      .attr = attributes_of(node) };
}

static void reply_entry(fuse_req_t req, Node *node)
{
    struct fuse_entry_param entry = entry_of(node);

    fuse_reply_entry(req, &entry);
}

/* Replies with @error if there is one. */
static bool refused(fuse_req_t req, int error)
{
    if (error) {
        fuse_reply_err(req, error);
    }
    return error;
}

static int check_open(const struct fuse_file_info *file)
{
    return device.off || file->fh != device.boot ? EIO : 0;
}

static int check_end(uint64_t end)
{
    return end > CONTENTS_MAX_SIZE ? EFBIG : 0;
}

static void op_init(void *opaque, struct fuse_conn_info *connection)
{
    connection->want &= ~(FUSE_CAP_ATOMIC_O_TRUNC | FUSE_CAP_AUTO_INVAL_DATA |
                          FUSE_CAP_IOCTL_DIR);
}

static void op_lookup(fuse_req_t req, fuse_ino_t parent, const char *name)
{
    DEVICE_LOCK_GUARD();
    Node *node = child_of(parent, name);

    if (!refused(req, node ? 0 : ENOENT)) {
        reply_entry(req, node);
    }
}

static void op_forget(fuse_req_t req, fuse_ino_t ino, uint64_t count)
{
    DEVICE_LOCK_GUARD();

    while (ino != FUSE_ROOT_ID && count--) {
        node_unref(node_of(ino));
    }
    fuse_reply_none(req);
}

static void op_getattr(fuse_req_t req, fuse_ino_t ino,
                       struct fuse_file_info *file)
{
    DEVICE_LOCK_GUARD();
    struct stat attributes = attributes_of(node_of(ino));

    fuse_reply_attr(req, &attributes, 0);
}

static void op_setattr(fuse_req_t req, fuse_ino_t ino, struct stat *wanted,
                       int which, struct fuse_file_info *file)
{
    DEVICE_LOCK_GUARD();
    Node *node = node_of(ino);
    struct stat attributes;

    if (which & FUSE_SET_ATTR_SIZE) {
        if (refused(req, check_end(wanted->st_size)) ||
            refused(req, device_admit_change())) {
            return;
        }
        contents_resize(node->contents, wanted->st_size);
    }
    if (which & FUSE_SET_ATTR_MODE) {
        node->mode = wanted->st_mode;
    }
    if (which & FUSE_SET_ATTR_UID) {
        node->owner = wanted->st_uid;
    }
    if (which & FUSE_SET_ATTR_GID) {
        node->group = wanted->st_gid;
    }
    attributes = attributes_of(node);
    fuse_reply_attr(req, &attributes, 0);
}

/* Returns the node, which its directory owns, or replies with an error. */
static Node *make_node(fuse_req_t req, fuse_ino_t parent, const char *name,
                       mode_t mode)
{
    Node *node = node_new(mode);
    bool admitted;

    node->owner = fuse_req_ctx(req)->uid;
    node->group = fuse_req_ctx(req)->gid;
    g_free(node->name);
    node->name = g_strdup(name);
    admitted = !refused(req, device_admit_write(node, 0));
    if (admitted) {
        node_link(node_of(parent), name, node, fate_next_change());
    }
    node_unref(node);
    return admitted ? node : NULL;
}

static void op_mkdir(fuse_req_t req, fuse_ino_t parent, const char *name,
                     mode_t mode)
{
    DEVICE_LOCK_GUARD();
    Node *node = make_node(req, parent, name, S_IFDIR | mode);

    if (node) {
        reply_entry(req, node);
    }
}

static void prepare_open(struct fuse_file_info *file)
{
    file->direct_io = true;
    file->fh = device.boot;
}

static void op_create(fuse_req_t req, fuse_ino_t parent, const char *name,
                      mode_t mode, struct fuse_file_info *file)
{
    DEVICE_LOCK_GUARD();
    Node *node = make_node(req, parent, name, mode);

    if (node) {
        struct fuse_entry_param entry = entry_of(node);

        prepare_open(file);
        fuse_reply_create(req, &entry, file);
    }
}

static void op_link(fuse_req_t req, fuse_ino_t ino, fuse_ino_t parent,
                    const char *name)
{
    DEVICE_LOCK_GUARD();

    if (!refused(req, device_admit_change())) {
        node_link(node_of(parent), name, node_of(ino), fate_next_change());
        reply_entry(req, node_of(ino));
    }
}

static int check_removable(const Node *node)
{
    return node && node->entries && g_hash_table_size(node->entries) ? ENOTEMPTY
                                                                     : 0;
}

static void op_remove(fuse_req_t req, fuse_ino_t parent, const char *name)
{
    DEVICE_LOCK_GUARD();

    if (!refused(req, check_removable(child_of(parent, name))) &&
        !refused(req, device_admit_change())) {
        node_link(node_of(parent), name, NULL, fate_next_change());
        fuse_reply_err(req, 0);
    }
}

static void op_rename(fuse_req_t req, fuse_ino_t parent, const char *name,
                      fuse_ino_t new_parent, const char *new_name,
                      unsigned flags)
{
    DEVICE_LOCK_GUARD();
    Node *node = child_of(parent, name);
    uint64_t change = fate_next_change();

    /* Losing some moves of directories could leave a cycle, hence EXDEV. */
    if (refused(req, flags & ~RENAME_NOREPLACE ? EINVAL : 0) ||
        refused(req, node ? 0 : ENOENT) ||
        refused(req, node->entries && parent != new_parent ? EXDEV : 0) ||
        refused(req, check_removable(child_of(new_parent, new_name))) ||
        refused(req, device_admit_change())) {
        return;
    }
    node_link(node_of(new_parent), new_name, node, change);
    node_link(node_of(parent), name, NULL, change);
    fuse_reply_err(req, 0);
}

static void op_open(fuse_req_t req, fuse_ino_t ino, struct fuse_file_info *file)
{
    DEVICE_LOCK_GUARD();

    prepare_open(file);
    fuse_reply_open(req, file);
}

static void op_read(fuse_req_t req, fuse_ino_t ino, size_t length, off_t offset,
                    struct fuse_file_info *file)
{
    g_autofree char *data = g_malloc(length);
    int error;

    g_mutex_lock(&device.lock);
    error = check_open(file);
    length = contents_read(node_of(ino)->contents, offset, data, length);
    g_mutex_unlock(&device.lock);
    if (!refused(req, error)) {
        fuse_reply_buf(req, data, length);
    }
}

static int write_file(Node *node, const char *data, size_t length, off_t offset,
                      const struct fuse_file_info *file)
{
    DEVICE_LOCK_GUARD();
    int error = check_open(file);

    error = error ? error : check_end(offset + length);
    error = error ? error : device_admit_write(node, length);
    if (error) {
        return error;
    }
    node->written_at = g_get_real_time();
    contents_write(node->contents, offset, data, length);
    return file->flags & O_DSYNC ? device_sync(node, offset, length) : 0;
}

static void op_write(fuse_req_t req, fuse_ino_t ino, const char *data,
                     size_t length, off_t offset, struct fuse_file_info *file)
{
    if (!refused(req, write_file(node_of(ino), data, length, offset, file))) {
        fuse_reply_write(req, length);
    }
}

static void op_fallocate(fuse_req_t req, fuse_ino_t ino, int mode, off_t offset,
                         off_t length, struct fuse_file_info *file)
{
    DEVICE_LOCK_GUARD();
    Contents *contents = node_of(ino)->contents;
    uint64_t start = offset, end = offset + length, size;

    if (refused(req, check_open(file)) || refused(req, check_end(end)) ||
        refused(req, device_admit_write(node_of(ino), 0))) {
        return;
    }
    node_of(ino)->written_at = g_get_real_time();
    size = contents_size(contents);
    if (mode & (FALLOC_FL_PUNCH_HOLE | FALLOC_FL_ZERO_RANGE) && start < size) {
        contents_write(contents, start, NULL, MIN(end, size) - start);
    }
    if (!(mode & FALLOC_FL_KEEP_SIZE) && end > size) {
        contents_resize(contents, end);
    }
    fuse_reply_err(req, 0);
}

static void op_lseek(fuse_req_t req, fuse_ino_t ino, off_t offset, int whence,
                     struct fuse_file_info *file)
{
    DEVICE_LOCK_GUARD();
    const Contents *contents = node_of(ino)->contents;
    uint64_t found = contents_seek(contents, offset, whence == SEEK_DATA);
    uint64_t start = whence == SEEK_DATA ? found : (uint64_t)offset;

    if (!refused(req, start >= contents_size(contents) ? ENXIO : 0)) {
        fuse_reply_lseek(req, found);
    }
}

static int sync_file(fuse_ino_t ino, const struct fuse_file_info *file)
{
    DEVICE_LOCK_GUARD();
    int error = check_open(file);

    return error ? error : device_sync(node_of(ino), 0, CONTENTS_MAX_SIZE);
}

static void op_fsync(fuse_req_t req, fuse_ino_t ino, int data_only,
                     struct fuse_file_info *file)
{
    fuse_reply_err(req, sync_file(ino, file));
}

static void op_ioctl(fuse_req_t req, fuse_ino_t ino, unsigned command,
                     void *argument, struct fuse_file_info *file,
                     unsigned flags, const void *in, size_t in_size,
                     size_t out_size)
{
    if (!refused(req, command == POWERCUT_IOCTL_SYNC ? 0 : ENOTTY) &&
        !refused(req, sync_file(ino, file))) {
        fuse_reply_ioctl(req, 0, NULL, 0);
    }
}

static void op_fsyncdir(fuse_req_t req, fuse_ino_t ino, int data_only,
                        struct fuse_file_info *file)
{
    DEVICE_LOCK_GUARD();

    fuse_reply_err(req, device_sync(node_of(ino), 0, 0));
}

static Listing *listing_of(const struct fuse_file_info *file)
{
    return (Listing *)(uintptr_t)file->fh;
}

/* Lists at once, so that removing entries while reading skips none. */
static void op_opendir(fuse_req_t req, fuse_ino_t ino,
                       struct fuse_file_info *file)
{
    DEVICE_LOCK_GUARD();
    Listing *listing = g_new(Listing, 1);
    GHashTableIter iter;
    void *name, *child;

    listing->names = g_ptr_array_new_with_free_func(g_free);
    listing->attributes = g_array_new(false, false, sizeof(struct stat));
    g_hash_table_iter_init(&iter, node_of(ino)->entries);
    while (g_hash_table_iter_next(&iter, &name, &child)) {
        struct stat attributes = attributes_of(child);

        g_ptr_array_add(listing->names, g_strdup(name));
        g_array_append_val(listing->attributes, attributes);
    }
    file->fh = (uintptr_t)listing;
    fuse_reply_open(req, file);
}

static void op_readdir(fuse_req_t req, fuse_ino_t ino, size_t size,
                       off_t offset, struct fuse_file_info *file)
{
    const Listing *listing = listing_of(file);
    g_autofree char *data = g_malloc(size);
    size_t used = 0;

    for (off_t i = offset; i < listing->names->len; i++) {
        size_t needed = fuse_add_direntry(
            req, data + used, size - used, listing->names->pdata[i],
            &g_array_index(listing->attributes, struct stat, i), i + 1);

        if (needed > size - used) {
            break;
        }
        used += needed;
    }
    fuse_reply_buf(req, data, used);
}

static void op_releasedir(fuse_req_t req, fuse_ino_t ino,
                          struct fuse_file_info *file)
{
    Listing *listing = listing_of(file);

    g_ptr_array_unref(listing->names);
    g_array_unref(listing->attributes);
    g_free(listing);
    fuse_reply_err(req, 0);
}

static void op_statfs(fuse_req_t req, fuse_ino_t ino)
{
    DEVICE_LOCK_GUARD();
    fsblkcnt_t blocks = CONTENTS_MAX_SIZE / 4096;
    fsblkcnt_t free = blocks - device.taken / 4096;

    fuse_reply_statfs(req, &(struct statvfs){ .f_bsize = 4096,
                                              .f_frsize = 4096,
                                              .f_blocks = blocks,
                                              .f_bfree = free,
                                              .f_bavail = free,
                                              .f_namemax = 255 });
}

const struct fuse_lowlevel_ops operations = {
    .init = op_init,
    .lookup = op_lookup,
    .forget = op_forget,
    .getattr = op_getattr,
    .setattr = op_setattr,
    .mkdir = op_mkdir,
    .create = op_create,
    .link = op_link,
    .unlink = op_remove,
    .rmdir = op_remove,
    .rename = op_rename,
    .open = op_open,
    .read = op_read,
    .write = op_write,
    .fallocate = op_fallocate,
    .lseek = op_lseek,
    .fsync = op_fsync,
    .ioctl = op_ioctl,
    .fsyncdir = op_fsyncdir,
    .opendir = op_opendir,
    .readdir = op_readdir,
    .releasedir = op_releasedir,
    .statfs = op_statfs,
};
