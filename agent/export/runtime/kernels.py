"""A verified kernel, as plain data."""

from dataclasses import dataclass
from typing import Any

import torch

from agent.graph.blocks import Signature


class FallbackWarning(UserWarning):
    """PyTorch's own operators run instead of a fused kernel."""


@dataclass(frozen=True)
class Kernel:
    signature: Signature
    source: str  # defines ModelNew
    evidence: str
    architecture: str
    tf32: dict[str, bool]  # what the judge allowed, for "conv" and "matmul"
    renamed: dict[str, str]  # ModelNew's names for the problem's weights, where they differ
    tolerance: float  # of the check at first use: relative, in norm
    any_stream: bool = True  # else it can launch only on a GPU's default stream
    when_compiled: bool = True  # else torch.compile is faster without it
    backward: bool = False  # it was verified as a training step, and serves only where gradients are needed

    @property
    def name(self) -> str:
        return self.signature.name


def architecture_of(device: torch.device) -> str:
    if device.type == "cuda":
        return "sm_{}{}".format(*torch.cuda.get_device_capability(device))
    return torch.backends.cpu.get_cpu_capability()


def allows_tf32(operator: str, device: torch.device) -> bool:
    backends: Any = torch.backends
    library = backends.mkldnn if device.type == "cpu" else backends.cudnn if operator == "conv" else backends.cuda
    return getattr(library, operator).fp32_precision in ("tf32", "bf16")
