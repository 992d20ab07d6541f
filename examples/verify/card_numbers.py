#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0-or-later
"""card_numbers.py DOMAIN: rolls a VM back rather than let it send a payment card's number."""

import re
import signal
import sys
from collections.abc import Iterator

import specvm
from specvm.verify import Epoch, Finding, Incident, State, Verifier, reassemble

NUMBER = re.compile(rb"\b(?:\d{4}[ -]?){3}\d{4}\b")


def has_check_digit(number: bytes) -> bool:
    digits = [int(digit) for digit in re.findall(rb"\d", number)]
    return (sum(digits[1::2]) + sum(sum(divmod(2 * d, 10)) for d in digits[::2])) % 10 == 0


class CardNumbers(Verifier):
    def follow(self, epoch: Epoch, state: State) -> Iterator[Finding]:
        for piece in reassemble(epoch, state, context=20):
            if any(map(has_check_digit, NUMBER.findall(piece.data))):
                yield Finding("a card number", str(piece.stream))


def tell(incident: Incident) -> None:
    for _, finding in incident.findings:
        print(f"stopped {finding.rule} in {finding.place}; see {incident.evidence}", flush=True)


# Workers import this file too.
if __name__ == "__main__":
    with specvm.connect(sys.argv[1]) as vm:
        controller = vm.verify([CardNumbers()], on_incident=tell)
    signal.signal(signal.SIGINT, lambda *_: controller.finish())
    print("verifying with CardNumbers until Ctrl-C", flush=True)
    controller.run()
