"""The least time that a problem can take, from this device's measured rates.

A floor must hold for every kernel, so each term errs on the low side. Only the bytes that the reference reads count,
at the better of a read's and a copy's rate. Output that fits in the cache may still be there when the clock stops. A
GPU's arithmetic is rated on its fp16 tensor cores, since split operands give them fp32's accuracy too.
"""

import json
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import torch

from evaluator.device.base import Device
from evaluator.facts import Cost
from evaluator.limits import MIB
from evaluator.process.cache_root import cache_root
from evaluator.settings import Settings

_KEPT_SECONDS = 3600


def floors(cost: Cost, device: Device, settings: Settings) -> tuple[float, float]:
    """Milliseconds to move the bytes once, and to do the FLOPs as written."""
    bytes_per_ms, flops_per_ms = _gpu_rates(device) if settings.on_gpu else _cpu_rates(device, cost)
    written = max(0, min(cost.output_bytes, cost.written_bytes) - device.cache_bytes())
    return (cost.read_bytes + written) / bytes_per_ms, cost.flops / flops_per_ms


def _cpu_rates(device: Device, cost: Cost) -> tuple[float, float]:
    types = [torch.float32, torch.bfloat16] if cost.has_half and cost.flops else [torch.float32]
    return _measure(device, 32 * MIB, 512, types)


def _gpu_rates(device: Device) -> tuple[float, float]:
    """Measuring holds up every other process on the GPU, so they share the result for an hour."""
    path = cache_root() / "locks" / f"rates-{device.identity}.json"
    with suppress(OSError, ValueError, TypeError):
        if time.time() - path.stat().st_mtime < _KEPT_SECONDS:
            bytes_per_ms, flops_per_ms = json.loads(path.read_text())
            return bytes_per_ms, flops_per_ms
    rates = _measure(device, 512 * MIB, 4096, [torch.float16])
    with suppress(OSError):
        path.write_text(json.dumps(rates))
    return rates


def _measure(device: Device, size: int, side: int, types: list[torch.dtype]) -> tuple[float, float]:
    """Bytes a millisecond over `size` bytes, and FLOPs a millisecond in a matmul of square matrices."""

    def time_of(work: Callable[[], object]) -> float:
        device.lead_in()
        return device.measure(work)[1]

    with device.hold("shared"):
        source = torch.ones(size // 4, device=device.name)
        matrices = [torch.ones(side, side, dtype=dtype, device=device.name) for dtype in types]
        works: list[Callable[[], object]] = [partial(torch.empty_like(source).copy_, source), source.sum]
        works += [partial(torch.mm, matrix, matrix.T) for matrix in matrices]
        for work in works:  # a first call loads its library, during which others can still work
            work()
    with device.hold("exclusive"):
        copying, reading, *multiplying = (min(time_of(work) for _ in range(4)) for work in works)
    return size * max(2 / copying, 1 / reading), 2 * side**3 / min(multiplying)
