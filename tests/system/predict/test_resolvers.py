# SPDX-License-Identifier: GPL-2.0-or-later
"""The resolvers that come with specvm, against web servers and without a guest."""

import functools
import os
import socket
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from http.server import HTTPServer, SimpleHTTPRequestHandler
from itertools import takewhile
from socketserver import StreamRequestHandler, ThreadingTCPServer

import pytest

import specvm
from lab.host import run, wait_for
from lab.network.web import web_server
from specvm.predict.record import Record
from specvm.predict.resolver import load_resolver
from tests.support.specvm_command import assert_fails, command


@pytest.fixture
def web():
    with web_server({"/api/a": b"A", "/api/b?x=1": b"B", "/private": b"secret"}) as server:
        yield server


@pytest.fixture
def cache(web):
    with closing(specvm.HttpCache([f"{web.url}/api"])) as cache:
        yield cache


def resolve(resolver, question):
    return resolver.resolve(question.encode(), lambda _: None)


def test_the_cache_predicts_from_its_copy_and_revalidates(web, cache):
    assert cache.predict(b"/a") is None
    assert [resolve(cache, "/a"), resolve(cache, f"{web.url}/api/a#part\n")] == [b"A", b"A"]
    web.pages["/api/a"] = b"new"
    assert cache.predict(b"/a") == b"A"
    assert resolve(cache, "/a") == cache.predict(b"/a") == b"new"
    del web.pages["/api/a"]
    with pytest.raises(specvm.ResolveError, match="404 Not Found"):
        resolve(cache, "/a")
    assert cache.predict(b"/a") is None
    assert resolve(cache, f"{web.url.upper()}/api/b?x=1") == b"B"
    assert web.statuses == [200, 304, 200, 404, 200]


def test_a_date_revalidates_only_once_its_second_is_over(tmp_path):
    statuses = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, code):
            statuses.append(code)

    with HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        cache = specvm.HttpCache([f"http://127.0.0.1:{server.server_port}"])
        for name, modified in (("old", 1e9), ("fresh", 4e9)):
            (tmp_path / name).write_text(name)
            os.utime(tmp_path / name, (modified, modified))
            assert [resolve(cache, f"/{name}") for _ in range(2)] == [name.encode()] * 2
        server.shutdown()
    assert statuses == [200, 304, 200, 200]


@pytest.mark.parametrize(
    "question",
    [
        "{ours}/private",
        "{ours}/apis",
        "{other}/api/a",
        "{other_host}/api/a",
        "{ours}@{other_host}/api/a",
        "/../private",
        "/%2e%2e/private",
        "/%252e%252e%2fprivate",
        "/..;/private",
        "/a HTTP/1.1\r\nHost: other",
        "/\N{EM DASH}",
        "http://[/",
        "/" + "a" * 9000,
        "",
    ],
    ids=lambda question: question[:30],
)
def test_the_cache_reaches_nothing_but_its_origins(web, cache, question):
    with web_server({"/api/a": b"other"}) as other:
        places = {"ours": web.url, "other": other.url, "other_host": other.url.split("//")[1]}
        with pytest.raises(specvm.RefusedError):
            resolve(cache, question.format(**places))
        assert web.asked == other.asked == []


def test_a_redirect_is_not_followed(web, cache):
    web.raw_replies["/api/a"] = (
        f"HTTP/1.1 302 Found\r\nLocation: {web.url}/private\r\n\r\n".encode()
    )
    with pytest.raises(specvm.ResolveError, match="302 Found"):
        resolve(cache, "/a")
    assert web.asked == ["/api/a"]


