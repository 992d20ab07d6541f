# SPDX-License-Identifier: GPL-2.0-or-later
"""One claim wins a session, for ever: in real etcd, and in a folder."""

import errno
import http.client
import http.server
import json
import os
import socket
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from urllib.parse import quote

import pytest

from lab.host import wait_for
from lab.hosts.etcd import arbiter_name, etcd
from specvm import ArbiterError
from specvm.arbiter import Arbiter, open_arbiter
from tests.support.authority import Authority

ROLES = ("primary", "standby")


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """A busy host can take seconds for one fsync."""
    monkeypatch.setattr(Arbiter, "timeout", 60)


@pytest.fixture(scope="module")
def member(tmp_path_factory):
    with etcd(tmp_path_factory.mktemp("etcd")) as (member,):
        yield member


@pytest.fixture(params=["folder", "etcd"])
def name(request, tmp_path):
    if request.param == "folder":
        return str(tmp_path)
    return arbiter_name([request.getfixturevalue("member")])


@pytest.fixture
def session():
    return str(uuid.uuid4())


def complaint(name, session):
    with pytest.raises(ArbiterError) as raised:
        open_arbiter(name).claim(session, "primary")
    (line,) = str(raised.value).splitlines()
    return line


def claim_patiently(name, session, role):
    """As a supervisor does while etcd elects a leader."""

    def attempt():
        try:
            return open_arbiter(name).claim(session, role)
        except ArbiterError:
            return None

    return wait_for(attempt, "a verdict")


@pytest.mark.parametrize("first", ROLES)
def test_first_claim_wins_and_can_be_repeated(name, session, first):
    assert open_arbiter(name).winner(session) is None
    assert [open_arbiter(name).claim(session, role) for role in (first, *ROLES)] == [first] * 3
    assert open_arbiter(name).winner(session) == first
    assert open_arbiter(name).winner(str(uuid.uuid4())) is None


def test_identity_belongs_to_the_store_and_not_to_its_name(name, tmp_path_factory):
    with ThreadPoolExecutor(6) as pool:
        (identity,) = set(pool.map(lambda _: open_arbiter(name).identity(), range(6)))
    assert open_arbiter(f"{name}/").identity(create=False) == identity
    other = open_arbiter(str(tmp_path_factory.mktemp("other")))
    assert other.identity(create=False) is None
    assert other.identity() != identity
    assert "not a session" in complaint(name, str(uuid.UUID(int=2**128 - 1)))


def race(claim):
    """The verdicts that six claims of one session get when they start together."""
    session, start = str(uuid.uuid4()), threading.Barrier(6)

    def run(role):
        start.wait()
        return claim(session, role)

    with ThreadPoolExecutor(6) as pool:
        return set(pool.map(run, ROLES * 3))


def test_racing_claims_get_one_verdict(name):
    for _ in range(20):
        assert len(race(open_arbiter(name).claim)) == 1


def test_looking_in_place_of_claiming_gets_two(name):
    arbiter = open_arbiter(name)

    def look_then_claim(session, role):
        winner = arbiter.winner(session)
        arbiter.claim(session, role)
        return winner or role

    wait_for(lambda: len(race(look_then_claim)) == 2, "the race to show")


@pytest.mark.parametrize("bad", ["", "../up", "a/b", "A" * 36])
def test_session_from_a_peer_is_not_trusted(tmp_path, bad):
    folder = tmp_path / "claims"
    folder.mkdir()
    assert "not a session" in complaint(str(folder), bad)
    assert list(tmp_path.rglob("*")) == [folder]


