# SPDX-License-Identifier: GPL-2.0-or-later
"""make soak [ARGS='--seed N --duration 1h']. docs/building.md describes it."""

import argparse
import itertools
import logging
import random
import signal
import sys
import time
from collections.abc import Iterable, Iterator

from lab.host import REPOSITORY, LabError
from specvm.units import parse_duration
from tests.soak.checker import Violation
from tests.soak.run import soak
from tests.soak.schedule import Step, schedule


def _for(duration: float, steps: Iterable[Step]) -> Iterator[Step]:
    """The clock starts with the first step."""
    end = time.monotonic() + duration
    yield from itertools.takewhile(lambda _: time.monotonic() < end, steps)


def main() -> None:
    parser = argparse.ArgumentParser(prog="make soak", usage="make soak [ARGS='OPTION...']")
    parser.add_argument("--duration", type=parse_duration, default="1h", help="default: 1h")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="default: any")
    parser.add_argument("--first", type=int, default=1, metavar="STEP", help="skip earlier steps")
    options = parser.parse_args()
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%X", stream=sys.stdout)
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    evidence = REPOSITORY / f"build/soak/{time.strftime('%Y%m%d-%H%M%S')}-{options.seed}"
    steps = itertools.islice(schedule(options.seed), max(options.first - 1, 0), None)
    try:
        progress = soak(_for(options.duration, steps), options.seed, evidence)
    except (Violation, LabError) as error:
        sys.exit(f"The soak with seed {options.seed} failed: {error}\nSee {evidence}.")
    except KeyboardInterrupt:
        sys.exit(130)
    print(f"Every promise held through {progress['steps']} steps. The logs are in {evidence}.")


if __name__ == "__main__":
    main()
