"""What the judge and a runner tell each other about a model."""

from dataclasses import dataclass

import torch
from pydantic import BaseModel
from torch import nn

from evaluator.device.shared_memory import Slot
from evaluator.facts import TensorInfo
from evaluator.runner.step import Step

_FINGERPRINT = 16


@dataclass(frozen=True)
class Contract:
    """What a call must return, and where to leave it."""

    structure: str
    outputs: list[TensorInfo]  # in a training step, all its results
    output_slots: list[Slot]
    arena_bytes: int
    step: Step | None = None


class WeightInfo(BaseModel):
    """A parameter or buffer, described well enough to find its partner in another model."""

    name: str
    shape: list[int]
    is_parameter: bool
    fingerprint: list[float]  # values from across the tensor


def named_weights(model: nn.Module) -> dict[str, torch.Tensor]:
    named = [*model.named_parameters(), *model.named_buffers()]
    return {name: weight for name, weight in named if not nn.parameter.is_lazy(weight)}


def tensor_attributes(model: nn.Module) -> dict[str, torch.Tensor]:
    """Those that are neither parameters nor buffers."""
    return {
        f"{prefix}.{name}".lstrip("."): value
        for prefix, module in model.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, torch.Tensor)
    }


def describe_weights(model: nn.Module) -> list[WeightInfo]:
    described = []
    for name, weight in named_weights(model).items():
        values = weight.detach().reshape(-1)[:: max(1, weight.numel() // _FINGERPRINT)]
        fingerprint = values.real.float().nan_to_num().tolist()
        is_parameter = isinstance(weight, nn.Parameter)
        described.append(
            WeightInfo(name=name, shape=list(weight.shape), is_parameter=is_parameter, fingerprint=fingerprint)
        )
    return described
