# SPDX-License-Identifier: GPL-2.0-or-later
"""The shipped verifiers on packets that a guest would rarely send, and on their options."""

import base64
import json
import random
import struct
from itertools import pairwise
from unicodedata import normalize

import pytest

from specvm.verify import Hold, Secrets, Yara
from specvm.verify.verifier import load
from tests.support.followed import FIN, SECRET, SYN, Follower, ipv4, ipv6, tcp, udp
from tests.support.guests.verified import write_rule, write_secrets
from tests.support.specvm_command import assert_fails, command

RULE = "rule one { condition: true }"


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


@pytest.mark.parametrize("member", ["buf-b64", "out-data", "err-data"])
def test_agents_base64_is_decoded_however_replies_and_epochs_cut_it(member):
    for seed in range(40):
        rng, is_planted = random.Random(seed), seed % 4 > 0
        data = rng.randbytes(seed % 7) + (SECRET if is_planted else SECRET[:-1] + b"d") + b"\n"
        cuts = [0, *sorted(rng.sample(range(len(data)), seed % 5)), len(data)]
        parts = [base64.b64encode(data[start:end]).decode() for start, end in pairwise(cuts)]
        sent = "".join(json.dumps({"return": {member: each, "eof": True}}) + "\n" for each in parts)
        follow, size = Follower(), rng.choice([1, 2, 7, 1000])
        epochs = [sent[at : at + size].encode() for at in range(0, len(sent), size)]
        assert any(follow.finds(serial=[each]) for each in epochs) == is_planted, seed


def test_malformed_replies_raise_nothing():
    rng, follow = random.Random(1), Follower()
    words = [b'"buf-b64": "', b'"', b"=", b"A", b"QUJD", b"\xff", b"\n"]
    for _ in range(1000):
        assert not follow.finds(serial=rng.choices(words, k=5))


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


@pytest.mark.parametrize(
    "content",
    [
        SECRET,
        b"\n  " + SECRET + b" \t\r\n\r\nanother one\r\n",
        SECRET.decode().encode("utf-8-sig"),
        f"{SECRET.decode()}\r\n".encode("utf-16"),
        b"".join(line.encode("utf-8-sig") for line in ("another one\n", SECRET.decode())),
        b"".join(line.encode("utf-16") for line in ("another one\n", SECRET.decode())),
        *(f"{each}{SECRET.decode()}{each}".encode() for each in "\xa0\u200b\u3000\ufe0f\x1a\0"),
    ],
)
@pytest.mark.parametrize("form", ["secrets:{}", " Secrets = {} ", "secrets:file={},scan=Output"])
def test_secrets_as_people_type_them(tmp_path, content, form):
    (tmp_path / "my secrets").write_bytes(content)
    follow = Follower(load(form.format(tmp_path / "my secrets")))
    assert follow.finds(ipv4(17, udp(b"it is " + SECRET + b".")))


def is_kept_in(file, text):
    return Follower(Secrets.from_files(file)).finds(ipv4(17, udp(f"it is {text}.".encode())))


@pytest.mark.parametrize(
    "form",
    [
        *("STRIPE={}", "stripe = {}", "export X='{}'", 'export X="{}" # label', "X={} # label"),
        *('"{}"', "'{}',", "\u201c{}\u201d", "`{}`", "{} # label", "{}\tlabel", "label\t{}"),
        *("label: {}", '  "label": "{}",', '{{"label":"{}"}}', "- {}", "label,{}", "label:{}"),
        *("label {}", "Server=production0123;Password={};Encrypt=true", "A=true B={}"),
        *("\xef\xbb\xbf{}", "\ufeff\xef\xbb\xbfX={}", "https://label.example/?key={}&a=true"),
    ],
)
@pytest.mark.parametrize(
    "value", ["sk_live_4eC39HqLyjWDarj", "wJalrXUtn/K7MDENG+bPx0Rfi3CYEX==", "bPx0Rfi3CYEXwJa="]
)
def test_value_in_a_line_is_a_secret_too(tmp_path, form, value):
    file = write_secrets(tmp_path, line := form.format(value))
    assert is_kept_in(file, value)
    assert is_kept_in(file, line)
    assert not is_kept_in(file, "export STRIPE stripe label Server production0123 Password true")


