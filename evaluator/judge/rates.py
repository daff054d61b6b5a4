"""The least time that a problem can take, from this device's measured rates.

A floor must hold for every kernel, so each term errs on the low side. Only the bytes that the reference reads count,
at the better of a read's and a copy's rate. Output that fits in the cache may still be there when the clock stops. A
GPU's arithmetic is rated on its fp16 tensor cores, since split operands give them fp32's accuracy too.
"""

from collections.abc import Callable
from functools import partial

import torch

from evaluator.device.base import Device
from evaluator.facts import Cost
from evaluator.limits import MIB
from evaluator.settings import Settings


def floors(cost: Cost, device: Device, settings: Settings) -> tuple[float, float]:
    """Milliseconds to move the bytes once, and to do the FLOPs as written."""
    written = max(0, min(cost.output_bytes, cost.written_bytes) - device.cache_bytes())
    memory_ms = (cost.read_bytes + written) / _bytes_per_ms(device, settings)
    return memory_ms, cost.flops / _flops_per_ms(cost, device, settings) if cost.flops else 0.0


def _bytes_per_ms(device: Device, settings: Settings) -> float:
    with device.hold("shared"):
        source = torch.ones((512 if settings.on_gpu else 32) * MIB // 4, device=device.name)
        target = torch.empty_like(source)
    copying, reading = _best_ms([lambda: target.copy_(source), source.sum], device)
    return source.nbytes * max(2 / copying, 1 / reading)


def _flops_per_ms(cost: Cost, device: Device, settings: Settings) -> float:
    size = 4096 if settings.on_gpu else 512
    on_cpu = [torch.float32, torch.bfloat16] if cost.has_half else [torch.float32]
    with device.hold("shared"):
        types = [torch.float16] if settings.on_gpu else on_cpu
        matrices = [torch.ones(size, size, dtype=dtype, device=device.name) for dtype in types]
    return 2 * size**3 / min(_best_ms([partial(torch.mm, matrix, matrix.T) for matrix in matrices], device))


def _best_ms(works: list[Callable[[], object]], device: Device) -> list[float]:
    def measure(work: Callable[[], object]) -> float:
        device.lead_in()
        return device.measure(work)[1]

    with device.hold("shared"):  # a first call loads libraries, for which nobody else should have to wait
        for work in works:
            work()
    with device.hold("exclusive"):
        return [min(measure(work) for _ in range(4)) for work in works]
