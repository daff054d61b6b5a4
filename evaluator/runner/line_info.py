"""Makes this process's CUDA builds fit for a profiler that quotes their source."""

import os
import shlex
from pathlib import Path

from evaluator.runner.nvcc_wrapper import wrap_nvcc


def keep_lines(build: Path) -> None:
    """Most candidates compile a temporary file, so nvcc gets a copy that is still there when the profiler looks."""
    os.environ["NVCC_APPEND_FLAGS"] = f"{os.environ.get('NVCC_APPEND_FLAGS', '')} -lineinfo"
    folder = build / "lines"
    wrap_nvcc(
        folder,
        for_each_word='case "$word" in *.cu)\n'
        f'  copy=$(mktemp -d -p {shlex.quote(str(folder))})/${{word##*/}}; cp "$word" "$copy"\n'
        '  set -- "$@" -I "$(dirname "$word")"; word=$copy;;\n'
        "esac",
        then='exec "$nvcc" "$@"',
    )
