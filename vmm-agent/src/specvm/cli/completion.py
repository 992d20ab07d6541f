# SPDX-License-Identifier: GPL-2.0-or-later
"""Shell completion. It must be quick, and silent when nothing answers."""

import os
from contextlib import suppress

import click
from click.shell_completion import (
    BashComplete,
    CompletionItem,
    add_completion_class,
    get_completion_class,
    split_arg_string,
)

from specvm.errors import Error
from specvm.vm import connect

SHELLS = ("bash", "zsh", "fish")
# Where the option --connect leaves its value in a context's `meta`.
URI_KEY = "specvm.uri"

_TIMEOUT = 2


@add_completion_class
class _Bash(BashComplete):
    """Click's own takes bash's words, which break at the colon of a URI, and quotes nothing."""

    source_template = """\
%(complete_func)s() {
    local line
    COMPREPLY=()
    while IFS= read -r line; do
        case $line in
        plain,*) COMPREPLY+=("$(printf %%q "${line#plain,}")") ;;
        file,*) compopt -o default ;;
        dir,*) compopt -o dirnames ;;
        esac
    done < <(COMP_LINE=${COMP_LINE:0:COMP_POINT} %(complete_var)s=bash_complete "$1" 2>/dev/null)
}
complete -F %(complete_func)s %(prog_name)s
"""

    def source(self) -> str:
        return self.source_template % self.source_vars()

    def get_completion_args(self) -> tuple[list[str], str]:
        # The mark makes a word of the empty one after a space.
        words = split_arg_string(os.environ.get("COMP_LINE", "") + "\1")
        return words[1:-1], words[-1].removesuffix("\1")


def script(command: click.Command, shell: str) -> str:
    completer = get_completion_class(shell)
    assert completer
    return completer(command, {}, "specvm", "_SPECVM_COMPLETE").source()


def complete_domain(context: click.Context, _: object, typed: str) -> list[CompletionItem]:
    if "/" not in typed:
        from specvm.virt.listing import domain_names

        with suppress(Error):
            names = domain_names(context.meta.get(URI_KEY), _TIMEOUT)
            if found := [CompletionItem(name) for name in names if name.startswith(typed)]:
                return found
    return [CompletionItem(typed, type="file")]


def complete_id(context: click.Context, _: object, typed: str) -> list[str]:
    domain, uri = context.params.get("domain"), context.meta.get(URI_KEY)
    if isinstance(domain, str):
        with suppress(Error), connect(domain, uri=uri, timeout=_TIMEOUT) as vm:
            return [str(each.id) for each in vm.status().open if str(each.id).startswith(typed)]
    return []
