"""The model and its example call. All trials run on copies, so the user's own is never changed."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from agent.export.runtime.swaps import allows_tf32
from evaluator import Settings, UsageError
from evaluator.settings import Precision

Change = Callable[[torch.Tensor], torch.Tensor]
_MAY_HOLD_MODULES = (nn.Module, list, tuple, dict, set, MethodType, partial)


class Subject:
    def __init__(self, model: nn.Module, example_inputs: Any, keyword_inputs: Mapping[str, Any] | None) -> None:
        if not isinstance(model, nn.Module):
            raise UsageError(f"The model must be a torch.nn.Module, not a {type(model).__name__}.")
        if isinstance(model, torch.jit.ScriptModule) or hasattr(model, "_orig_mod") or model._compiled_call_impl:
            raise UsageError("The model is compiled already. Give the module itself, and compile the result.")
        if any(map(nn.parameter.is_lazy, model.parameters())):
            raise UsageError("The model has lazy layers that have no weights yet. Call it once first.")
        self.model, self.kwargs = model, dict(keyword_inputs or {})
        if isinstance(example_inputs, Mapping):
            self.args, self.kwargs = (), {**example_inputs, **self.kwargs}
        else:
            self.args = tuple(example_inputs) if isinstance(example_inputs, tuple | list) else (example_inputs,)
        tensors = [leaf for leaf in tree_leaves((self.args, self.kwargs)) if isinstance(leaf, torch.Tensor)]
        if not tensors:
            raise UsageError("example_inputs holds no tensor. Give forward()'s arguments, as in `(x,)`.")
        self.device = _one_device([*tensors, *model.parameters()])
        if torch.is_autocast_enabled(self.device.type):
            raise UsageError("Kernels are not verified under autocast. Cast the model and its inputs instead.")
        self.tf32 = {operator: allows_tf32(operator, self.device) for operator in ("conv", "matmul")}

    @property
    def fp32_settings(self) -> Settings:
        """The precision that this process's TF32 flags allow, or else the next stricter one."""
        usual = self.tf32["conv"] == (self.device.type == "cuda")
        precision: Precision = "tf32" if all(self.tf32.values()) else "default" if usual else "fp32"
        return Settings(device=str(self.device), precision=precision)

    def view(self) -> nn.Module:
        """A copy that shares all of the model's tensors."""
        return _copy(self.model, None, None)

    def copy(self, change: Change | None = None) -> nn.Module:
        """One with buffers of its own, which a call may update."""
        return _copy(self.model, change, lambda tensor: (change(tensor) if change else tensor).clone())

    def caller(self, model: Callable[..., Any], change: Change = torch.detach) -> Callable[[], Any]:
        """On inputs of its own, which a call may overwrite."""
        args, kwargs = tree_map_only(torch.Tensor, lambda tensor: _clone(change(tensor)), (self.args, self.kwargs))
        return partial(model, *args, **kwargs)

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    @contextmanager
    def at_work(self) -> Iterator[None]:
        """No gradients, and no effect on the caller's random numbers."""
        gpus = [self.device] * (self.device.type == "cuda")
        with torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng(devices=gpus):
            yield

    def seed(self) -> None:
        on_gpu = self.device.type == "cuda"
        (torch.cuda.default_generators[self.device.index] if on_gpu else torch.default_generator).manual_seed(0)


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, Mapping):
        value = list(value.values())
    elif is_dataclass(value):
        value = [getattr(value, field.name) for field in fields(value)]
    return [tensor for item in value for tensor in tensors_in(item)] if isinstance(value, tuple | list) else []


def _one_device(tensors: list[torch.Tensor]) -> torch.device:
    devices = {tensor.device for tensor in tensors if tensor.ndim} or {tensors[0].device}
    if len(devices) > 1 or next(iter(devices)).type not in ("cpu", "cuda"):
        found = " and ".join(sorted(map(str, devices)))
        raise UsageError(f"The model and its inputs must be on one CPU or CUDA device, but are on {found}.")
    return devices.pop()


def _clone(tensor: torch.Tensor) -> torch.Tensor:
    """With its strides, since the kernels are for the layout that the model is really given."""
    if tensor.layout != torch.strided or not tensor.numel():
        return tensor.clone()
    span = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided([span], [1]).clone().as_strided(tensor.shape, tensor.stride())


def _copy(model: nn.Module, parameter: Change | None, buffer: Change | None) -> nn.Module:
    """Only the structure is copied. Whatever else the modules hold, such as a lock or a hook's log, is shared."""
    known: dict[int, Any] = {}
    for module in model.modules():
        held = [value for value in vars(module).values() if not isinstance(value, _MAY_HOLD_MODULES)]
        held += [*module._forward_hooks.values(), *module._forward_pre_hooks.values(), *tensors_in(vars(module))]
        known |= {id(value): value for value in held if not isinstance(getattr(value, "__self__", None), nn.Module)}
    if parameter:
        known |= {id(old): nn.Parameter(parameter(old.detach()), requires_grad=False) for old in model.parameters()}
    if buffer:
        known |= {id(old): buffer(old) for old in model.buffers()}
    try:
        return copy.deepcopy(model, known)
    except Exception as error:
        raise UsageError(f"The model can't be copied, and trials run on copies: {error}") from error