@pytest.mark.parametrize(
    ("bad", "word"),
    [
        ("claims", "absolute path"),
        ("", "absolute path"),
        ("http://127.0.0.1:1", "etcd://"),
        ("etcd://", "HOST:PORT"),
        ("etcd://127.0.0.1:1,", "HOST:PORT"),
        ("etcd://127.0.0.1:99999", "HOST:PORT"),
        ("etcd://a..b", "HOST:PORT"),
        ("etcd://me:secret@127.0.0.1:1", "password-file"),
        ("etcd://127.0.0.1:1?cacert=/ca.pem", "etcds://"),
        ("etcd://127.0.0.1:1?user=me", "go together"),
        ("etcds://127.0.0.1:1?verify=no", "not an option"),
        ("etcds://127.0.0.1:1?cacert=/no/such.pem", "/no/such.pem"),
    ],
)
def test_bad_name_is_refused_at_once(bad, word):
    with pytest.raises(ArbiterError, match=word) as raised:
        open_arbiter(bad)
    assert "secret" not in str(raised.value)


def test_storage_that_is_not_mounted_gives_no_verdict(storage, tmp_path, session):
    assert "No such file" in complaint(str(tmp_path / "share/claims"), session)
    assert "mount point" in complaint(str(storage.path), session)


def test_claim_in_a_folder_outlasts_a_power_cut(storage, session):
    folder = storage.path / "claims"
    folder.mkdir()
    storage.settle()
    assert open_arbiter(str(folder)).claim(session, "standby") == "standby"
    (folder / "unsynced").write_text("control")
    storage.power_off()
    storage.power_on(seed=0, keep=0)
    assert not (folder / "unsynced").exists()
    assert open_arbiter(str(folder)).claim(session, "primary") == "standby"


@pytest.mark.parametrize("error", [errno.EEXIST, errno.EIO], ids=["repeated", "timed out"])
def test_link_whose_reply_was_lost_on_nfs_still_wins(tmp_path, session, monkeypatch, error):
    def link_but_fail(*arguments, link=os.link, **options):
        link(*arguments, **options)
        raise OSError(error, os.strerror(error))

    with monkeypatch.context() as patch:
        patch.setattr(os, "link", link_but_fail)
        if error == errno.EIO:
            assert "Input/output error" in complaint(str(tmp_path), session)
        else:
            assert open_arbiter(str(tmp_path)).claim(session, "primary") == "primary"
    assert [open_arbiter(str(tmp_path)).claim(session, role) for role in ROLES] == ["primary"] * 2


def test_damaged_record_lets_nobody_win(tmp_path, session):
    (tmp_path / session).touch()
    assert "damaged" in complaint(str(tmp_path), session)


def test_claim_whose_reply_etcd_lost_can_be_repeated(member, session, monkeypatch):
    def lose(connection, receive=http.client.HTTPConnection.getresponse):
        receive(connection).read()
        raise ConnectionResetError(errno.ECONNRESET, "lost")

    name = arbiter_name([member])
    with monkeypatch.context() as patch:
        patch.setattr(http.client.HTTPConnection, "getresponse", lose)
        assert "lost" in complaint(name, session)
    assert [open_arbiter(name).claim(session, role) for role in reversed(ROLES)] == ["primary"] * 2


def test_prefixes_keep_claims_apart(member, session):
    for role in ROLES:
        assert open_arbiter(f"{arbiter_name([member])}/{role}").claim(session, role) == role


