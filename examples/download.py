#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0-or-later
"""download.py DOMAIN URL PATH SHA256: puts a file into a guest, if it is the right one.

The guest may reach that URL's host, and all its other output is held. If the download
fails or has another checksum, the VM rolls back and has never had the file.
"""

import sys

import specvm

domain, url, path, checksum = sys.argv[1:]

with specvm.connect(domain) as vm, vm.speculate(rules=[specvm.allow(url)]) as attempt:
    done = vm.run(["sh", "-c", 'wget -q -O "$1" "$2" && sha256sum <"$1"', "sh", path, url])
    if done.stdout.split()[:1] != [checksum.lower().encode()]:
        attempt.fail()
        sys.exit(f"rolled back: {done.stderr.decode().strip() or 'it has another checksum'}")
print("committed")
