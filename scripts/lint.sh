#!/bin/bash
# SPDX-License-Identifier: GPL-2.0-or-later
# lint.sh [--fix]: runs every linter, and fails at the end if any did.
source "$(dirname "$0")/common.sh"

cd "$root"
PATH=$build/venv/bin:$PATH
failed=()

check() {
    "$@" || failed+=("$1")
}

# files PATTERN...: the project's own files with such a path, each ended by a NUL.
files() {
    local pattern
    for pattern; do
        find . \( -path ./build -o -path ./.git \) -prune -o -type f -path "$pattern" -print0
    done
}

python_layers() {
    quietly "$build/import-linter.log" lint-imports --no-cache vmm-agent/pyproject.toml
}

licence_lines() {
    local without
    without=$(grep --files-without-match SPDX-License-Identifier "$@") || true
    [[ -z $without ]] || ! say "no SPDX line in: $without"
}

mapfile -d '' c_files < <(files '*.[ch]')
mapfile -d '' python_files < <(files '*.py')
mapfile -d '' shell_files < <(files '*.sh' './.ci/run' './lab/*init' './packaging/debian/p*' './packaging/*.sh.in')
mapfile -d '' typed_files < <(files './'{vmm-agent/src,lab,demo,tests/soak,benchmarks,scripts,packaging}'/*.py')

case ${1:-} in
'') ;;
--fix)
    clang-format -i "${c_files[@]}"
    ruff check --quiet --fix-only .
    ruff format --quiet .
    ;;
*) die "usage: lint.sh [--fix]" ;;
esac

check clang-format --dry-run --Werror "${c_files[@]}"
check ruff check --quiet .
check ruff format --quiet --diff .
check mypy --no-error-summary "${typed_files[@]}"
check python_layers
check shellcheck --external-sources --source-path=SCRIPTDIR "${shell_files[@]}"
check licence_lines "${c_files[@]}" "${python_files[@]}" "${shell_files[@]}"

((${#failed[@]} == 0)) ||
    die "lint failed: ${failed[*]}. 'scripts/lint.sh --fix' mends formatting."
say "lint passed"
