# SPDX-License-Identifier: GPL-2.0-or-later
"""A driver for both of a TPM's interfaces, and the commands of a TPM 2.0 that seal a key."""

import hashlib
import struct

from lab.host import LabError, wait_for
from lab.qtest.bus import Bus

# The firmware clears RAM at the next reset if this byte of the PPI page is 1.
CLEAR_RAM_AT_RESET = 0xFED4515A

_BASE = 0xFED40000
_CRB_LOCALITY, _CRB_START, _CRB_DATA = _BASE + 0x08, _BASE + 0x4C, _BASE + 0x80
_TIS_ACCESS, _TIS_STATUS, _TIS_DATA = _BASE, _BASE + 0x18, _BASE + 0x24
_TIS_REQUEST, _TIS_HAS_DATA, _TIS_GO, _TIS_READY = 0x02, 0x10, 0x20, 0x40
_HEADER = struct.Struct(">HII")

_EVICT, _CREATE_PRIMARY, _STARTUP, _UNSEAL, _FLUSH = 0x120, 0x131, 0x144, 0x15E, 0x165
_START_SESSION, _GET_RANDOM, _READ_PCR, _POLICY_PCR, _EXTEND = 0x176, 0x17B, 0x17E, 0x17F, 0x182
_OWNER, _NULL, _PASSWORD, _PERSISTENT = 0x40000001, 0x40000007, 0x40000009, 0x81000000
_KEYED_HASH, _SHA256, _NO_ALGORITHM = 0x08, 0x0B, 0x10
_FIXED_AND_NO_LOCKOUT = 0x412
_POLICY_SESSION = 1
_PCR = 16
_PCR_SELECTION = struct.pack(">IHB3s", 1, _SHA256, 3, (1 << _PCR).to_bytes(3, "little"))
# The codes of errors, without the number of the argument that they blame.
_ERROR_MASK, _NO_SUCH_HANDLE, _POLICY_FAILS = 0xBF, 0x8B, 0x9D


class TpmError(LabError):
    def __init__(self, code: int) -> None:
        super().__init__(f"the TPM answers with error {code:#x}")
        self.code = code


def _sized(data: bytes) -> bytes:
    return struct.pack(">H", len(data)) + data


def _words(*numbers: int) -> bytes:
    return struct.pack(f">{len(numbers)}I", *numbers)


def _authorized(session: int = _PASSWORD) -> bytes:
    """With no password, and the session stays open."""
    return _words(9, session) + _sized(b"") + b"\1" + _sized(b"")


class Tpm:
    """A key is sealed to PCR 16 as a reset leaves it, and stays in the TPM under its number."""

    def __init__(self, bus: Bus, model: str = "tpm-crb") -> None:
        self._bus, self._is_crb = bus, model == "tpm-crb"

    def send(self, tag: int, code: int, body: bytes) -> None:
        bus, request = self._bus, _HEADER.pack(tag, _HEADER.size + len(body), code) + body
        if self._is_crb:
            bus.store(_CRB_LOCALITY, 1)
            bus.write(_CRB_DATA, request)
            bus.store(_CRB_START, 1)
        else:
            bus.store(_TIS_ACCESS, _TIS_REQUEST, 1)
            bus.store(_TIS_STATUS, _TIS_READY, 1)
            bus.run([f"writeb {_TIS_DATA} {byte}" for byte in request])
            bus.store(_TIS_STATUS, _TIS_GO, 1)

    def has_answered(self) -> bool:
        if self._is_crb:
            return not self._bus.load(_CRB_START)
        return bool(self._bus.load(_TIS_STATUS, 1) & _TIS_HAS_DATA)

    def receive(self) -> bytes:
        """What follows the response's header."""
        wait_for(self.has_answered, "the TPM to answer")
        _, size, error = _HEADER.unpack(self._read(0, _HEADER.size))
        if error:
            raise TpmError(error)
        return self._read(_HEADER.size, size - _HEADER.size)

    def _read(self, offset: int, size: int) -> bytes:
        if self._is_crb:
            return self._bus.read(_CRB_DATA + offset, size)
        return bytes(int(each, 16) for each in self._bus.run([f"readb {_TIS_DATA}"] * size))

    def _run(self, code: int, body: bytes, *, has_session: bool = False) -> bytes:
        self.send(0x8002 if has_session else 0x8001, code, body)
        return self.receive()

    def start_up(self) -> "Tpm":
        """As the firmware does after each reset."""
        self._run(_STARTUP, bytes(2))
        return self

    def random(self) -> bytes:
        return self._run(_GET_RANDOM, struct.pack(">H", 16))[2:]

    def start_measuring(self) -> None:
        self.send(0x8002, _EXTEND, _words(_PCR) + _authorized() + _words(1) + b"\0\x0b" + bytes(32))

    def measure(self) -> None:
        """Change the PCR, which locks all keys until a reset."""
        self.start_measuring()
        self.receive()

    def pcr(self) -> bytes:
        return self._run(_READ_PCR, _PCR_SELECTION)[-32:]

    def seal(self, number: int, key: bytes) -> None:
        steps = bytes(32) + _words(_POLICY_PCR) + _PCR_SELECTION
        policy = hashlib.sha256(steps + hashlib.sha256(bytes(32)).digest()).digest()
        public = struct.pack(">HHI", _KEYED_HASH, _SHA256, _FIXED_AND_NO_LOCKOUT) + _sized(policy)
        public += struct.pack(">H", _NO_ALGORITHM) + _sized(b"")
        parts = _sized(_sized(b"") + _sized(key)) + _sized(public) + _sized(b"") + _words(0)
        request = _words(_OWNER) + _authorized() + parts
        handle = self._run(_CREATE_PRIMARY, request, has_session=True)[:4]
        request = _words(_OWNER) + handle + _authorized() + _words(_PERSISTENT + number)
        self._run(_EVICT, request, has_session=True)
        self._run(_FLUSH, handle)

    def start_removing(self, number: int) -> None:
        handle = _words(_PERSISTENT + number)
        self.send(0x8002, _EVICT, _words(_OWNER) + handle + _authorized() + handle)

    def remove(self, number: int) -> None:
        self.start_removing(number)
        self.receive()

    def unseal(self, number: int) -> bytes | str:
        """The key, or "missing", or "locked"."""
        kind = struct.pack(">BHH", _POLICY_SESSION, _NO_ALGORITHM, _SHA256)
        request = _words(_NULL, _NULL) + _sized(bytes(16)) + _sized(b"") + kind
        session = self._run(_START_SESSION, request)[:4]
        try:
            self._run(_POLICY_PCR, session + _sized(b"") + _PCR_SELECTION)
            request = _words(_PERSISTENT + number) + _authorized(int.from_bytes(session, "big"))
            reply = self._run(_UNSEAL, request, has_session=True)
        except TpmError as error:
            reasons = {_NO_SUCH_HANDLE: "missing", _POLICY_FAILS: "locked"}
            if reason := reasons.get(error.code & _ERROR_MASK):
                return reason
            raise
        finally:
            self._run(_FLUSH, session)
        return reply[6 : 6 + int.from_bytes(reply[4:6], "big")]
