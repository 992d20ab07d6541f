# SPDX-License-Identifier: GPL-2.0-or-later
"""The plainest check of a rollback, by the memory that the guest's agent holds."""


def assert_rollback_works(vm, pages=1000):
    memory = vm.agent.call("digest")
    with vm.speculate() as attempt:
        vm.agent.call("dirty", pages)
        assert vm.agent.call("digest") != memory
        attempt.fail()
    assert vm.agent.call("digest") == memory
