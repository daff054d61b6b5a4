"""Where one call's time goes, and which part of it is the candidate's own code."""

import ctypes
import gc
import json
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from torch.autograd import DeviceType
from torch.autograd.profiler import record_function
from torch.profiler import ProfilerActivity
from torch.profiler import profile as torch_profile

from evaluator.device.base import Device
from evaluator.verdict import KernelTime

_OWN = "own code: "
# Library kernels that no operator of torch's launched: in a CUDA graph, by torch.compile, or called directly.
_LIBRARY_MARKS = (
    *("at::", "cudnn", "cublas", "xmma", "nvjet", "cutlass_80", "Memcpy", "Memset"),
    *("triton_poi_", "triton_per_", "triton_red_", "triton_tem_"),
)


def profile(forward: Callable[[], object], device: Device, build: Path | None) -> list[KernelTime]:
    times, shared = (_on_cpu(forward, build), {}) if device.name == "cpu" else _on_gpu(forward, device)
    return [
        KernelTime(name=name[:200], ms=micros / 1e3, own=own, shared_bytes=shared.get(name))
        for (name, own), micros in times.most_common()
    ]


def _on_gpu(forward: Callable[[], object], device: Device) -> tuple[Counter[tuple[str, bool]], dict[str, int]]:
    with torch_profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
        forward()
        device.synchronize()
    events = profiler.events()
    library = {kernel.name for event in events if event.name.startswith("aten::") for kernel in event.kernels}
    times: Counter[tuple[str, bool]] = Counter()
    for event in events:
        if event.device_type == DeviceType.CUDA and not event.is_user_annotation:
            own = event.name not in library and not any(mark in event.name for mark in _LIBRARY_MARKS)
            times[event.name, own] += event.time_range.elapsed_us()
    return times, _shared_memory(profiler)


def _shared_memory(profiler: torch_profile) -> dict[str, int]:
    """By kernel. Only the trace file has what a launch asked for."""
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(f"{folder}/trace.json")
        events = json.loads(Path(folder, "trace.json").read_bytes(), strict=False)["traceEvents"]
    launches = [(each["name"], each["args"].get("shared memory", 0)) for each in events if each.get("cat") == "kernel"]
    return dict(sorted(launches))  # a kernel's largest comes last


def _on_cpu(forward: Callable[[], object], build: Path | None) -> Counter[tuple[str, bool]]:
    with torch_profile(activities=[ProfilerActivity.CPU]) as profiler, _mark_ctypes(), _mark_extensions(build):
        forward()
    times: Counter[tuple[str, bool]] = Counter()
    for event in profiler.events():
        custom_operator = "::" in event.name and not event.name.startswith(
            ("aten::", "mkldnn::", "mkl::", "inductor::", "autograd::", "torch::autograd::")
        )
        times[event.name.removeprefix(_OWN), event.name.startswith(_OWN) or custom_operator] += (
            event.self_cpu_time_total
        )
    return times


@contextmanager
def _mark_ctypes() -> Iterator[None]:
    """Each library that ctypes loads has a class of its own for its functions."""
    base: Any = ctypes._CFuncPtr  # type: ignore[attr-defined]

    def call(function: Any, *arguments: Any) -> Any:
        with record_function(_OWN + getattr(function, "__name__", "function")):
            return base.__call__(function, *arguments)

    classes = base.__subclasses__()
    for library in classes:
        library.__call__ = call
    try:
        yield
    finally:
        for library in classes:
            del library.__call__


@contextmanager
def _mark_extensions(build: Path | None) -> Iterator[None]:
    # torch does not enter the extensions that it builds in sys.modules.
    modules = (value for value in gc.get_objects() if type(value) is ModuleType)
    built = {
        module.__name__ for module in modules if str(vars(module).get("__file__")).startswith(f"{build}/extensions")
    }
    running: list[record_function] = []

    def hook(frame: FrameType, event: str, function: Any) -> None:
        if getattr(function, "__module__", None) in built and event.startswith("c_"):
            if event == "c_call":
                running.append(record_function(_OWN + function.__name__).__enter__())
            else:
                running.pop().__exit__(None, None, None)

    sys.setprofile(hook)
    try:
        yield
    finally:
        sys.setprofile(None)
