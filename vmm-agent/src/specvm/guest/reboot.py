# SPDX-License-Identifier: GPL-2.0-or-later
"""A reboot that the guest carries out itself, so that a rollback undoes it."""

import time
from contextlib import suppress

from specvm.errors import GuestError
from specvm.guest.agent import LostError, RefusedError, SilentError
from specvm.guest.conversation import DOUBT
from specvm.guest.lookout import LONGEST_PAUSE, Guard
from specvm.guest.reseed import forget_seed
from specvm.guest.session import Session
from specvm.guest.shell import BOOT_ID, complaint, sh

NOT_BEGUN = ", so the guest was not rebooted"
REBOOTING = " during the reboot"

ASK_BOOT = ["cat", BOOT_ID]
REBOOT = "[ ! -x /sbin/reboot ] || exec /sbin/reboot; exec reboot"
# Whether another boot than $1 has finished. The agent and sshd start before most services.
IS_UP = f"""
read -r boot <{BOOT_ID} && [ "$boot" != "$1" ] || exit 1
[ -d /run/systemd/system ] || exit 0
case $(systemctl is-system-running) in running | degraded) exit 0 ;; esac
exit 1
"""


def parse_boot(guard: Guard, text: bytes) -> str:
    if not (boot := text.strip()[:64]).replace(b"-", b"").isalnum():
        raise guard.error(f"the guest has no {BOOT_ID}", "Only Linux can be rebooted")
    return boot.decode()


def refusal(guard: Guard, errors: bytes) -> GuestError:
    guard.when = ""
    return guard.error(f"the guest did not reboot: {complaint(errors)}", "Mend its 'reboot'")


class Reboot(Session):
    def run(self) -> None:
        guard = self._guard
        guard.when = NOT_BEGUN
        with self._connected():
            folder = self._require_folder()
            boot = parse_boot(guard, self._ask(ASK_BOOT).out)
            self._await_way()
            guard.when, self._agent.doubt = REBOOTING, DOUBT
            forget_seed(guard.monitor)
            with suppress(LostError):
                pid = self._spawn(sh(f'rm -r "$1" || exit; {REBOOT}', folder), None, capture=True)
                end = self._await_end(pid)
                # The shutdown may end it with a signal.
                if self._agent.member(end, "exitcode", int, 0):
                    raise refusal(guard, self._answer(end).err)
            since = time.monotonic()
            while not self._is_up(boot):
                guard.require_patience(since, "the guest")
                time.sleep(LONGEST_PAUSE)

    def _is_up(self, old_boot: str) -> bool:
        self._agent.doubt = DOUBT
        with suppress(LostError, RefusedError, SilentError):
            self._await_way()
            return self._help(sh(IS_UP, old_boot)) == 0
        return False