def test_proxy_in_the_environment_is_not_used(member, session, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        for variable in ("http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"):
            monkeypatch.setenv(variable, "http://{}:{}".format(*proxy.getsockname()))
        for variable in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(variable, raising=False)
        assert open_arbiter(arbiter_name([member])).claim(session, "primary") == "primary"
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()


@pytest.mark.parametrize("body", [b"<html>", b"{}", b"[]", b'{"responses": [7]}'])
def test_other_web_server_gives_no_verdict(session, body):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(body)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        assert "JSON gateway" in complaint(f"etcd://127.0.0.1:{server.server_port}", session)


def post(member, call, body):
    with closing(http.client.HTTPConnection(member.endpoint)) as connection:
        connection.request("POST", f"/v3/{call}", json.dumps(body))
        assert connection.getresponse().status == 200


def test_etcd_without_space_fails_the_check_as_it_would_a_claim(tmp_path, session):
    with etcd(tmp_path) as members:
        arbiter, alarm = open_arbiter(arbiter_name(members)), {"memberID": 1, "alarm": "NOSPACE"}
        identity = arbiter.identity()
        post(members[0], "maintenance/alarm", {"action": "ACTIVATE", **alarm})
        assert "space exceeded" in complaint(arbiter.name, session)
        with pytest.raises(ArbiterError, match="alarm disarm"):
            arbiter.identity()
        post(members[0], "maintenance/alarm", {"action": "DEACTIVATE", **alarm})
        assert arbiter.identity() == identity


def test_full_folder_fails_the_check_as_it_would_a_claim(tmp_path, monkeypatch):
    def no_space(*arguments, **options):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    arbiter = open_arbiter(str(tmp_path))
    arbiter.identity()
    monkeypatch.setattr(os, "link", no_space)
    with pytest.raises(ArbiterError, match="No space"):
        arbiter.identity()


def test_etcd_without_its_gateway_is_quoted(tmp_path, session):
    with etcd(tmp_path, options=["--enable-grpc-gateway=false"]) as members:
        line = complaint(arbiter_name(members), session)
    assert "404 page not found" in line
    assert "enable-grpc-gateway" in line


def test_etcd_cluster_needs_a_majority_and_forgets_nothing(tmp_path, session, monkeypatch):
    with etcd(tmp_path, size=3) as members:
        name = arbiter_name(members)
        monkeypatch.setattr(Arbiter, "timeout", 2)
        members[0].freeze()
        assert claim_patiently(name, session, "standby") == "standby"

        members[1].kill()
        line = complaint(name, str(uuid.uuid4()))
        assert f"{members[0].endpoint}: no answer" in line
        assert f"{members[1].endpoint}: Connection refused" in line

        for member in members:
            member.kill()
            member.start()
        assert claim_patiently(arbiter_name(members[:1]), session, "primary") == "standby"


def test_etcd_over_tls_checks_both_sides(tmp_path_factory, session):
    ours, other = (Authority(tmp_path_factory.mktemp("an authority")) for _ in range(2))
    key, certificate = ours.folder / "etcd-key.pem", ours.folder / "etcd-cert.pem"
    # The gateway is a client of its own server, and shows it this certificate.
    ours._request(
        *("etcd", key, certificate, "FALSE", "digitalSignature"),
        *("-CA", ours.certificate, "-CAkey", ours.key),
        *("-addext", "subjectAltName=IP:127.0.0.1"),
        *("-addext", "extendedKeyUsage=serverAuth,clientAuth"),
    )
    options = [f"--cert-file={certificate}", f"--key-file={key}", "--client-cert-auth"]
    options.append(f"--trusted-ca-file={ours.certificate}")

    def name(trusted, signer):
        client = quote(signer.issue("client", "supervisor")["dir"])
        return (
            f"{arbiter_name(members, 'etcds')}?cacert={quote(str(trusted.certificate))}"
            f"&cert={client}/client-cert.pem&key={client}/client-key.pem"
        )

    with etcd(tmp_path_factory.mktemp("etcd"), tls_options=options) as members:
        assert "certificate verify failed" in complaint(name(other, ours), session)
        assert "mismatch" in complaint(name(ours, ours).replace("127.0.0.1", "localhost"), session)
        complaint(name(ours, other), session)
        complaint(arbiter_name(members), session)
        assert open_arbiter(name(ours, ours)).claim(session, "standby") == "standby"


def test_etcd_with_passwords(tmp_path, session):
    password = tmp_path / "password"
    with etcd(tmp_path / "etcd") as members:
        for call, body in (
            ("user/add", {"name": "root", "password": "right"}),
            ("role/add", {"name": "root"}),
            ("user/grant", {"user": "root", "role": "root"}),
            ("enable", {}),
        ):
            post(members[0], f"auth/{call}", body)
        name = f"{arbiter_name(members)}?user=root&password-file={quote(str(password))}"
        assert "user name is empty" in complaint(arbiter_name(members), session)
        password.write_text("wrong\n")
        assert "authentication failed" in complaint(name, session)
        password.write_text("right\n")
        assert open_arbiter(name).claim(session, "standby") == "standby"
