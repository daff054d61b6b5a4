"""Lazy modules, such as nn.LazyLinear, get their weights at their first call, but the judge needs them before any.

So one call of the problem's model shows what each lazy module is given. That travels with the constructor's arguments,
and each model that is built from them, a candidate included, has its lazy modules called once on such inputs.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.utils._pytree import tree_map_only


class _Arguments(list[Any]):
    lazy_inputs: dict[str, Any]  # by the lazy module's path, as tensors on the meta device


def with_lazy_inputs(arguments: list[Any], problem: Any, source: str) -> list[Any]:
    """The constructor's arguments, for the loaded `problem` whose text is `source`."""
    if "Lazy" not in source:  # which spares nearly every problem a second construction
        return arguments
    model, found = problem.Model(*arguments), _Arguments(arguments)
    found.lazy_inputs = {}

    def note(path: str) -> Callable[..., None]:
        def hook(_: nn.Module, args: Any, kwargs: Any) -> None:
            found.lazy_inputs.setdefault(path, tree_map_only(torch.Tensor, lambda t: t.to("meta"), (args, kwargs)))

        return hook

    for path, module in (lazy := _lazy_modules(model)).items():
        module.register_forward_pre_hook(note(path), with_kwargs=True)
    if lazy:
        model(*problem.get_inputs())
    if unused := lazy.keys() - found.lazy_inputs.keys():
        raise ValueError(f"forward() never calls the lazy module `{min(unused)}`, so its weights have no shape")
    found.lazy_inputs = {path: found.lazy_inputs[path] for path in lazy}
    return found


def materialise(model: nn.Module, arguments: list[Any]) -> None:
    """A lazy module that a candidate has renamed is matched by its position."""
    known: dict[str, Any] = getattr(arguments, "lazy_inputs", {})
    lazy = _lazy_modules(model) if known else {}
    unmatched = iter([inputs for path, inputs in known.items() if path not in lazy])
    for path, module in lazy.items():
        if inputs := known.get(path) or next(unmatched, None):
            args, kwargs = tree_map_only(torch.Tensor, lambda t: torch.zeros(t.shape, dtype=t.dtype), inputs)
            module._infer_parameters(module, args, kwargs)


def _lazy_modules(model: nn.Module) -> dict[str, Any]:
    modules = dict[str, Any](model.named_modules())
    return {path: module for path, module in modules.items() if isinstance(module, LazyModuleMixin)}
