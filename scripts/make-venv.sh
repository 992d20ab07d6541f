#!/bin/bash
# SPDX-License-Identifier: GPL-2.0-or-later
# Makes build/venv with the pinned tools and the specvm package, and links the CLI.
source "$(dirname "$0")/common.sh"

venv=$build/venv
package=$root/vmm-agent

is_usable() {
    "$1" -I -c 'import ensurepip, ssl, sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null
}

# The system's Python comes first: what pyenv or conda put on PATH changes from
# one shell to the next, and a guest that mounts this machine's /usr lacks it.
find_python() {
    local candidate
    for candidate in ${SPECVM_PYTHON:+"$SPECVM_PYTHON"} /usr/bin/python3 python3; do
        if is_usable "$candidate"; then
            "$candidate" -I -c 'import os, sys; print(os.path.realpath(sys.executable))'
            return
        fi
        [[ $candidate != "${SPECVM_PYTHON:-}" ]] || break
    done
    die "found no Python 3.11 or later with the venv module. Install one and name it in SPECVM_PYTHON."
}

lock "$build/venv.lock"
python=$(find_python)

# A venv holds absolute paths, and breaks when its Python moves to a new version.
key=$(echo "$venv $python $("$python" --version)" | digest)
if ! is_current "$venv/python.stamp" "$key"; then
    rm -rf "$venv" "$build/meson"
    "$python" -I -m venv "$venv"
    echo "$key" >"$venv/python.stamp"
fi

editable=()
[[ ! -f $package/pyproject.toml ]] || editable=(--editable "$package")
key=$(cat "$root/scripts/requirements.txt" "$package"/pyproject.tom[l] | digest)
if ! is_current "$venv/packages.stamp" "$key"; then
    say "installing Python tools into build/venv"
    quietly "$build/pip.log" "$venv/bin/python3" -I -m pip install \
        --requirement "$root/scripts/requirements.txt" "${editable[@]}" ||
        die "pip failed. Mend the error above and run make again."
    echo "$key" >"$venv/packages.stamp"
fi

mkdir -p "$build/bin"
ln -sfn ../venv/bin/specvm "$build/bin/specvm"
