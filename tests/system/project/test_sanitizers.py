# SPDX-License-Identifier: GPL-2.0-or-later
"""The lab notices what the compiler's sanitizers report."""

import subprocess

import pytest

from lab.host import LabError, run
from lab.machines import sanitizers

pytestmark = pytest.mark.quick


def log_of(folder, statement):
    source, program, log = folder / "main.c", folder / "main", folder / "qemu.log"
    source.write_text(f"#include <stdlib.h>\nint main(int argc, char **argv) {{ {statement} }}")
    run("gcc", "-w", "-fsanitize=address,undefined", "-o", program, source)
    with log.open("w") as errors:
        subprocess.run([program], stderr=errors, check=False)
    return log


@pytest.mark.parametrize(
    ("fault", "report"),
    [
        ("char *gone = malloc(1); free(gone); return *gone;", "heap-use-after-free"),
        ("return 1 << (argc + 40);", "shift exponent 41"),
    ],
)
def test_a_report_fails_the_test(tmp_path, fault, report):
    sanitizers.check_logs([log_of(tmp_path, "return 0;")])
    with pytest.raises(LabError, match=report):
        sanitizers.check_logs([log_of(tmp_path, fault)])
