# SPDX-License-Identifier: GPL-2.0-or-later
"""The host's tpm2-tools in the small guest, and scripts for it that seal a key with them."""

import functools
import re
from pathlib import Path

from lab.host import run

_PROGRAM = Path("/usr/bin/tpm2")
# The program loads this by name.
_DRIVER = Path("/lib/x86_64-linux-gnu/libtss2-tcti-device.so.0")
_START = "set -e; export TPM2TOOLS_TCTI=device:/dev/tpmrm0; cd /tmp"
_PCR = "sha256:16"
_PERSISTENT = 0x81000100

# Locks all keys until the next boot.
MEASURE = f"{_START}; tpm2 pcrextend 16:sha256={'0' * 64}"


@functools.cache
def tpm_tools_files() -> dict[str, Path]:
    """By their paths in the guest."""
    libraries = [*re.findall(r"(/\S+) \(0x", run("ldd", _PROGRAM, _DRIVER)), str(_DRIVER)]
    return {"/bin/tpm2": _PROGRAM} | {library: Path(library) for library in libraries}


def seal(number: int, key: str) -> str:
    """Under a storage key, to the present value of a PCR. It stays in the TPM."""
    return f"""{_START}
        tpm2 createprimary -Q -G ecc -c parent
        tpm2 createpolicy -Q --policy-pcr -l {_PCR} -L policy
        echo {key} | tpm2 create -Q -C parent -L policy -a 'fixedtpm|fixedparent|noda' -i - -c key
        tpm2 evictcontrol -Q -c key {_PERSISTENT + number}"""


def remove(number: int) -> str:
    return f"{_START}; tpm2 evictcontrol -Q -c {_PERSISTENT + number}"


def unseal(number: int) -> str:
    """Prints the key, or "missing", or "locked"."""
    return f"""{_START}
        tpm2 unseal -c {_PERSISTENT + number} -p pcr:{_PCR} 2>errors ||
        if grep -q 'policy check failed' errors; then echo locked
        elif grep -q 'handle is not correct' errors; then echo missing
        else cat errors; fi"""
