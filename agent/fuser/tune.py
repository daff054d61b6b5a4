"""Chooses each kernel's tiles by timing the whole module on the GPU."""

import statistics
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from agent.fuser.ir.schedule import Config, Kernel
from evaluator.device.base import Device
from evaluator.runner.loading import run_module

_CALLS = 3
_COMPILERS = 4


@dataclass(frozen=True)
class Tuned:
    tiles: dict[str, Config]
    milliseconds: float
    peak_memory_bytes: int


def measure(forward: Callable[[], object], device: Device) -> float:
    times = []
    for _ in range(_CALLS + 1):
        device.flush_cache()
        device.lead_in()
        times.append(device.measure(forward)[1])
    return statistics.median(times[1:])


def peak_memory(forward: Callable[[], object], device: Device) -> int:
    """Of a first call, so that what the module derives from its weights and keeps is counted."""
    return device.measure(forward)[2] or 0


def tune(
    source: str, kernels: list[Kernel], twin: Callable[[type], nn.Module], inputs: list[Any], device: Device
) -> Tuned:
    """`twin` makes a `ModelNew` that shares the reference's weights."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "tuning.py")
        path.write_text(source)
        module = run_module("tuning", source, str(path))
        kernels = [kernel for kernel in kernels if kernel.name in module._TILES]
        usable = _compile(module, kernels)
    model, tiles = twin(module.ModelNew), module._TILES
    tiles.update({name: configs[0] for name, configs in usable.items()})

    def time_with(name: str, config: Config) -> float:
        tiles[name] = config
        return measure(lambda: model(*inputs), device)

    with device.hold("exclusive"):
        memory = peak_memory(lambda: model(*inputs), device)
        for name, configs in usable.items():
            if len(configs) > 1:
                tiles[name] = min(configs, key=partial(time_with, name))
        milliseconds = measure(lambda: model(*inputs), device)
        device.release_memory()
    return Tuned(dict(tiles), milliseconds, memory)


def _compile(module: ModuleType, kernels: list[Kernel]) -> dict[str, list[Config]]:
    """The configurations that compile and fit the GPU. Compiling needs only the types, so it does not hold the GPU."""
    properties: Any = torch.cuda.get_device_properties(torch.cuda.current_device())

    def fits(kernel: Kernel, config: Config) -> bool:
        function, types = getattr(module, kernel.name), [buffer.dtype for buffer in kernel.buffers]
        try:
            compiled = [function.warmup(*types, grid=(1,), **launch, **config) for launch in kernel.launches]
        except Exception:
            if config is kernel.configs[0]:  # then the kernel is at fault, and not just these tiles
                raise
            return False
        return all(binary.metadata.shared <= properties.shared_memory_per_block_optin for binary in compiled)

    options = [(kernel, config) for kernel in kernels for config in kernel.configs]
    with ThreadPoolExecutor(
        _COMPILERS, initializer=torch.cuda.set_device, initargs=(torch.cuda.current_device(),)
    ) as pool:
        fitting = [
            option for option, ok in zip(options, pool.map(lambda option: fits(*option), options), strict=True) if ok
        ]
    return {kernel.name: [config for owner, config in fitting if owner is kernel] for kernel in kernels}
