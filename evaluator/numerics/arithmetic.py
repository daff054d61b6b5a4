"""Runs unchanged PyTorch code in another arithmetic: float64 for the truth, emulated TF32 for the yardstick."""

import math
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from evaluator.settings import Settings

_NARROW = (torch.float32, torch.float16, torch.bfloat16)
_CONVOLUTION_OPERANDS: dict[str, tuple[int, ...]] = {"convolution": (0, 1), "convolution_backward": (0, 1, 2)}
_PRODUCT_OPERANDS = {"mm": (0, 1), "bmm": (0, 1), "addmm": (1, 2), "baddbmm": (1, 2), "addbmm": (1, 2)}
_DROPPED_BITS = 13  # fp32 has 23 bits of mantissa and TF32 has 10


def widen(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype == torch.complex64:
        return tensor.to(torch.complex128)
    return tensor.double() if tensor.dtype in _NARROW else tensor


class Float64(TorchDispatchMode):
    """Widens what the code makes or casts on its own. Random values are drawn in `drawn_as`, to stay the same.

    A cast to a type whose `eps` is above `working_eps` is part of the function, so it still rounds. Autocast leaves
    float64 alone, so its casts never get here.
    """

    def __init__(self, drawn_as: torch.dtype, working_eps: float = math.inf) -> None:
        super().__init__()
        self._drawn_as, self._working_eps = drawn_as, working_eps
        self.has_rounded = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        name = func.overloadpacket.__name__
        if name.startswith("rand") or name in ("normal_", "uniform_"):
            return self._draw(func, args, kwargs)
        if kwargs.get("dtype") in _NARROW:
            if name == "_to_copy" and torch.finfo(kwargs["dtype"]).eps > self._working_eps:
                self.has_rounded = True
                return func(*args, **kwargs).double()
            kwargs["dtype"] = torch.float64
        if func.is_view and name != "lift_fresh":
            return func(*args, **kwargs)
        if not func._schema.is_mutable:
            args = tree_map_only(torch.Tensor, widen, args)
        result = func(*args, **kwargs)
        makes_tensor = not any(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(args))
        return tree_map_only(torch.Tensor, widen, result) if makes_tensor else result

    def _draw(self, func: Any, args: Any, kwargs: dict[str, Any]) -> torch.Tensor:
        if kwargs.get("dtype") == torch.float64:
            kwargs["dtype"] = self._drawn_as
        narrow = tree_map_only(torch.Tensor, lambda t: t.to(self._drawn_as) if t.dtype == torch.float64 else t, args)
        drawn = func(*narrow, **kwargs)
        return args[0].copy_(drawn) if func._schema.is_mutable else widen(drawn)


class Tf32(TorchDispatchMode):
    """Cuts the operands of the operators that the policy allows TF32 for."""

    def __init__(self, settings: Settings, rounding: bool) -> None:
        super().__init__()
        self._half_step = (1 << _DROPPED_BITS - 1) if rounding else 0
        self._operands = _CONVOLUTION_OPERANDS | (_PRODUCT_OPERANDS if settings.tf32_products else {})

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operands = self._operands.get(func.overloadpacket.__name__, ())
        return func(*(self._cut(arg) if index in operands else arg for index, arg in enumerate(args)), **(kwargs or {}))

    def _cut(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.dtype != torch.float32:
            return tensor
        return (tensor.view(torch.int32) + self._half_step).bitwise_and_(-1 << _DROPPED_BITS).view(torch.float32)
