"""Measures and removes folders that a candidate wrote: they may hold links, closed folders, or thousands of levels.

The system's tools cope with any depth, which `shutil.rmtree` does not, and they follow no link.
"""

import subprocess
from pathlib import Path


def size_of(folder: Path) -> int:
    """The bytes that it takes on the disk."""
    kibibytes = _run_on(folder, "du", "-sk").partition(b"\t")[0]
    return int(kibibytes or 0) * 1024


def remove(folder: Path) -> None:
    if folder.is_symlink() or folder.exists():
        _run_on(folder, "rm", "-rf")


def _run_on(folder: Path, *tool: str) -> bytes:
    def run(*command: str | Path) -> subprocess.CompletedProcess[bytes]:
        return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)

    if (result := run(*tool, folder)).returncode:
        run("find", folder, "-type", "d", "!", "-perm", "-700", "-exec", "chmod", "u+rwx", "{}", ";")
        result = run(*tool, folder)
    return result.stdout
