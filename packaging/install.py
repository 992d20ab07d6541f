# SPDX-License-Identifier: GPL-2.0-or-later
"""`make install`: copies the build to $DESTDIR$PREFIX. Runs in build/venv, and needs no network.

Every name has "specvm" in it, so nothing of the system's QEMU or Python is touched.
"""

import compileall
import os
import py_compile
import re
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from manual import manual_page

from specvm.cli import cli, completion

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent

_COMPLETIONS = {
    "bash": "share/bash-completion/completions/specvm",
    "zsh": "share/zsh/site-functions/_specvm",
    "fish": "share/fish/vendor_completions.d/specvm.fish",
}
_AGENTS = "lib/ocf/resource.d/specvm"
# Folders that are ours alone.
_OWN = ("lib/specvm", "share/specvm", "share/doc/specvm")
# rich needs these only for source code and Markdown, and they are larger than all the rest.
_UNUSED_LIBRARIES = ("markdown-it-py", "pygments")


class Tree:
    """The files of one installation. Each is replaced by renaming: running VMs are safe."""

    def __init__(self, prefix: Path, top: Path) -> None:
        self.top = top
        self.names: set[str] = set()
        self._values = {
            "BINDIR": prefix / "bin",
            "LIBDIR": prefix / "lib/specvm",
            "DATADIR": prefix / "share",
            "PYTHON": Path(sys.executable).resolve(),
            "VERSION": metadata.version("specvm"),
        }

    def _draft(self, name: str) -> Path:
        self.names.add(name)
        draft = self.top / f"{name}.specvm-new"
        draft.parent.mkdir(parents=True, exist_ok=True)
        draft.unlink(missing_ok=True)
        return draft

    def write(self, name: str, content: bytes, mode: int = 0o644) -> None:
        draft = self._draft(name)
        draft.write_bytes(content)
        draft.chmod(mode)
        draft.replace(self.top / name)

    def link(self, name: str, target: str) -> None:
        draft = self._draft(name)
        draft.symlink_to(target)
        draft.replace(self.top / name)

    def copy(self, name: str, source: Path) -> None:
        if source.is_dir():
            for child in sorted(source.iterdir()):
                if child.name != "__pycache__":
                    self.copy(f"{name}/{child.name}", child)
        else:
            self.write(name, source.read_bytes(), 0o755 if os.access(source, os.X_OK) else 0o644)

    def fill_in(self, name: str, template: Path, mode: int = 0o644, space: str = " ") -> None:
        def value(word: re.Match[str]) -> str:
            return str(self._values[word[1]]).replace(" ", space)

        self.write(name, re.sub("@([A-Z]+)@", value, template.read_text()).encode(), mode)

    def remove_leftovers(self) -> None:
        """Of an earlier version."""
        for folder in _OWN:
            for path in sorted((self.top / folder).rglob("*"), reverse=True):
                if path.is_dir() and not path.is_symlink():
                    if not any(path.iterdir()):
                        path.rmdir()
                elif str(path.relative_to(self.top)) not in self.names:
                    path.unlink()


def _libraries(name: str) -> dict[str, metadata.Distribution]:
    """What a distribution needs, as the build's environment has it. Extras are left out."""
    found: dict[str, metadata.Distribution] = {}
    for requirement in metadata.requires(name) or []:
        needed = re.split(r"[^\w.-]", requirement)[0]
        if ";" not in requirement and needed not in _UNUSED_LIBRARIES:
            found |= {needed: metadata.distribution(needed), **_libraries(needed)}
    return found


def _install_python(tree: Tree) -> None:
    folder = "lib/specvm/python"
    tree.copy(f"{folder}/specvm", ROOT / "vmm-agent/src/specvm")
    version = metadata.version("specvm")
    record = f"Metadata-Version: 2.1\nName: specvm\nVersion: {version}\n"
    tree.write(f"{folder}/specvm-{version}.dist-info/METADATA", record.encode())
    entry_points = metadata.distribution("specvm").read_text("entry_points.txt") or ""
    tree.write(f"{folder}/specvm-{version}.dist-info/entry_points.txt", entry_points.encode())
    for library in _libraries("specvm").values():
        for file in library.files or []:
            if not {"..", "__pycache__"} & set(file.parts):
                tree.copy(f"{folder}/{file}", Path(file.locate()))
    tree.fill_in("bin/specvm", HERE / "launcher.py.in", 0o755)


