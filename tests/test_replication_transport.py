# SPDX-License-Identifier: GPL-2.0-or-later
"""The link over a Unix socket, and over TLS with each side checking the other."""

import itertools

import pytest
from authority import Authority
from observe import refusal
from replicated import assert_takeover_is_refused

STANDBY_NAME = "standby.test"

_ids = itertools.count()


@pytest.fixture
def ours(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("ours"))


def add(vm, properties):
    id = f"object{next(_ids)}"
    vm.qmp("object-add", {"id": id, **properties})
    return id


def shared_key(folder, endpoint, key):
    folder = folder / str(next(_ids))
    folder.mkdir()
    (folder / "keys.psk").write_text(f"qemu:{key * 64}\n")
    return {"qom-type": "tls-creds-psk", "dir": str(folder), "endpoint": endpoint}


def replicate(guest, uri, credentials, name=STANDBY_NAME):
    guest.pair.replicate(uri, tls_creds=add(guest.vm, credentials), tls_hostname=name)


def assert_fails_over(guest):
    guest.pair.wait_protected()
    guest.write_note("carried")
    guest.count(3)
    guest.fail_over()
    guest.assert_note("carried")
    guest.count()


def test_unix_socket_with_an_awkward_name(guest):
    uri = f"unix:{guest.pair.folder}/a b,c=d:e"
    guest.pair.start_standby().qmp("speculation-standby", {"uri": uri})
    guest.pair.replicate(uri)
    assert_fails_over(guest)


def test_x509_admits_only_a_primary_that_is_trusted(guest, ours, tmp_path_factory):
    pair, theirs = guest.pair, Authority(tmp_path_factory.mktemp("theirs"))
    standby = pair.start_standby()
    only_primary = add(standby, {"qom-type": "authz-simple", "identity": "CN=primary.test"})
    server = add(standby, ours.issue("server", STANDBY_NAME))
    uri = pair.listen(tls_creds=server, tls_authz=only_primary)
    intruders = {
        "no certificate": ours.issue("client", None),
        "another authority": theirs.issue("client", "primary.test", trusting=ours),
        "another name": ours.issue("client", "other.test"),
    }
    for case, credentials in intruders.items():
        assert refusal(replicate, guest, uri, credentials), case
        assert_takeover_is_refused(standby)
    assert "TLS" in refusal(pair.replicate, uri)

    replicate(guest, uri, ours.issue("client", "primary.test"))
    assert_fails_over(guest)


def test_x509_primary_sends_only_to_a_standby_that_is_trusted(guest, ours, tmp_path_factory):
    pair, theirs = guest.pair, Authority(tmp_path_factory.mktemp("theirs"))
    standby, client = pair.start_standby(), ours.issue("client", "primary.test")
    uri = pair.listen(tls_creds=add(standby, theirs.issue("server", STANDBY_NAME, trusting=ours)))
    assert "certificate" in refusal(replicate, guest, uri, client).lower()
    uri = pair.listen(tls_creds=add(standby, ours.issue("server", STANDBY_NAME)))
    assert "other.test" in refusal(replicate, guest, uri, client, "other.test")
    assert "TLS" in refusal(replicate, guest, pair.listen(), client)
    assert_takeover_is_refused(standby)
    guest.count()


def test_credentials_that_check_nobody_are_refused(guest, ours):
    standby = guest.pair.start_standby()
    unchecked = {"verify-peer": False}
    for properties in (
        ours.issue("server", STANDBY_NAME) | unchecked,
        {"qom-type": "tls-creds-anon", "endpoint": "server"},
    ):
        assert "verify-peer" in refusal(guest.pair.listen, tls_creds=add(standby, properties))
    client = ours.issue("client", "primary.test")
    assert "endpoint" in refusal(guest.pair.listen, tls_creds=add(standby, client))
    assert "verify-peer" in refusal(replicate, guest, guest.pair.listen(), client | unchecked)


def test_shared_key_must_match_and_hides_the_stream(guest, tmp_path):
    pair = guest.pair
    standby = pair.start_standby()
    server = add(standby, shared_key(tmp_path, "server", "a"))
    uri = pair.listen(tls_creds=server)
    assert refusal(replicate, guest, uri, shared_key(tmp_path, "client", "b"))
    assert_takeover_is_refused(standby)

    def recorded_sync(credentials, **listening):
        uri = pair.listen(relay=True, **listening)
        pair.link.to_standby.record = recording = bytearray()
        pair.replicate(uri, **credentials)
        pair.wait_protected()
        return recording

    client = {"tls_creds": add(guest.vm, shared_key(tmp_path, "client", "a"))}
    assert b"SPECVMR" not in recorded_sync(client, tls_creds=server)
    assert_fails_over(guest)
    pair.start_standby()
    assert b"SPECVMR" in recorded_sync({})
