# SPDX-License-Identifier: GPL-2.0-or-later
"""The link over a Unix socket, and over TLS with each side checking the other."""

import itertools

import pytest

from lab.host import PATIENCE, wait_for
from lab.machines.devices import Args
from lab.machines.machine import Machine
from specvm import ReplicationError
from tests.support.authority import Authority
from tests.support.guests.replicated import assert_takeover_is_refused, replicated_guest
from tests.support.observe import refusal

pytestmark = pytest.mark.fresh(guest=replicated_guest)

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


def test_plain_text_on_a_network_is_refused_by_each_side_unless_named(guest):
    pair = guest.pair
    standby = pair.start_standby()
    for host in (pair.host_of(standby).link_address, "0.0.0.0", "[::]", ""):
        assert "--plain-text" in refusal(standby.standby, f"tcp:{host}:0")
    assert standby.status().replication.state == "off"
    for host in ("127.0.0.1", "127.1.2.3", "localhost"):
        standby.standby(f"tcp:{host}:0")
    assert "not both" in refusal(pair.listen, plain_text=True, tls_key="5eed" * 8)

    uri = pair.listen(relay=True)
    assert "--plain-text" in refusal(guest.vm.replicate, uri)
    assert pair.link.to_standby.passed == 0
    assert "not both" in refusal(pair.replicate, uri, plain_text=True, tls_key="5eed" * 8)
    guest.vm.replicate(pair.listen(), link_timeout=PATIENCE, plain_text=True)


def test_loopback_needs_no_key(guest, tmp_path):
    pair = guest.pair
    machine = pair.with_blank_images(pair.machine, tmp_path)
    standby = pair.start(machine, pair.host_of(guest.vm), as_standby=True)
    guest.vm.replicate(standby.standby("tcp:127.0.0.1:0"), link_timeout=PATIENCE)
    assert standby.status().replication.synced


def test_key_file_is_made_once_and_a_bad_one_is_refused(guest, tmp_path):
    pair, path = guest.pair, tmp_path / "pair.key"
    standby = pair.start_standby()
    anywhere = f"tcp:{pair.host_of(standby).link_address}:0"
    standby.standby(anywhere, tls_key_file=path)
    key = path.read_text()
    uri = standby.standby(anywhere, tls_key_file=path)
    assert (path.read_text(), path.stat().st_mode & 0o777) == (key, 0o600)

    other = tmp_path / "other.key"
    with pytest.raises(ReplicationError, match="Copy the standby's"):
        guest.vm.replicate(uri, tls_key_file=other)
    for text, mode, word in ((key, 0o644, "chmod"), (f"x{key}", 0o600, "hexadecimal")):
        other.write_text(text)
        other.chmod(mode)
        with pytest.raises(ReplicationError, match=word) as refused:
            guest.vm.replicate(uri, tls_key_file=other)
        assert key.strip() not in str(refused.value)
    other.write_text(key[::-1])
    assert "TLS" in refusal(guest.vm.replicate, uri, tls_key_file=other)
    other.write_text(key.upper(), encoding="utf-8-sig", newline="\r\n")
    guest.vm.replicate(uri, link_timeout=PATIENCE, tls_key_file=other)


def test_mistakes_with_keys_and_addresses_are_named(launch_cluster, tmp_path):
    pair = launch_cluster(Machine(devices=[Args(["-S"])]), booted=False)
    standby, key = pair.start_standby(), "5eed" * 8

    def assert_both_say(ours, theirs, uri, **options):
        assert ours in refusal(pair.replicate, uri, **options)
        wait_for(lambda: theirs in (standby.status().replication.error or ""), theirs)
        assert ".." not in refusal(standby.takeover)

    assert_both_say("another key", "another key", pair.listen(tls_key=key), tls_key=key[::-1])
    assert_both_say("TLS or neither", "does not use TLS", pair.listen(tls_key=key))
    assert_both_say("does not use TLS", "TLS", pair.listen(), tls_key=key)

    new, old = tmp_path / "new.key", tmp_path / "old.key"
    host = pair.host_of(standby).link_address
    uri = standby.standby(f"tcp://{host}:0/", tls_key_file=old)
    for path in (new, old):
        assert "no address" in refusal(standby.standby, "nowhere", tls_key_file=path)
    assert not new.exists()
    pair.primary.replicate(uri.replace(":", "://", 1), link_timeout=PATIENCE, tls_key_file=old)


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
