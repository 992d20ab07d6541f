# SPDX-License-Identifier: GPL-2.0-or-later
"""What verifiers know of streams and disks, however many there are."""

import random
import time
from pathlib import Path

import pytest

from specvm.verify import Finding, Hold, Secrets, Yara
from tests.support.followed import FIN, SECRET, SYN, Follower, ipv4, tcp, udp
from tests.support.guests.verified import write_rule

START, END = SECRET[:-6], SECRET[-6:]
HOUR = 3600


@pytest.fixture(params=["secrets", "yara"])
def follow(request, tmp_path):
    return Follower(
        Yara(write_rule(tmp_path, SECRET.decode())) if request.param == "yara" else None
    )


def connection(number, *, closes):
    """The frames of a short reply to the client with that number."""
    segments = [tcp(0, flags=SYN), tcp(1, b"a reply " * 8), tcp(65, flags=FIN)]
    return [ipv4(6, each, to=number.to_bytes(4)) for each in segments[: 2 + closes]]


def test_stream_is_known_after_many_others(follow):
    follow(ipv4(6, tcp(0, START)))
    assert not follow.finds(
        *(frame for n in range(17_000) for frame in connection(n, closes=False))
    )
    assert follow.finds(ipv4(6, tcp(len(START), END)))


def test_stream_is_known_after_many_gaps(follow):
    follow(ipv4(6, tcp(0, START)))
    assert not follow.finds(*(ipv4(6, tcp(100 + 10 * n, b"x")) for n in range(1000)))
    assert follow.finds(ipv4(6, tcp(len(START), END)))


def test_write_is_known_after_many_others(follow):
    follow(writes=[(0, START.rjust(512))])
    assert not follow(writes=[(1024 * n, bytes(512)) for n in range(1, 9000)])
    assert not follow(writes=[(1536, END.ljust(512))])
    assert follow.finds(writes=[(512, END.ljust(512))])


def test_secret_is_found_when_the_last_of_its_sectors_is_written():
    for seed in range(200):
        rng = random.Random(seed)
        secret, disk = rng.randbytes(rng.randrange(20, 1800)), bytearray(4096)
        planted = (rng.randbytes(rng.randrange(2000)) + secret).ljust(len(disk))
        follow = Follower(Secrets({"it": secret}))
        while secret not in disk:
            at = 512 * rng.randrange(8)
            disk[at : at + 512] = data = planted[at : at + 512] if rng.randrange(5) else bytes(512)
            whole = secret in data  # which is for `check` to find
            assert (follow.finds(writes=[(at, data)]) or whole) == (secret in disk), seed


def test_what_is_known_goes_back_with_the_state(follow):
    follow(ipv4(6, tcp(0, START)), writes=[(0, START.rjust(512))])
    earlier = dict(follow.state)
    for _ in range(2):
        follow(ipv4(6, tcp(7, flags=SYN)), ipv4(17, udp(START)), writes=[(0, bytes(512))])
        assert not follow.finds(ipv4(6, tcp(len(START), END)), writes=[(512, END)])
        follow.state = dict(earlier)
    assert not follow.finds(ipv4(17, udp(END)))
    assert follow.finds(ipv4(6, tcp(len(START), END)))
    follow.state = earlier
    assert follow.finds(writes=[(512, END)])


def test_start_of_a_secret_stays_held_among_many():
    follow = Follower()
    follow(ipv4(6, tcp(0, SECRET[:8])))
    others = (ipv4(6, tcp(0, SECRET[:8], port=port)) for port in range(2, 1000))
    assert set(follow(*others)) == {Hold(1), Hold(2)}


def test_half_of_a_secret_is_held_for_good():
    follow = Follower()
    assert follow(ipv4(6, tcp(0, SECRET[:13]))) == [Hold(1)]
    finding = Finding("half of it", "TCP from 102.114.111.109:1 to 32.32.116.111:80")
    assert set(follow(ipv4(6, tcp(13, SECRET[13:14])))) == {Hold(1, finding), Hold(2, finding)}
    assert follow(ipv4(6, tcp(14, b"!"))) == []


def test_rest_of_a_secret_is_found_byte_by_byte_where_the_start_is_unknown():
    follow = Follower()
    found = [follow.finds(ipv4(6, tcp(n, SECRET[n : n + 1]))) for n in range(13, len(SECRET))]
    assert found == [False] * 14 + [True]


@pytest.fixture
def clock(monkeypatch):
    """A list, whose one item is the time."""
    now = [0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    return now


def test_open_connection_is_known_for_days(follow, clock):
    follow(ipv4(6, tcp(0, START)))
    clock[0] += 119 * HOUR
    follow(*connection(1, closes=True))
    assert follow.finds(ipv4(6, tcp(len(START), END)))


def scratch_files():
    """Those that this process has open, and that have no name."""
    files = (each for each in Path("/proc/self/fd").iterdir() if each.exists())
    return [each for each in files if "etilqs" in each.readlink().name]


def resident_mib():
    return int(Path("/proc/self/statm").read_text().split()[1]) >> 8


@pytest.mark.parametrize("size", [50, pytest.param(10_000, marks=pytest.mark.long)])
def test_busy_server_goes_on_in_bounded_memory_and_space(clock, size):
    """Each of 200 epochs has `size` connections, lookups and writes, and takes a minute."""
    follow, rng, used = Follower(), random.Random(1), []
    follow(ipv4(6, tcp(0, START)), writes=[(0, START.rjust(512))])
    for epoch in range(200):
        clients = range(size * epoch, size * epoch + size)
        frames = [frame for n in clients for frame in connection(n, closes=True)]
        frames += [ipv4(17, udp(b"a lookup"), to=n.to_bytes(4)) for n in clients]
        writes = [(4096 * rng.randrange(1, 10 * size), bytes(4096)) for _ in clients]
        assert not follow.finds(*frames, writes=writes)
        clock[0] += 60
        used.append((resident_mib(), sum(each.stat().st_size for each in scratch_files()) >> 20))
    (early_memory, early_space), (memory, space) = used[60], used[-1]
    assert memory <= early_memory + 16 and space <= 1.2 * early_space
    assert follow.finds(ipv4(6, tcp(len(START), END)))
    assert follow.finds(writes=[(512, END)])


def test_scratch_file_shows_none_of_the_guests_data(tmp_path):
    follow = Follower(Yara(write_rule(tmp_path, "unseen")))
    follow(writes=[(1024 * n, b"private " * 64) for n in range(40_000)])
    contents = [each.read_bytes() for each in scratch_files()]
    assert sum(map(len, contents)) > 1 << 20
    assert not any(b"private" in each for each in contents)