@pytest.mark.parametrize(
    ("reply", "complaint"),
    [
        (b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nshort", "cut short"),
        (b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n5\r\nshort\r\n", "cut short"),
        (b"HTTP/1.1 200 OK\r\n\r\n" + bytes((1 << 20) + 1), "larger than 1 MiB"),
        (b"HTTP/1.1 304 Not Modified\r\n\r\n", "304 Not Modified"),
        (b"SSH-2.0\r\n", "is not HTTP"),
    ],
    ids=["short", "chunked", "large", "unasked", "other"],
)
def test_a_broken_reply_is_no_answer(web, cache, reply, complaint):
    web.raw_replies["/api/a"] = reply
    with pytest.raises(specvm.ResolveError, match=complaint):
        resolve(cache, "/a")
    assert cache.predict(b"/a") is None


def test_no_store_is_obeyed_and_a_closed_connection_is_replaced(web, cache):
    web.raw_replies["/api/a"] = (
        b"HTTP/1.1 200 OK\r\nCache-Control: No-Store\r\nContent-Length: 1\r\n\r\nA"
    )
    assert [resolve(cache, "/a"), resolve(cache, "/a")] == [b"A", b"A"]
    assert cache.predict(b"/a") is None


@contextmanager
def scripted_origin(reply):
    """`reply(path)` yields the pieces of a reply. The connection stays open."""

    class Handler(StreamRequestHandler):
        def handle(self):
            with suppress(OSError):
                while request := b"".join(takewhile(bytes.strip, self.rfile)):
                    for piece in reply(request.split()[1]):
                        self.wfile.write(piece)

    with ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()


def test_one_connection_serves_many_requests():
    page = b'HTTP/1.1 200 OK\r\nETag: "a"\r\nContent-Length: 1\r\n\r\nA'
    handlers, replies = set(), [page, b"HTTP/1.1 304 Not Modified\r\n\r\n", page]

    def reply(_):
        handlers.add(threading.current_thread())
        yield replies.pop()

    with scripted_origin(reply) as url, closing(specvm.HttpCache([url])) as cache:
        assert [resolve(cache, "/a") for _ in range(3)] == [b"A"] * 3
    assert len(handlers) == 1


def test_closing_ends_a_request_that_is_under_way(web):
    cache = specvm.HttpCache([web.url], timeout=600)
    with web.stalled(), ThreadPoolExecutor() as pool:
        answer = pool.submit(resolve, cache, "/api/a")
        wait_for(lambda: web.asked, "the request")
        cache.close()
        with pytest.raises(specvm.ResolveError, match="is closed"):
            answer.result()


def test_an_interim_reply_is_not_the_answer():
    def reply(path):
        yield b"HTTP/1.1 103 Early Hints\r\nLink: </style>\r\n\r\n"
        yield b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n" + path

    with scripted_origin(reply) as url, closing(specvm.HttpCache([url])) as cache:
        assert [resolve(cache, path) for path in ("/a", "/b", "/c")] == [b"/a", b"/b", b"/c"]


@pytest.mark.parametrize(
    ("start", "piece", "timeout", "complaint"),
    [
        (b"\r\n", b".", 0.2, "timed out"),
        (b"Transfer-Encoding: chunked\r\n\r\n-1\r\n", bytes(1 << 18), 600, "1 MiB|not HTTP"),
    ],
    ids=["drip", "flood"],
)
def test_an_endless_reply_ends(start, piece, timeout, complaint):
    def reply(_):
        yield b"HTTP/1.1 200 OK\r\n" + start
        while True:
            yield piece

    with scripted_origin(reply) as url, pytest.raises(specvm.ResolveError, match=complaint):
        resolve(specvm.HttpCache([url], timeout=timeout), "/")


@pytest.mark.parametrize("target", ["/s?q=100%&r=a%26b", "/a%20b%", "/s?path=a%2fb", "/s?a[0]=x|y"])
def test_the_origin_gets_the_url_as_it_was_asked(target):
    with web_server({target: b"A"}) as web, closing(specvm.HttpCache([web.url])) as cache:
        assert resolve(cache, target) == b"A"


@pytest.mark.parametrize("date", ["Fri Jan  1 09:00:00 2021", "Fri, 01 Jan 2021 09:00:00 -0000"])
def test_a_date_without_a_zone_spoils_no_reply(web, cache, date):
    head = f"Date: Sat, 02 Jan 2021 09:00:00 GMT\r\nLast-Modified: {date}\r\nContent-Length: 1"
    web.raw_replies["/api/a"] = f"HTTP/1.1 200 OK\r\n{head}\r\n\r\nA".encode()
    assert resolve(cache, "/a") == b"A"


def self_signed(folder, *subject):
    key, certificate = folder / "key", folder / "certificate"
    files = ("-keyout", key, "-out", certificate)
    run("openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", *subject, *files)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    return context, certificate


def test_a_common_name_is_enough_for_a_trusted_certificate(tmp_path, monkeypatch):
    context, certificate = self_signed(tmp_path, "/CN=localhost")
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    with web_server({"/a": b"A"}, tls=context) as web:
        with closing(specvm.HttpCache([web.url.replace("127.0.0.1", "localhost")])) as cache:
            assert resolve(cache, "/a") == b"A"
        with pytest.raises(specvm.ResolveError, match=r"mismatch|doesn't match"):
            resolve(specvm.HttpCache([web.url]), "/a")


def test_https_needs_a_trusted_certificate(tmp_path):
    subject = ("/CN=test", "-addext", "subjectAltName=IP:127.0.0.1")
    context, certificate = self_signed(tmp_path, *subject)
    with web_server({"/a": b"A"}, tls=context) as web:
        with pytest.raises(specvm.ResolveError, match="certificate verify failed"):
            resolve(specvm.HttpCache([web.url]), "/a")
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("SSL_CERT_FILE", str(certificate))
            with closing(specvm.HttpCache([web.url])) as cache:
                assert [resolve(cache, "/a"), resolve(cache, "/a")] == [b"A", b"A"]
            with pytest.raises(specvm.ResolveError, match=r"mismatch|doesn't match"):
                resolve(specvm.HttpCache([web.url.replace("127.0.0.1", "localhost")]), "/a")
        assert web.statuses == [200, 304]


def test_a_silent_origin_times_out(web):
    with web.stalled(), pytest.raises(specvm.ResolveError, match="timed out"):
        resolve(specvm.HttpCache([web.url], timeout=0.05), "/api/a")


def test_the_least_recently_used_copy_goes(web):
    web.pages = {f"/{name}": bytes(10_000) for name in "abc"}
    _, cache = load_resolver(f"http:origin={web.url},size=24K")
    for name in "abac":
        resolve(cache, f"/{name}")
    assert [bool(cache.predict(path.encode())) for path in web.pages] == [True, False, True]


@pytest.mark.parametrize(
    ("values", "quorum", "agreed"),
    [
        ("aab", None, "a"),
        ("a-a", None, "a"),
        ("a.a", None, "a"),
        ("abc", None, None),
        ("a--", None, None),
        ("aab", 3, None),
        ("ab.", 3, None),
        ("abbab", None, "b"),
    ],
)
def test_a_quorum_of_matching_replies(values, quorum, agreed):
    """A replica with '-' is down, and one with '.' hangs."""
    with ExitStack() as stack:
        urls = []
        for value in values:
            if value == "-":
                closed = stack.enter_context(socket.socket())
                closed.bind(("127.0.0.1", 0))
                urls.append(f"http://127.0.0.1:{closed.getsockname()[1]}")
                continue
            replica = stack.enter_context(web_server({"/key": value.encode()}))
            urls.append(replica.url)
            if value == ".":
                stack.enter_context(replica.stalled())
        client = stack.enter_context(closing(specvm.Quorum(urls, quorum=quorum, timeout=600)))
        guesses = []
        if agreed:
            assert client.resolve(b"/key", guesses.append) == agreed.encode()
            assert guesses[0].decode() in values
        else:
            with pytest.raises(specvm.ResolveError, match="replicas agree"):
                client.resolve(b"/key", guesses.append)


def test_rare_misses_do_not_stop_predictions():
    record = Record()
    for index in range(100):
        record.add(index % 4 != 0)
        assert record.score.is_predicting


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("--with ftp", "Choose among http, quorum"),
        ("--with no.such:Class", "cannot load no.such:Class"),
        ("--with pathlib:Path", "no subclass of specvm.Resolver"),
        ("--with http", "origin=URL"),
        ("--with http:origin=cache.example", "is no origin"),
        ("--with http:origin=http://a,colour=red", "unknown option 'colour'"),
        ("--with http:origin=http://a,size=big", "is not a size"),
        ("--with http:origin=http://a --with http:origin=http://b", "name=NAME"),
        ("--with http:origin=http://a --ask-ahead quorum", "no resolver 'quorum'"),
        ("--with http:origin=http://a --deadline 1h", "10 minutes"),
        ("--with quorum:replica=http://a,replica=http://A:80/", "vote twice"),
        ("--with quorum:replica=http://a,quorum=2", "from 1 to 1"),
    ],
)
def test_the_command_names_what_is_wrong(tmp_path, words, complaint):
    assert_fails(command("predict", tmp_path / "qmp.sock", *words.split()), 2, complaint)


def test_only_a_resolver_that_only_reads_may_ask_ahead():
    class Orders(specvm.Resolver):
        def resolve(self, question, guess):
            return b"ordered"

    with pytest.raises(ValueError, match="does not say that it only reads"):
        specvm.VM(None).resolve({"orders": Orders()}, ask_ahead=["orders"])
