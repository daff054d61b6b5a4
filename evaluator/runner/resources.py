"""The registers and stack that a candidate's GPU kernels use, read from the binaries in its build folder."""

import re
import shutil
import subprocess
from pathlib import Path

from evaluator.verdict import KernelTime

_MOST_BINARIES = 32


def with_resources(kernels: list[KernelTime], build: Path) -> list[KernelTime]:
    usage = _usage(build) if any(kernel.own for kernel in kernels) else []
    return [_with_usage(kernel, usage) if kernel.own else kernel for kernel in kernels]


def _with_usage(kernel: KernelTime, usage: list[tuple[str, int, int]]) -> KernelTime:
    """Of a kernel with several instances, or several tuned forms, the hungriest is shown."""
    name = re.split(r"[<(]", kernel.name.replace("(anonymous namespace)", "").removeprefix("void "))[0].split("::")[-1]
    found = [
        (stack, registers) for symbol, registers, stack in usage if symbol == name or f"{len(name)}{name}" in symbol
    ]
    return kernel.model_copy(update=dict(zip(("stack_bytes", "registers"), max(found, default=()), strict=False)))


def _usage(build: Path) -> list[tuple[str, int, int]]:
    if not (tool := shutil.which("cuobjdump")):
        return []
    binaries = [
        path
        for path in build.rglob("*")
        if path.suffix in (".cubin", ".so") and not path.name.startswith(("__", "cuda_utils"))
    ]
    reports = (
        subprocess.run([tool, "-res-usage", path], capture_output=True, text=True).stdout
        for path in binaries[:_MOST_BINARIES]
    )
    found = re.findall(r"Function (\S+):\s+REG:(\d+) STACK:(\d+)", "".join(reports))
    return [(symbol, int(registers), int(stack)) for symbol, registers, stack in found]
