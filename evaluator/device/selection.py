"""Opens a device by its name, and readies its libraries."""

import torch

from evaluator.device.base import Device, keep_freed_memory
from evaluator.facts import Cost


def open_device(name: str) -> Device:
    if name == "cpu":
        keep_freed_memory()
        return Device()
    from evaluator.device.gpu import Gpu

    return Gpu(name)


def load_libraries(device: Device, cost: Cost) -> None:
    """A first convolution or matmul loads its library for seconds. Tiny ones do that without a claim on the GPU."""
    if device.name == "cpu":
        return
    values = torch.ones(8, 8, 8, 8, dtype=torch.float16 if cost.has_half else torch.float32, device=device.name)
    if cost.convolution_flops:
        torch.conv2d(values, values[:, :, :3, :3].contiguous())
    if cost.product_flops:
        torch.mm(values[0, 0], values[0, 0])
        torch._C._cuda_clearCublasWorkspaces()  # or it would count in a baseline's peak memory
    device.synchronize()
