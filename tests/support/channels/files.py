# SPDX-License-Identifier: GPL-2.0-or-later
"""Files, directories and shared memory."""

import errno
import mmap
import os

from lab.programs.actor import SCRATCH, Result, call, step
from tests.support.channels.stage import (
    CREATE,
    PAGE,
    Channel,
    changes,
    channel,
    in_memory,
    links,
    map_page,
    overlay,
    pread,
    pwrite,
    read,
    store,
)


@channel
def file(stage):
    return changes(stage, [pwrite(stage.file())], pread(stage.file()))


@channel
def file_on_tmpfs(stage):
    stage.folder = stage.guest.new_folder("/tmp")
    return file(stage)


@channel
def file_on_an_overlay(stage):
    overlay(stage)
    return file(stage)


@channel
def file_size(stage):
    tell = [call("ftruncate", stage.file(), 1)]
    return changes(stage, tell, [call("lseek", stage.file(), 0, os.SEEK_END)])


@channel
def file_position(stage):
    fd = stage.file()
    return changes(stage, [read(fd)], [call("lseek", fd, 0, os.SEEK_CUR)])


@channel
def file_mode(stage):
    stage.file()
    a, b = stage.children()
    b.do(call("setuid", 1000))
    tell = [call("chmod", f"{stage.folder}/file", 0)]
    hear = [call("open", f"{stage.folder}/file", os.O_RDONLY)]
    return Channel(a, b, tell, hear, -errno.EACCES, blocks=False)


@channel
def create(stage):
    tell = [call("open", f"{stage.folder}/new", CREATE, 0o600)]
    return changes(stage, tell, [call("access", f"{stage.folder}/new", 0)], 0)


@channel
def directory_listing(stage):
    fd = stage.one("open", stage.folder, os.O_DIRECTORY)
    tell = [call("mkdir", f"{stage.folder}/a", 0o700)]
    return changes(stage, tell, [call("getdents64", fd, SCRATCH, PAGE)], 3 * 24)


@channel
def rename(stage):
    stage.file()
    tell = [call("rename", f"{stage.folder}/file", f"{stage.guest.new_folder()}/file")]
    return changes(stage, tell, [call("access", f"{stage.folder}/file", 0)], -errno.ENOENT)


@channel
def unlink_of_an_open_file(stage):
    fd = stage.file()
    return changes(stage, [call("unlink", f"{stage.folder}/file")], links("fstat", fd), 0)


@channel
def link_to_an_open_file(stage):
    fd = stage.file()
    tell = [call("link", f"{stage.folder}/file", f"{stage.folder}/other")]
    return changes(stage, tell, links("fstat", fd), 2)


# Shared memory


@channel
def anonymous_memory(stage):
    (page,) = stage.parent.do(map_page(-1, flags=mmap.MAP_SHARED | mmap.MAP_ANONYMOUS))
    return in_memory(*stage.children(), page, page)


@channel
def mapped_file(stage):
    fd = stage.file()
    a, b = stage.children()
    return in_memory(a, b, *a.do(map_page(fd)), *b.do(map_page(fd)))


@channel
def mapped_file_on_an_overlay(stage):
    overlay(stage)
    return mapped_file(stage)


@channel
def system_v_memory(stage):
    segment = stage.one("shmget", 0, PAGE, 0o600)
    a, b = stage.children()
    return in_memory(a, b, *a.do(call("shmat", segment, 0, 0)), *b.do(call("shmat", segment, 0, 0)))


@channel
def memory_of_a_go_between(stage):
    """Which copies from one mapping to another without a system call."""
    first, second = stage.file("first"), stage.file("second")
    (a, b), between = stage.children(), stage.parent.fork()
    source, target = between.do(map_page(first), map_page(second))
    between.start(step("await", source), store(target))
    return in_memory(a, b, *a.do(map_page(first)), *b.do(map_page(second)))


def read_only_mapping(stage, b, flags=mmap.MAP_SHARED):
    opened = call("open", f"{stage.folder}/file", os.O_RDONLY)
    return b.do(opened, map_page(Result(0), mmap.PROT_READ, flags))[1]


@channel
def mapping_to_a_later_read_only_one(stage):
    fd = stage.file()
    a, b = stage.children()
    return in_memory(a, b, *a.do(map_page(fd)), read_only_mapping(stage, b))


@channel
def mapping_to_an_earlier_read_only_one(stage):
    stage.folder = stage.guest.new_folder("/tmp")
    fd = stage.file()
    a, b = stage.children()
    watched = read_only_mapping(stage, b)
    return in_memory(a, b, *a.do(map_page(fd)), watched, holds_all=True)


@channel
def mapping_to_read(stage):
    fd = stage.file()
    a, b = stage.children()
    return Channel(a, b, [store(*a.do(map_page(fd)))], pread(fd), blocks=False)


@channel
def ended_mapping_to_read(stage):
    fd = stage.file()
    return changes(
        stage, [map_page(fd), store(Result(0)), call("munmap", Result(0), PAGE)], pread(fd)
    )


@channel
def write_to_a_mapping(stage):
    fd = stage.file()
    a, b = stage.children()
    return Channel(a, b, [pwrite(fd)], [step("await", *b.do(map_page(fd)))])


@channel
def write_to_a_private_mapping(stage):
    fd = stage.file()
    a, b = stage.children()
    hear = [step("await", read_only_mapping(stage, b, mmap.MAP_PRIVATE))]
    return Channel(a, b, [pwrite(fd)], hear, holds_all=True)


@channel
def write_to_a_page_that_a_socket_holds(stage):
    fd, (reader, writer) = stage.file(), stage.connection()
    stage.one("sendfile", writer, fd, 0, 1)
    hear = [call("read", reader, SCRATCH + 64, 1), step("peek", SCRATCH + 64)]
    return changes(stage, [pwrite(fd)], hear, holds_all=True)
