# SPDX-License-Identifier: GPL-2.0-or-later
"""The name of a patch says whether it is a fix, a hook or a speed-up."""

import re

import pytest

from lab.host import REPOSITORY

pytestmark = pytest.mark.quick

PATCHES = sorted((REPOSITORY / "qemu-patches/series").iterdir())
NAME = re.compile(r"01\d\d-fix-|0[2-8]\d\d-hook-|09\d\d-speed-")


def mentions_specvm(kind):
    return {
        patch.name: bool(re.search(r"^\+.*(speculation|spec_)", patch.read_text(), re.MULTILINE))
        for patch in PATCHES
        if patch.name.split("-")[1] == kind
    }


def test_each_patch_has_a_kind_and_a_number_of_that_kind():
    assert PATCHES
    assert [patch.name for patch in PATCHES if not NAME.match(patch.name)] == []


def test_fixes_need_nothing_of_specvm():
    assert [name for name, does in mentions_specvm("fix").items() if does] == []
    assert any(mentions_specvm("hook").values())