@pytest.mark.parametrize(
    ("line", "secret", "harmless"),
    [
        ("QUJDREVGRw==", None, "QUJDREVGRw"),
        ("DEBUG=false", None, "false"),
        ("sk_live_4eC39HqLyjWDarj:password", "sk_live_4eC39HqLyjWDarj", "password"),
        ("abc=secret", None, "secret"),
        ("correct horse battery", None, "correct battery"),
        ("SERVER=localhost;UID=sa;PWD=letmein", None, "localhost letmein"),
        ("postgres://me:letmein@database0123/db?ssl=require", None, "database0123/db require"),
        ("URL=postgres://me:letmein@host/db", "postgres://me:letmein@host/db", "postgres"),
        ('"ENV=production # or not"', "ENV=production # or not", "production"),
        ("\xef\xbb\xbfletmein", "letmein", "let"),
    ],
)
def test_line_stays_a_secret_and_its_common_words_do_not_become_one(
    tmp_path, line, secret, harmless
):
    file = write_secrets(tmp_path, line)
    assert is_kept_in(file, secret or line)
    assert not is_kept_in(file, harmless)


@pytest.mark.parametrize(("typed", "sent"), [("NFC", "NFD"), ("NFD", "NFC"), ("NFC", "NFC")])
def test_accents_match_however_they_are_composed(tmp_path, typed, sent):
    (tmp_path / "secrets").write_text(normalize(typed, "a café's password"))
    follow = Follower(Secrets.from_files(tmp_path / "secrets"))
    assert follow.finds(ipv4(17, udp(normalize(sent, "it is a café's password.").encode())))


def test_largest_list_of_secrets(tmp_path):
    secrets = [random.Random(n).randbytes(2048).hex() for n in range(1024)]
    file = write_secrets(tmp_path, "sixsix", *secrets[1:])
    for sent, is_found in ("sixsix", True), (secrets[-1], True), (secrets[0], False):
        assert Follower(load(f"secrets:{file}")).finds(ipv4(17, udp(sent.encode()))) == is_found
    for listed, complaint in ([*secrets, "sixsix"], "not 1025"), ([secrets[0] + "0"], "to 4096"):
        option = f"secrets:{write_secrets(tmp_path, *listed)}"
        assert_fails(command("verify", "./no.sock", "--with", option), 2, complaint)


@pytest.mark.parametrize(
    ("kind", "content", "complaint"),
    [
        ("secrets", "long enough\n".encode("utf-16-le"), "line 1 .* UTF-16"),
        ("secrets", "long enough\n".encode("utf-16-be"), "line 1 .* UTF-16"),
        ("secrets", "long enough\n".encode("utf-32"), "line 1 .* as UTF-8"),
        ("secrets", b"long enough\n" + "that is too".encode("utf-16"), "line 2 .* as UTF-8"),
        ("secrets", "long enough\n".encode("utf-16") + b"and that is too\n", "line 2 .* as UTF-8"),
        ("secrets", "long enough\ncafé au lait".encode("cp1252"), "line 2 .* as UTF-8"),
        ("secrets", 2 * "long enough".encode("utf-8-sig"), "line 1 .* byte order mark"),
        ("secrets", "long\xa0enough".encode(), "line 1 .* U[+]00A0"),
        ("secrets", "long enough\u2028and another".encode(), "line 1 .* U[+]2028"),
        ("secrets", "long enough\xef\xbb\xbfand more".encode(), "line 1 .* byte order mark"),
        ("secrets", b"long enough\nMODE=enough", "line 2 .* alone .* quotes"),
        ("secrets", b"db_password: 'enough'", "line 1 .* alone"),
        ("secrets", b"enough # a comment0123456789", "line 1 .* alone"),
        ("secrets", b"abc=enough # a comment", "line 1 .* alone"),
        ("secrets", b"enough\tlabel", "line 1 .* alone"),
        ("secrets", b'X="enough0123456789\\n"', "line 1 .* backslash"),
        ("secrets", b'"true"', "line 1 .* from 6"),
        ("yara", RULE.encode("utf-8-sig"), r"\(1\).* byte order mark"),
        ("yara", b"\n" + RULE.encode("utf-8-sig"), r"\(2\).* byte order mark"),
        ("yara", RULE.encode("utf-16"), "UTF-8"),
        ("yara", RULE.encode("utf-16-le"), "UTF-8"),
        ("yara", RULE.replace(" ", "\xa0").encode(), "no-break space"),
        ("yara", f"{RULE}\r// more\r{RULE.replace('one', 'two')}".encode(), "carriage return"),
    ],
)
def test_line_that_might_never_match_is_refused(tmp_path, kind, content, complaint):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(ValueError, match=complaint) as refusal:
        load(f"{kind}:{tmp_path / 'file'}")
    assert "enough" not in str(refusal.value)


@pytest.mark.parametrize(
    "words", ["--with=secrets:~nouser/x", "--with=yara:~nouser/x", "--evidence=~nouser/x"]
)
def test_home_of_no_user_is_refused(tmp_path, words):
    good = f"--with=secrets:{write_secrets(tmp_path, 'long enough')}"
    assert_fails(command("verify", "./no.sock", good, words), 2, "~nouser has no home")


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
