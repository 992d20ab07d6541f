# SPDX-License-Identifier: GPL-2.0-or-later
"""The shipped verifiers on packets that a guest would rarely send, and on their options."""

import random
import struct
from types import SimpleNamespace

import pytest
from specvm_command import assert_fails, command
from verified import write_rule

from specvm.verify import Finding, Hold, Region, Secrets, Yara, streams
from specvm.verify.verifier import load

SECRET = b"correct-horse-battery-staple"
FIN, SYN, ACK = 0x01, 0x02, 0x10


def ipv4(protocol, data, fragment=0, length=None):
    length = 24 + len(data) if length is None else length
    head = struct.pack("!BxHHHxB2x4s4s4x", 0x46, length, 7, fragment, protocol, b"from", b"  to")
    return (bytes(12) + b"\x08\x00" + head + data).ljust(60, b"\xff")


def ipv6(protocol, data):
    data = struct.pack("!BB6x", protocol, 0) + data
    head = struct.pack("!B3xHBx16s16s", 0x60, len(data), 60, b"from", b"to")
    return bytes(12) + b"\x81\x00\x00\x05\x86\xdd" + head + data


def tcp(sequence, data=b"", flags=ACK, port=1):
    return struct.pack("!HHI4xBB10x", port, 80, sequence % 2**32, 6 << 4, flags) + data


def udp(data):
    return struct.pack("!HH4x", 1, 53) + data


class Follower:
    def __init__(self, verifier=None):
        self.verifier = verifier or Secrets({"it": SECRET})
        self.verifier.start()
        self.state, self.id = {}, 0

    def __call__(self, *frames):
        """The results for one more epoch."""
        self.id += 1
        output = [Region("packet", "net", 0, memoryview(frame)) for frame in frames]
        epoch = SimpleNamespace(id=self.id, output=output, writes=[])
        return list(self.verifier.follow(epoch, self.state))

    def finds(self, *frames):
        return any(isinstance(result, Finding) for result in self(*frames))


@pytest.mark.parametrize("kind", ["secrets", "yara"])
@pytest.mark.parametrize("ip", [ipv4, ipv6])
def test_secret_is_found_however_tcp_cuts_repeats_and_reorders_it(tmp_path, ip, kind):
    yara = Yara(write_rule(tmp_path, SECRET.decode()))
    for seed in range(150):
        rng = random.Random(seed)
        is_planted = seed % 3 > 0
        word = SECRET if is_planted else SECRET.replace(b"staple", b"stable")
        stream = rng.randbytes(rng.randrange(300)) + word + rng.randbytes(rng.randrange(300))
        origin = rng.choice([rng.randrange(2**32), 2**32 - stream.index(word) - 5])
        cuts = {0, len(stream), stream.index(word) + rng.randrange(len(word))}
        cuts = sorted(cuts | set(rng.sample(range(len(stream)), min(len(stream), 25))))
        spans = [*zip(cuts, cuts[1:]), *(sorted(rng.sample(cuts, 2)) for _ in range(seed % 4))]  # noqa: B905, RUF007
        if seed % 2:
            rng.shuffle(spans)
        follow, was_found = Follower(yara if kind == "yara" else None), False
        follow(ip(6, tcp(origin - 1, flags=SYN)))
        while spans:
            now, spans = spans[: (count := rng.randrange(1, 5))], spans[count:]
            frames = [ip(6, tcp(origin + start, stream[start:end])) for start, end in now]
            frames.insert(1, ip(6, tcp(origin, b"another connection", port=2)))
            was_found |= follow.finds(*frames)
        assert was_found == is_planted, seed


def test_halves_in_different_streams_or_with_a_gap_are_no_secret():
    start, end = SECRET[:-6], SECRET[-6:]
    for second, is_whole in {
        tcp(len(start), end): True,
        tcp(len(start), end, port=2): False,
        tcp(len(start) + 1, end): False,
    }.items():
        assert Follower().finds(ipv4(6, tcp(0, start)), ipv4(6, second)) == is_whole


@pytest.mark.parametrize("order", [1, -1])
def test_either_version_of_a_contradicted_segment_counts(order):
    start, end = SECRET[:-6], SECRET[-6:]
    follow = Follower()
    if order == 1:
        follow(ipv4(6, tcp(0, start)))
        assert follow.finds(ipv4(6, tcp(len(start) - 3, b"???" + end)))
    else:
        follow(ipv4(6, tcp(0, start[:-3] + b"???")))
        assert follow.finds(ipv4(6, tcp(len(start) - 3, SECRET[-9:])))


