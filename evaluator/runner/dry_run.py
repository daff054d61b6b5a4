"""Calls a candidate once with no device, to compile its kernels and read what they use. It runs in the sandbox."""

import base64
import pickle
import re
import subprocess
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from evaluator.device import policy
from evaluator.device.architectures import Architecture
from evaluator.facts import TensorInfo
from evaluator.runner import diagnosis
from evaluator.runner.absent_gpu import AbsentGpu, MetaAs
from evaluator.runner.loading import run_module
from evaluator.runner.step import call_once
from evaluator.runner.vectoriser import Vectoriser
from evaluator.settings import Settings
from evaluator.verdict import CompileReport, KernelResources

_ENTRY = re.compile(r"Compiling entry function '(\S+)'(.*?Used \d+ registers[^\n]*)", re.DOTALL)
_NEEDS_A_DEVICE = re.compile(r"^.*(CUDA|NVIDIA|\b[Mm]eta\b)")  # in the error itself, not in a line of the source


def dry_run(
    source: str, script: str, settings: Settings, architecture: Architecture, on_gpu: bool, build: Path
) -> CompileReport:
    gpu, report = AbsentGpu(architecture, build), CompileReport(architecture=architecture.target if on_gpu else "")
    vectoriser = Vectoriser(build)
    if not on_gpu:
        vectoriser.listen()
    try:
        _call(source, script, settings, "cuda:0" if on_gpu else "cpu", build)
    except Exception as error:
        failure = diagnosis.diagnose(error, source)
        if failure.status != "compile_error" and (gpu.has_pretended or _NEEDS_A_DEVICE.search(failure.reason)):
            report.stopped = failure.reason
        else:
            report.error = failure.reason
    output, report.loops = gpu.nvcc_output, vectoriser.loops()
    report.kernels = _resources(output)
    for kernel in gpu.triton_kernels.values():
        output += (said := _assemble(kernel.asm["ptx"], architecture, build))
        report.kernels += _resources(said, kernel.metadata.shared)
    report.warnings = list(dict.fromkeys(re.findall(r"^.*(?:warning|Performance Loss).*$", output, re.MULTILINE)))[:8]
    limit = architecture.shared_memory_kib * 1024
    if not report.error and (large := next((k for k in report.kernels if k.shared_bytes > limit), None)):
        report.error = f"{large.name} needs {large.shared_bytes} bytes of shared memory, and a block can have {limit}."
    return report


def _call(source: str, script: str, settings: Settings, device: str, build: Path) -> None:
    def made_up(wanted: TensorInfo) -> torch.Tensor:
        return torch.empty_strided(wanted.shape, wanted.stride, dtype=getattr(torch, wanted.dtype), device="meta")

    arguments, inputs = pickle.loads(base64.b64decode(script))
    (path := build / diagnosis.FILENAME).write_text(source, encoding="utf-8")
    with MetaAs(device):
        module = run_module("candidate", source, str(path))
        if not callable(getattr(module, "ModelNew", None)):
            raise NameError("The source does not define `ModelNew`.")
        model = policy.construct(module.ModelNew, arguments, 0, settings.on("meta"))
        call_once(model, tree_map_only(TensorInfo, made_up, inputs), settings.backward)


def _assemble(ptx: str, architecture: Architecture, build: Path) -> str:
    """Triton keeps nothing of what ptxas says, so it is asked again."""
    from triton.backends.nvidia.compiler import get_ptxas

    (path := build / "kernel.ptx").write_text(ptx)
    command: list[Any] = [get_ptxas(architecture.capability).path, "-v", f"--gpu-name={architecture.target}", path]
    return subprocess.run([*command, "-o", path.with_suffix(".cubin")], capture_output=True, text=True).stderr


def _resources(output: str, dynamic_shared: int = 0) -> list[KernelResources]:
    def number(pattern: str, text: str) -> int:
        return int(found[1]) if (found := re.search(pattern, text)) else 0

    return [
        KernelResources(
            name=torch._C._demangle(name)[:200],
            registers=number(r"Used (\d+) registers", text),
            spill_bytes=number(r"(\d+) bytes spill stores", text),
            stack_bytes=number(r"(\d+) bytes stack frame", text),
            shared_bytes=dynamic_shared + number(r"(\d+) bytes smem", text),
        )
        for name, text in _ENTRY.findall(output)
    ]
