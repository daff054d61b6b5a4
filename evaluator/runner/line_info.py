"""Makes this process's CUDA builds fit for a profiler that quotes their source."""

import os
import shlex
import shutil
from pathlib import Path


def keep_lines(build: Path) -> None:
    """Most candidates compile a temporary file, so nvcc gets a copy that is still there when the profiler looks."""
    os.environ["NVCC_APPEND_FLAGS"] = f"{os.environ.get('NVCC_APPEND_FLAGS', '')} -lineinfo"
    if not (nvcc := shutil.which("nvcc")):
        return
    script = build / "lines" / "nvcc"
    script.parent.mkdir(exist_ok=True)
    script.touch(0o755)  # the sandbox ignores chmod
    script.write_text(
        "#!/bin/sh\n"
        'for word; do shift; case "$word" in *.cu)\n'
        f'  copy=$(mktemp -d -p {shlex.quote(str(script.parent))})/${{word##*/}}; cp "$word" "$copy"\n'
        '  set -- "$@" -I "$(dirname "$word")"; word=$copy;;\n'
        'esac; set -- "$@" "$word"; done\n'
        f'exec {shlex.quote(nvcc)} "$@"\n'
    )
    os.environ["PATH"] = f"{script.parent}{os.pathsep}{os.environ['PATH']}"
