"""The conditions under which both sides run: precision, mode, seeds, and no dropout."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from evaluator.device.lazy_modules import materialise
from evaluator.settings import Settings

HALF_TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
_DROPOUTS = (
    "dropout",
    "dropout1d",
    "dropout2d",
    "dropout3d",
    "alpha_dropout",
    "feature_alpha_dropout",
    "feature_dropout",
)


def apply_policy(settings: Settings) -> None:
    torch.set_grad_enabled(False)
    _allow_tf32(settings.tf32_convolutions, settings.tf32_products)
    if settings.protocol == "strict":
        _turn_off_functional_dropout()


@contextmanager
def allowing_tf32(allowed: bool) -> Iterator[None]:
    with keeping_tf32():
        _allow_tf32(allowed, allowed)
        yield


@contextmanager
def keeping_tf32() -> Iterator[None]:
    """Undo what a block does to the TF32 flags. The older getters raise once the newer setters have been used."""
    backends: Any = torch.backends
    before = [library.fp32_precision == "tf32" for library in (backends.cudnn.conv, backends.cuda.matmul)]
    try:
        yield
    finally:
        _allow_tf32(*before)


def global_flags() -> dict[str, str]:
    backends: Any = torch.backends
    flags = {
        "cuda.matmul.fp32_precision": backends.cuda.matmul.fp32_precision,
        "cudnn.conv.fp32_precision": backends.cudnn.conv.fp32_precision,
        "mkldnn.matmul.fp32_precision": backends.mkldnn.matmul.fp32_precision,
        "cudnn.benchmark": backends.cudnn.benchmark,
        "cudnn.enabled": backends.cudnn.enabled,
        "mkldnn.enabled": torch._C._get_mkldnn_enabled(),
        "deterministic_algorithms": torch.are_deterministic_algorithms_enabled(),
        "default_dtype": torch.get_default_dtype(),
        "num_threads": torch.get_num_threads(),
    }
    return {name: str(value) for name, value in flags.items()}


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)


def cast(tensor: torch.Tensor, settings: Settings) -> torch.Tensor:
    """Move an input to the device and, if it holds floats, to the policy's type."""
    return tensor.to(settings.device, HALF_TYPES.get(settings.precision) if tensor.is_floating_point() else None)


def construct(factory: Callable[..., Any], arguments: list[Any], seed: int, settings: Settings) -> nn.Module:
    seed_everything(seed)
    model = factory(*arguments)
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    materialise(model, arguments)
    model.to(settings.device, HALF_TYPES.get(settings.precision))
    if settings.mode == "eval":
        model.eval()
    if settings.protocol == "strict":
        for module in model.modules():
            if isinstance(module, nn.modules.dropout._DropoutNd):
                module.p = 0.0
            elif isinstance(module, nn.RNNBase | nn.MultiheadAttention):
                module.dropout = 0.0
    return model


def _allow_tf32(convolutions: bool, products: bool) -> None:
    torch.backends.cudnn.allow_tf32 = convolutions
    torch.backends.cuda.matmul.allow_tf32 = products


def _turn_off_functional_dropout() -> None:
    attention = nn.functional.scaled_dot_product_attention

    def no_dropout(input: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        return input

    def attention_without_dropout(
        query: Any, key: Any, value: Any, attn_mask: Any = None, dropout_p: float = 0.0, *rest: Any, **named: Any
    ) -> torch.Tensor:
        return attention(query, key, value, attn_mask, 0.0, *rest, **named)

    for namespace in (torch, nn.functional):
        for name in _DROPOUTS:
            if hasattr(namespace, name):
                setattr(namespace, name, no_dropout)
    setattr(nn.functional, "scaled_dot_product_attention", attention_without_dropout)  # noqa: B010
