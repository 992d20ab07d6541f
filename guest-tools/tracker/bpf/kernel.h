/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The members of Linux's types that the tracker reads.  libbpf finds their
 * offsets in the running kernel, so one build serves all supported kernels.
 */
#ifndef SPECVM_TRACKER_KERNEL_H
#define SPECVM_TRACKER_KERNEL_H

#include <linux/bpf.h>
#include <linux/errno.h>
#include <linux/magic.h>
#include <linux/sched.h>
#include <linux/stat.h>
#include <stdbool.h>

#include <bpf/bpf_core_read.h>
#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>
#include <bpf/bpf_tracing.h>

#define READ_ONCE(x) (*(volatile typeof(x) *)&(x))

#define MAY_WRITE 0x02
#define MAY_ACCESS 0x10
#define FMODE_WRITE 0x2
#define O_DSYNC 010000
#define O_DIRECT 040000
#define S_SYNC 0x01
#define S_DIRSYNC 0x40
#define SB_SYNCHRONOUS 0x10
#define SB_DIRSYNC 0x80
#define ATTR_SIZE 0x8
#define AIO_RING_MAGIC 0xa10a10a1
#define MAP_SHARED 0x01
#define VM_MAYWRITE 0x20
#define VM_MAYSHARE 0x80

#define PF_IO_WORKER 0x00000010
#define PF_USER_WORKER 0x00004000
#define PF_KTHREAD 0x00200000
#define TASK_INTERRUPTIBLE 0x1
#define TS_COMPAT 0x2
#define ERESTARTSYS 512
#define ERESTART_RESTARTBLOCK 516

#define MINOR_BITS 20
#define MEM_MAJOR 1
#define TTYAUX_MAJOR 5
#define PTY_SLAVE_MAJOR 136

#define AF_UNIX 1
#define AF_INET 2
#define AF_INET6 10
#define SOCK_STREAM 1
#define SOCK_DGRAM 2
#define IPPROTO_TCP 6
#define IPPROTO_UDP 17
#define IFF_LOOPBACK 0x8
#define IPS_NAT_MASK 0x30
#define NFCT_INFOMASK 7UL

#pragma clang attribute push(__attribute__((preserve_access_index)), \
                             apply_to = record)

typedef struct {
    int counter;
} atomic_t;

typedef struct {
    __s64 counter;
} atomic64_t;

struct timespec64 {
    __s64 tv_sec;
};

struct list_head {
    struct list_head *next;
};

struct rb_root {
    struct rb_node *rb_node;
};

struct rb_root_cached {
    struct rb_root rb_root;
};

struct pt_regs {
    unsigned long ax, orig_ax, di, si, dx, r10, r9;
};

struct super_block {
    __u32 s_dev;
    unsigned long s_flags, s_magic;
};

struct address_space {
    atomic_t i_mmap_writable;
    struct rb_root_cached i_mmap;
};

struct inode {
    unsigned short i_mode;
    unsigned int i_flags;
    struct super_block *i_sb;
    struct address_space *i_mapping;
    unsigned long i_ino;
    __u32 i_rdev, i_generation;
};

struct qstr {
    const unsigned char *name;
};

struct dentry {
    struct qstr d_name;
    struct inode *d_inode;
};

struct path {
    struct dentry *dentry;
};

struct iattr {
    unsigned int ia_valid;
};

struct file {
    atomic64_t f_count;
    unsigned int f_mode, f_flags;
    struct address_space *f_mapping;
    void *private_data;
    struct inode *f_inode;
    struct path f_path;
};

/* Since Linux 6.13.  It counts from 0. */
struct file___ref {
    struct {
        atomic64_t refcnt;
    } f_ref;
};

struct fdtable {
    unsigned int max_fds;
    struct file **fd;
};

struct files_struct {
    struct fdtable *fdt;
};

struct vm_area_struct {
    unsigned long vm_flags;
    struct file *vm_file;
};

struct thread_info {
    __u32 status;
};

struct signal_struct {
    atomic_t live;
};

struct task_struct {
    struct thread_info thread_info;
    unsigned int __state, flags;
    struct mm_struct *mm;
    int tgid;
    struct task_struct *real_parent, *parent, *group_leader;
    struct list_head children;
    struct files_struct *files;
    struct signal_struct *signal;
};

struct kernel_siginfo {
    int si_code;
};

struct tty_struct {
    struct tty_struct *link; /* only a pty has one */
};

struct tty_file_private {
    struct tty_struct *tty;
};

struct sock_common {
    __be16 skc_dport;
    __u16 skc_num;
    unsigned short skc_family;
    unsigned char skc_state;
};

struct sock {
    struct sock_common __sk_common;
    __u16 sk_type, sk_protocol;
    int sk_err;
};

struct inet_sock {
    __be16 inet_sport;
};

struct unix_sock {
    struct sock *peer;
};

struct socket {
    struct sock *sk;
};

struct msghdr {
    void *msg_name;
};

struct device {
    struct device *parent;
};

struct net_device {
    unsigned int flags;
    struct device dev;
    const struct rtnl_link_ops *rtnl_link_ops;
};

struct sk_buff {
    struct net_device *dev;
    unsigned long _nfct;
    unsigned char *data;
};

union nf_conntrack_man_proto {
    __be16 all;
};

struct nf_conntrack_man {
    union nf_conntrack_man_proto u;
};

struct nf_conntrack_tuple {
    struct nf_conntrack_man src;
    struct {
        union {
            __be16 all;
        } u;
    } dst;
};

struct nf_conntrack_tuple_hash {
    struct nf_conntrack_tuple tuple;
};

struct nf_conn {
    struct nf_conntrack_tuple_hash tuplehash[2];
    unsigned long status;
};

struct epoll_filefd {
    struct file *file;
};

struct epitem {
    struct epoll_filefd ffd;
    struct eventpoll *ep;
};

struct wait_queue_entry {
    unsigned int flags;
};

struct eppoll_entry {
    struct epitem *base;
    struct wait_queue_entry wait;
};

struct io_kiocb {
    __u8 opcode;
};

struct bpf_iter__task {
    struct task_struct *task;
};

struct bpf_iter__task_vma {
    struct task_struct *task;
    struct vm_area_struct *vma;
};

#pragma clang attribute pop

extern __u32 LINUX_KERNEL_VERSION __kconfig;
extern void *bpf_rdonly_cast(const void *object, __u32 type) __ksym __weak;

/*
 * Gives 0 for a bad address.  The cast, to any struct that begins with a plain
 * word, costs nothing at run time; the helper is three calls deep.
 */
static __always_inline __u64 load_word(const void *address)
{
    struct timespec64 *words;
    __u64 word;

    if (LINUX_KERNEL_VERSION >= KERNEL_VERSION(6, 12, 0)) {
        words = bpf_rdonly_cast(address,
                                bpf_core_type_id_kernel(struct timespec64));
        return words->tv_sec;
    }
    bpf_probe_read_kernel(&word, sizeof(word), address);
    return word;
}

/* Reads through a pointer whose type the verifier does not know. */
#define FETCH(pointer, member) \
    ((typeof((pointer)->member))load_word(&(pointer)->member))

/* A hook's arguments are typed, and can be read directly on every kernel. */
#define PEEK(typed, pointer, member) \
    ((typed) ? (pointer)->member : FETCH(pointer, member))

/* A typed pointer as a plain number, which a global function can take. */
static __always_inline __u64 address_of(const void *pointer)
{
    __u64 address;

    bpf_probe_read_kernel(&address, sizeof(address), &pointer);
    return address;
}

#endif
