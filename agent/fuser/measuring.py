"""Runs a program on the GPU: gives the evaluator's tuner each kernel's tiles in turn, then takes its time and memory.

The kernels' tiles are independent, so the cost is the sum of their configurations. Declared as a candidate's TUNABLE
they would be a product, each built in a process of its own.
"""

import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from agent.fuser.compiler import Program
from agent.fuser.ir.schedule import Config, Kernel
from evaluator.device.base import Device
from evaluator.judge.tuning import Tuner, fastest, rough_median
from evaluator.runner.loading import run_module
from evaluator.verdict import TuningResult

_CALLS = 3
_COMPILERS = 4


@dataclass(frozen=True, eq=False)
class Measured:
    """A program with its best tiles."""

    program: Program
    tuning: dict[str, list[TuningResult]]  # by kernel, for those with a choice
    milliseconds: float
    memory_bytes: int

    @property
    def tiles(self) -> dict[str, Config]:
        return {name: fastest(results) for name, results in self.tuning.items()}


def memory_of(forward: Callable[[], object], device: Device) -> int:
    """What a first call keeps, such as derived weights, plus the peak of a later call."""
    before = device.memory_in_use()
    forward()
    return max(0, device.memory_in_use() - before) + (device.measure(forward)[2] or 0)


def measure(program: Program, model: nn.Module, inputs: list[Any], device: Device) -> Measured:
    source = program.source()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "tuning.py")
        path.write_text(source, encoding="utf-8")
        module = run_module("tuning", source, str(path))
        kernels = [kernel for kernel in program.schedule.kernels if kernel.name in module._TILES]  # equal ones share
        faults = _compile(module, kernels)
    fused: nn.Module = object.__new__(module.ModelNew)
    vars(fused).update(vars(model), _as_traced=True)  # it shares the model's weights
    for kernel in kernels:
        usable = (config for config in kernel.configs if not faults[kernel, str(config)])
        module._TILES[kernel.name] = next(usable, kernel.configs[0])

    def time_one_call() -> float:
        device.flush_cache()
        device.lead_in()
        return device.measure(lambda: fused(*inputs))[1]

    def tune(kernel: Kernel) -> list[TuningResult]:
        def time_of(config: Config) -> float | str:
            if fault := faults[kernel, str(config)]:
                return fault
            module._TILES[kernel.name] = config
            time_one_call()  # loads the binary
            return rough_median(time_one_call, tuner.to_beat(), _CALLS)

        tuner = Tuner()
        results = [tuner.attempt(config, time_of) for config in kernel.configs]
        module._TILES[kernel.name] = fastest(results)
        return results

    with device.hold("exclusive"):
        memory = memory_of(lambda: fused(*inputs), device)
        tuning = {kernel.name: tune(kernel) for kernel in kernels if len(kernel.configs) > 1}
        milliseconds = rough_median(time_one_call, calls=_CALLS + 2)
        device.release_memory()
    return Measured(program, tuning, milliseconds, memory)


def _compile(module: ModuleType, kernels: list[Kernel]) -> dict[tuple[Kernel, str], str]:
    """Why each configuration can't run, or nothing. Compiling needs only the types, so it does not hold the GPU."""
    index = torch.cuda.current_device()
    properties: Any = torch.cuda.get_device_properties(index)

    def fault(kernel: Kernel, config: Config) -> str:
        function, types = getattr(module, kernel.name), [buffer.dtype for buffer in kernel.buffers]
        try:
            compiled = [function.warmup(*types, grid=(1,), **launch, **config) for launch in kernel.launches]
        except Exception as error:
            if config is kernel.configs[0]:  # then the kernel is at fault, and not just these tiles
                raise
            return f"{type(error).__name__}: {error}"
        shared = max(binary.metadata.shared for binary in compiled)
        return f"needs {shared} bytes of shared memory" if shared > properties.shared_memory_per_block_optin else ""

    with ThreadPoolExecutor(_COMPILERS, initializer=torch.cuda.set_device, initargs=(index,)) as pool:
        begun = {(k, str(config)): pool.submit(fault, k, config) for k in kernels for config in k.configs}
    return {key: future.result() for key, future in begun.items()}
