"""The least time that a problem can take, from this device's measured rates."""

from collections.abc import Callable

import torch

from evaluator.device import policy
from evaluator.device.base import Device
from evaluator.facts import Cost
from evaluator.limits import MIB
from evaluator.settings import Settings


def floors(cost: Cost, device: Device, settings: Settings) -> tuple[float, float]:
    """Milliseconds to move the bytes once, and to do the FLOPs as written at the policy's precision."""
    source = torch.ones((512 if settings.on_gpu else 32) * MIB // 4, device=device.name)
    target = torch.empty_like(source)
    bytes_per_ms = 2 * source.nbytes / _best_ms(lambda: target.copy_(source), device)
    work = [(cost.convolution_flops, settings.tf32_convolutions), (cost.product_flops, settings.tf32_products)]
    compute_ms = sum(flops / _flops_per_ms(device, settings, tf32) for flops, tf32 in work if flops)
    return cost.least_bytes / bytes_per_ms, compute_ms


def _flops_per_ms(device: Device, settings: Settings, tf32: bool) -> float:
    size = 4096 if settings.on_gpu else 512
    matrix = policy.cast(torch.randn(size, size, device=device.name), settings)
    with policy.allowing_tf32(tf32):
        return 2 * size**3 / _best_ms(lambda: matrix @ matrix.T, device)


def _best_ms(work: Callable[[], object], device: Device) -> float:
    times = []
    for _ in range(4):
        device.lead_in()
        times.append(device.measure(work)[1])
    return min(times)
