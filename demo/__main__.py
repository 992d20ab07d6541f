# SPDX-License-Identifier: GPL-2.0-or-later
"""Plays the acts in order, and exits non-zero as soon as a check fails."""

import argparse
import sys
import tempfile
from pathlib import Path

import specvm
from demo import failover, hints, history, predict, rollback, verify, xsync
from demo.stage import CheckFailed, Stage
from lab.host import LabError

ACTS = {
    "rollback": rollback.play,
    "history": history.play,
    "xsync": xsync.play,
    "hints": hints.play,
    "failover": failover.play,
    "predict": predict.play,
    "verify": verify.play,
}


def main() -> None:
    parser = argparse.ArgumentParser(usage="make demo [ARGS=ACT]", prog="make demo")
    parser.add_argument("acts", nargs="*", metavar="ACT", help=f"of: {', '.join(ACTS)}")
    names = parser.parse_args().acts or list(ACTS)
    if unknown := [name for name in names if name not in ACTS]:
        parser.error(f"there is no act '{unknown[0]}'. The acts are: {', '.join(ACTS)}")

    try:
        for name in names:
            with tempfile.TemporaryDirectory(prefix="specvm-demo-", dir="/var/tmp") as folder:
                ACTS[name](Stage(Path(folder)))
    except (CheckFailed, LabError, specvm.Error, OSError, EOFError) as error:
        sys.exit("\n".join([*getattr(error, "__notes__", ()), f"\nThe demo failed: {error}"]))
    except KeyboardInterrupt:
        sys.exit(130)
    print("\nEvery check passed.")


if __name__ == "__main__":
    main()
