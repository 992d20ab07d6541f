# SPDX-License-Identifier: GPL-2.0-or-later
"""A program follows a chain of pages from a cache, and nobody sees a stale one."""

import time
from contextlib import ExitStack

from demo.stage import Stage
from lab.guests.driver import HintDevice
from lab.guests.predictions import asking_programs, specvm_predict
from lab.machines.devices import Serial
from lab.machines.machine import Machine
from lab.machines.vm import LabVM, boot
from lab.network.web import WebServer, chain, web_server
from specvm.units import format_duration

PAGES = 100
SERVER_SECONDS = 0.03


def play(stage: Stage) -> None:
    stage.title("Go on with a guess, and take it back if it is wrong")
    machine = Machine(
        devices=[HintDevice(predictions=True), Serial("out", "virtio")], files=asking_programs()
    )
    with ExitStack() as stack:
        stage.step(f"A server takes 30 ms for each of {PAGES} pages. Each page names the next.")
        web = stack.enter_context(web_server(chain("page", PAGES, "price"), SERVER_SECONDS))
        with stage.progress("booting"):
            vm = stack.enter_context(boot(machine))
        stack.enter_context(
            specvm_predict(vm, "--with", f"http:origin={web.url}", "--ask-ahead", "http")
        )

        stage.step("A program in the guest prints them all. The host has no copies, so it waits.")
        waiting = follow_chain(stage, vm, web)

        stage.step("Again. It goes on with the host's copies, while the server is asked of each.")
        stage.say(f"{waiting / follow_chain(stage, vm, web):.0f} times as fast")

        stage.step("One price changes at the server. The program gets the stale copy first.")
        changed = f"/page/{PAGES // 2}"
        web.pages[changed] = web.pages[changed].replace(b"price", b"new price")
        follow_chain(stage, vm, web)
        stage.check(vm.status().rollback.count == 1, "the VM went back once, for the new price")


def follow_chain(stage: Stage, vm: LabVM, web: WebServer) -> float:
    expected = b"".join(web.pages.values()).decode().splitlines()
    started = time.perf_counter()
    request = vm.agent.start("sh", "chain /page/0 >/dev/port2")
    seen = [vm.channel("out").receive() for _ in expected]
    seconds = time.perf_counter() - started
    vm.agent.result(request)
    stage.say(f"{format_duration(seconds)} until a client had the last line")
    stage.check(seen == expected, "the client saw what the server has now, and nothing else")
    return seconds