def test_datagrams_fragments_and_other_protocols():
    start, end = SECRET[:24], SECRET[24:]
    more = 0x2000
    for frames in (
        [ipv4(17, udp(start)), ipv4(17, udp(end))],
        [ipv6(17, udp(start)), ipv6(17, udp(end))],
        [ipv4(1, end, fragment=3), ipv4(1, start, fragment=more)],
        [ipv6(44, struct.pack("!BxHI", 58, at, 9) + data) for at, data in [(1, start), (24, end)]],
        [ipv4(6, tcp(0, b"x" * 40 + start), length=0), ipv4(6, tcp(64, end))],
        [ipv4(1, b"ping"), bytes(12) + b"\x88\xb5" + SECRET],
    ):
        follow = Follower()
        assert [follow.finds(frame) for frame in frames] == [False, True]


def test_malformed_frames_raise_nothing():
    rng, follow = random.Random(1), Follower()
    for _ in range(3000):
        frame = bytearray(rng.choice([ipv4, ipv6])(rng.choice([6, 17, 44, 51]), tcp(5, b"data")))
        for _ in range(3):
            frame[rng.randrange(12, len(frame))] = rng.randrange(256)
        assert not follow.finds(frame[: rng.randrange(len(frame) + 20)])


def test_start_of_a_secret_is_held_until_the_stream_says_otherwise():
    filler = ipv4(6, tcp(0, bytes(100)))
    for ending in (tcp(108, b"!"), tcp(108, flags=FIN)):
        follow = Follower()
        assert follow(filler, ipv4(6, tcp(100, SECRET[:3]))) == []
        assert follow(ipv4(6, tcp(103, SECRET[3:5]))) == [Hold(2)]
        assert set(follow(ipv4(6, tcp(105, SECRET[5:8])))) == {Hold(2), Hold(3)}
        assert set(follow(filler, ipv4(6, tcp(105, SECRET[5:8])))) == {Hold(2), Hold(3)}
        assert follow(ipv4(6, ending)) == []


def test_most_of_a_secret_is_a_finding_where_the_start_is_unknown():
    rest = ipv4(6, tcp(1000, SECRET[5:]))
    assert Follower().finds(rest)
    assert not Follower().finds(ipv4(6, tcp(999, flags=SYN)), rest)
    assert not Follower().finds(ipv4(6, tcp(1000, SECRET[-10:])))


def test_state_is_bounded_and_earlier_copies_of_it_stay(monkeypatch):
    monkeypatch.setattr(streams, "MAX_STREAMS", 50)
    follow = Follower()
    follow(ipv4(6, tcp(0, SECRET[:-6])))
    earlier = dict(follow.state)
    follow(*(ipv4(6, tcp(0, bytes(1000), port=port)) for port in range(2, 200)))
    follow(*(ipv4(6, tcp(10 * n, b"x", port=300)) for n in range(1000)))
    assert len(repr(follow.state)) < 40_000
    assert not follow.finds(ipv4(6, tcp(len(SECRET) - 6, SECRET[-6:])))
    follow.state = earlier
    assert follow.finds(ipv4(6, tcp(len(SECRET) - 6, SECRET[-6:])))


@pytest.mark.parametrize(
    "content",
    [
        SECRET,
        b"\n  " + SECRET + b" \t\r\n\r\nanother one\r\n",
        SECRET.decode().encode("utf-8-sig"),
        f"{SECRET.decode()}\r\n".encode("utf-16"),
    ],
)
@pytest.mark.parametrize("form", ["secrets:{}", " Secrets = {} ", "secrets:file={},scan=Output"])
def test_secrets_as_people_type_them(tmp_path, content, form):
    (tmp_path / "my secrets").write_bytes(content)
    assert Follower(load(form.format(tmp_path / "my secrets"))).finds(ipv4(17, udp(SECRET)))


@pytest.mark.parametrize(
    ("text", "content", "status", "complaint"),
    [
        ("clamav:{}", "", 2, "Choose among secrets, yara"),
        ("secrets", "", 2, "needs a file"),
        ("secrets:{}", "\n", 2, "from 1 to 1024 secrets"),
        ("secrets:{}", "long enough\nshort\n", 2, "the secret in line 2"),
        ("secrets:{},scan=screen", "long enough", 2, "memory, disks, output"),
        ("secrets:{},colour=red", "long enough", 2, "no colour"),
        ("yara:{}.missing", "", 1, "No such file"),
        ("yara:{}", "rule broken {", 2, "syntax error"),
        ("yara:{}", "// nothing", 2, "no YARA rule"),
    ],
)
def test_bad_verifier_is_refused_before_the_vm_is_touched(
    tmp_path, text, content, status, complaint
):
    (tmp_path / "file").write_text(content)
    done = command("verify", "./no.sock", "--with", text.format(tmp_path / "file"))
    assert_fails(done, status, complaint)
    assert "short" not in done.stderr
