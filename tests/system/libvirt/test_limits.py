# SPDX-License-Identifier: GPL-2.0-or-later
"""libvirt has limits of its own, for what it passes to and from QEMU."""

import json
from dataclasses import replace

import pytest

from lab.hosts.libvirt_guest import commanded_domain
from specvm import Rule
from tests.support.observe import open_ids, refusal
from tests.support.specvm_command import output


@pytest.fixture(scope="module")
def guest(kept_libvirt):
    with commanded_domain(kept_libvirt, "limits") as guest:
        yield guest


def status(guest):
    return json.loads(output("-c", guest.host.uri, "status", guest.name, "--json"))


def largest_rules():
    def addresses(rule):
        return tuple(f"fd00:1111:2222:3333:4444:5555:f{rule:03x}:f{n:03x}" for n in range(256))

    return tuple(Rule("allow", host=f"h{n}.test", addresses=addresses(n)) for n in range(256))


@pytest.mark.long
def test_largest_rules_pass_through_libvirt(guest):
    rules = largest_rules()
    with guest.connect() as vm:
        attempts = [vm.begin(deadline=3600, rules=rules) for _ in range(4)]
        small = [replace(rule, addresses=()) for rule in rules]
        attempts += [vm.begin(deadline=3600, rules=small) for _ in range(12)]
        assert "4096 rules in all" in refusal(vm.begin, rules=small[:1])
        attempts[-1].set_rules(small)
        first, *others = vm.status().policy.rules.values()
        assert (first, others) == (rules, [tuple(small)] * 15)
        assert status(guest)
        attempts[0].fail()


@pytest.mark.long
def test_deepest_nesting_passes_through_libvirt(guest):
    rules = [Rule("allow", host="a.test", port=443, addresses=("10.1.0.1",))]
    with guest.connect() as vm:
        ids = [vm.begin(deadline=3600, rules=rules).id for _ in range(1024)]
        assert "1024" in refusal(vm.begin)
        assert (open_ids(vm), list(vm.status().policy.rules)) == (ids, ids)
        assert status(guest)
        vm.fail(ids[0])
        assert open_ids(vm) == []
