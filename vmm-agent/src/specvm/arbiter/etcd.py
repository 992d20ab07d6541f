# SPDX-License-Identifier: GPL-2.0-or-later
"""An arbiter in etcd 3.4 or later: a key for each session that was claimed, with no lease.

A claim is one transaction, posted to etcd's JSON gateway. http.client follows neither
redirects nor the proxy settings of the environment.
"""

import base64
import functools
import http.client
import json
import ssl
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from specvm.arbiter.base import Arbiter, Exchange
from specvm.errors import ArbiterError

_DEFAULT_PORT = 2379
_DEFAULT_PREFIX = "/specvm/claims"
_TLS_OPTIONS = ("cacert", "cert", "key")
_OPTIONS = (*_TLS_OPTIONS, "user", "password-file")
_LONGEST_REPLY = 1 << 16
_LONGEST_COMPLAINT = 300
_FIXES = {
    "database space exceeded": "a NOSPACE alarm: make room, then use 'etcdctl alarm disarm'",
    "HTTP 404": "if this is etcd, set enable-grpc-gateway",
    "CommonName": "use a client certificate without one, and log in with user=",
}


class EtcdArbiter(Arbiter):
    """etcd[s]://HOST[:PORT][,HOST[:PORT]...][/PREFIX][?OPTION=VALUE[&...]]"""

    def __init__(self, uri: str) -> None:
        name, _, query = uri.partition("?")
        scheme, _, rest = name.partition("://")
        hosts, _, prefix = rest.partition("/")
        if "@" in hosts:
            raise ArbiterError(
                "an arbiter's name is no place for a password. Use ?user=NAME&password-file=PATH."
            )
        super().__init__(name)
        self._prefix = "/" + unquote(prefix).strip("/") if prefix.strip("/") else _DEFAULT_PREFIX
        try:
            self._endpoints = {each: _parse_endpoint(each) for each in hosts.split(",")}
            options = _parse_options(query, scheme)
            self._tls = _tls_context(options) if scheme == "etcds" else None
            self._login = _login(options)
        except ValueError as error:
            raise ArbiterError(f"arbiter {name}: {error}.") from None

    def _ways(self) -> Mapping[str, Exchange]:
        return {
            name: functools.partial(self._exchange, *endpoint)
            for name, endpoint in self._endpoints.items()
        }

    def _exchange(self, host: str, port: int, session: str, record: bytes | None) -> bytes | None:
        key = _encode(f"{self._prefix}/{session}".encode())
        read = {"request_range": {"key": key}}
        write = [{"request_put": {"key": key, "value": _encode(record)}}] if record else []
        transaction = {
            "compare": [{"key": key, "target": "CREATE", "result": "EQUAL", "create_revision": 0}],
            "success": [*write, read],
            "failure": [read],
        }
        try:
            with closing(self._connection(host, port)) as connection:
                headers = {}
                if self._login:
                    token = _post(connection, "auth/authenticate", self._login, {})["token"]
                    headers["Authorization"] = token
                reply = _post(connection, "kv/txn", transaction, headers)
            found = reply["responses"][-1]["response_range"].get("kvs")
            return base64.b64decode(found[0].get("value", "")) if found else None
        except OSError:
            raise
        except (http.client.HTTPException, ValueError, LookupError, TypeError, AttributeError):
            raise OSError("it does not answer as etcd's JSON gateway does") from None

    def _connection(self, host: str, port: int) -> http.client.HTTPConnection:
        if self._tls:
            return http.client.HTTPSConnection(host, port, timeout=self.timeout, context=self._tls)
        return http.client.HTTPConnection(host, port, timeout=self.timeout)


def _post(
    connection: http.client.HTTPConnection, call: str, body: object, headers: Mapping[str, str]
) -> Any:
    connection.request("POST", f"/v3/{call}", json.dumps(body).encode(), dict(headers))
    response = connection.getresponse()
    reply = response.read(_LONGEST_REPLY)
    if response.status != http.client.OK:
        raise OSError(_complaint(response, reply))
    return json.loads(reply)


def _complaint(response: http.client.HTTPResponse, reply: bytes) -> str:
    """etcd's own errors are JSON. Those of the web server in front of it are plain text."""
    if response.headers.get_content_type() == "application/json":
        text = json.loads(reply)["message"]
    else:
        text = f"HTTP {response.status}: {reply.decode(errors='replace')}"
    line = "".join(filter(str.isprintable, " ".join(text.split())))[:_LONGEST_COMPLAINT]
    return "".join([line, *(f" ({fix})" for sign, fix in _FIXES.items() if sign in line)])


def _encode(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _parse_endpoint(text: str) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{text}")
        if parts.hostname and parts.netloc == text and parts.port != 0 and " " not in text:
            parts.hostname.encode("idna")  # as the resolver will
            return parts.hostname, parts.port or _DEFAULT_PORT
    except ValueError:
        pass
    raise ValueError(f"{text!r} is not HOST or HOST:PORT")


def _parse_options(query: str, scheme: str) -> dict[str, str]:
    options = {}
    for option in filter(None, query.split("&")):
        name, _, value = option.partition("=")
        if name not in _OPTIONS:
            raise ValueError(f"{name!r} is not an option. There are {', '.join(_OPTIONS)}")
        if not value:
            raise ValueError(f"{name} needs a value")
        if name in _TLS_OPTIONS and scheme != "etcds":
            raise ValueError(f"{name} is for TLS. Write etcds://")
        options[name] = unquote(value)
    return options


def _tls_context(options: Mapping[str, str]) -> ssl.SSLContext:
    if "key" in options and "cert" not in options:
        raise ValueError("key needs cert")
    files = options.get("cacert")
    try:
        context = ssl.create_default_context(cafile=files)
        if "cert" in options:
            files = " and ".join(options[name] for name in ("cert", "key") if name in options)
            # An empty password, lest OpenSSL ask a terminal for one.
            context.load_cert_chain(options["cert"], options.get("key"), password="")
    except OSError as error:
        raise ValueError(f"cannot load {files}: {error.strerror}") from None
    return context


def _login(options: Mapping[str, str]) -> dict[str, str] | None:
    if ("user" in options) != ("password-file" in options):
        raise ValueError("user and password-file go together")
    if "user" not in options:
        return None
    try:
        password = Path(options["password-file"]).read_text().rstrip("\r\n")
    except OSError as error:
        raise ValueError(f"cannot read {error.filename}: {error.strerror}") from None
    return {"name": options["user"], "password": password}
