"""Puts a script between a candidate and nvcc."""

import os
import shlex
import shutil
from pathlib import Path


def wrap_nvcc(folder: Path, for_each_word: str, then: str) -> None:
    """Both are shell code. The first may change an argument in `$word`, and the second runs `"$nvcc" "$@"`."""
    if not (nvcc := shutil.which("nvcc")):
        return
    script = folder / "nvcc"
    folder.mkdir(exist_ok=True)
    script.touch(0o755)  # the sandbox ignores chmod
    script.write_text(
        f'#!/bin/sh\nnvcc={shlex.quote(nvcc)}\nfor word; do shift\n{for_each_word}\nset -- "$@" "$word"; done\n{then}\n'
    )
    os.environ["PATH"] = f"{folder}{os.pathsep}{os.environ['PATH']}"