def _install_host_files(tree: Tree) -> None:
    for unit in sorted((HERE / "systemd").glob("*.in")):
        tree.fill_in(f"lib/systemd/system/{unit.stem}", unit, space=r"\x20")
    tree.fill_in("share/specvm/apparmor/libvirtd", HERE / "apparmor/libvirtd.in")
    tree.fill_in("share/specvm/apparmor/hook", HERE / "apparmor/hook.sh.in", 0o755)
    tree.copy("share/specvm/prometheus", HERE / "prometheus")
    tree.fill_in("lib/specvm/set-up-host", HERE / "set-up-host.sh.in", 0o755)
    tree.fill_in(f"{_AGENTS}/domain", HERE / "ocf-agent.py.in", 0o755)
    tree.copy("lib/systemd/system/pacemaker.service.d/specvm.conf", HERE / "pacemaker.conf")
    for shell, name in _COMPLETIONS.items():
        tree.write(name, completion.script(cli, shell).encode())


def _install_documents(tree: Tree) -> None:
    tree.write("share/man/man1/specvm.1", manual_page(cli).encode())
    tree.fill_in("share/man/man1/specvm-qemu.1", HERE / "man/specvm-qemu.1.in")
    for name in ("README.md", "LICENSE", "docs", "examples"):
        if (ROOT / name).exists():
            tree.copy(f"share/doc/specvm/{name}", ROOT / name)


def install(prefix: Path, destination: str) -> None:
    tree = Tree(prefix, Path(f"{destination}{prefix}"))
    qemu = Path(os.environ.get("SPECVM_QEMU") or ROOT / "build/bin/specvm-qemu").resolve()
    tree.copy("lib/specvm/specvm-qemu", qemu)
    tree.copy("lib/specvm/qemu-bundle", qemu.with_name("qemu-bundle"))
    tree.link("bin/specvm-qemu", "../lib/specvm/specvm-qemu")
    _install_python(tree)
    _install_host_files(tree)
    _install_documents(tree)
    tree.remove_leftovers()
    # Its users cannot write there, and would compile it at every start.
    compileall.compile_dir(
        tree.top / "lib/specvm/python",
        ddir=prefix / "lib/specvm/python",
        quiet=1,
        invalidation_mode=py_compile.PycInvalidationMode.CHECKED_HASH,
    )


def _set_up_host(prefix: Path) -> None:
    """libvirt's hooks, its AppArmor rules and Pacemaker's agents lie outside the prefix."""
    if not os.geteuid():
        subprocess.run([prefix / "bin/specvm", "libvirt-hook", "add"], check=True)
        if not (agents := Path("/usr", _AGENTS)).exists():
            agents.parent.mkdir(parents=True, exist_ok=True)
            agents.unlink(missing_ok=True)
            agents.symlink_to(prefix / _AGENTS)
    script = prefix / "lib/specvm/set-up-host"
    if shutil.which("aa-enabled") and not subprocess.call(["aa-enabled", "--quiet"]):
        if os.geteuid():
            print(f"specvm: for libvirt under AppArmor, run: sudo '{script}' add", file=sys.stderr)
        else:
            subprocess.run([script, "add"], check=True)
    if not os.geteuid() and Path("/run/systemd/system").is_dir():
        subprocess.run(["systemctl", "daemon-reload"], check=False)
        # They would load the rest of their code from the new version. No VM depends on them.
        running = ["specvm-supervisor.service", "specvm-metrics.service"]
        subprocess.run(["systemctl", "try-restart", *running], check=False)


def main() -> None:
    text, destination = os.environ.get("PREFIX", "/usr/local"), os.environ.get("DESTDIR", "")
    prefix = Path(os.path.expanduser(text))  # noqa: PTH111 - leaves an unknown user's name alone
    # It is written into shell scripts, units and AppArmor rules, between double quotes.
    if not prefix.is_absolute() or not re.fullmatch(r"[\w /.,+=~-]+", str(prefix)):
        sys.exit(
            f"specvm: PREFIX={text!r} will not do. Give an absolute path of letters, digits, "
            "spaces and . , + = ~ - _"
        )
    os.umask(0o022)
    try:
        install(prefix, destination)
    except OSError as error:
        sys.exit(
            f"specvm: cannot install: {error.filename}: {error.strerror}. "
            "Use sudo, or choose another PREFIX."
        )
    if not destination:
        _set_up_host(prefix)
    print(f"specvm: installed in {destination}{prefix}", file=sys.stderr)


if __name__ == "__main__":
    main()
