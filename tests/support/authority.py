# SPDX-License-Identifier: GPL-2.0-or-later
"""A certificate authority of the tests' own."""

import itertools
import shutil

from lab.host import run

NEW_KEY = ("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes")
_ids = itertools.count()


class Authority:
    def __init__(self, folder):
        self.folder = folder
        self.key, self.certificate = folder / "ca-key.pem", folder / "ca-cert.pem"
        self._request(folder.name, self.key, self.certificate, "TRUE", "keyCertSign")

    def issue(self, endpoint, name, trusting=None):
        """Properties of a tls-creds-x509 object. Without a name it has no certificate."""
        folder = self.folder / str(next(_ids))
        folder.mkdir()
        shutil.copy((trusting or self).certificate, folder)
        if name:
            self._request(
                name,
                folder / f"{endpoint}-key.pem",
                folder / f"{endpoint}-cert.pem",
                "FALSE",
                "digitalSignature,keyEncipherment",
                *("-CA", self.certificate, "-CAkey", self.key),
                *("-addext", f"subjectAltName=DNS:{name}"),
                *("-addext", f"extendedKeyUsage={endpoint}Auth"),
            )
        properties = {"qom-type": "tls-creds-x509", "dir": str(folder), "endpoint": endpoint}
        # QEMU itself would notice that it does not trust its own certificate.
        return properties | {"sanity-check": trusting is None}

    def _request(self, name, key, certificate, is_ca, usage, *more):
        run(
            *("openssl", "req", "-x509", "-config", "/dev/null", *NEW_KEY, "-subj", f"/CN={name}"),
            *("-keyout", key, "-out", certificate, *more),
            *("-addext", f"basicConstraints=critical,CA:{is_ca}"),
            *("-addext", f"keyUsage=critical,{usage}"),
        )
