"""Gives modules a new forward. Their classes, parameters and state_dict stay as they are."""

import sys
from collections.abc import Sequence
from types import MethodType
from typing import Any

import torch

from agent.export.runtime.calls import call, warn_at, wrong_mode
from agent.export.runtime.chains import Forward, cut_out, forward_of, graph_of
from agent.export.runtime.sites import Site, warn_once
from agent.export.runtime.swaps import Swap

_OTHER_CALL = "the module's arguments or settings are not those that were verified"


def apply_swaps(model: torch.nn.Module, swaps: Sequence[Swap]) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"patch() takes a torch.nn.Module, not a {type(model).__name__}")
    model = getattr(model, "_orig_mod", model)  # inside torch.compile's wrapper
    if getattr(sys.modules.get(__name__), "__dict__", None) is not globals():
        globals().pop("__name__", None)  # this file was loaded by its path, so torch.compile must not import it by name
    warned: set[str] = set()
    placed: list[Swap] = []
    for path, module in model.named_modules():
        if fitting := [s for s in swaps if s.path in (None, path) and not s.difference(module, module is model)]:
            placed += fitting
            try:
                _patch(module, fitting, warned)
            except Exception as error:
                warn_once(f"{path or 'the module'} can't be patched: {error}", warned)
    for swap in swaps:
        if swap.path is None and not placed:
            warn_once(swap.difference(model, any_kind=True), warned)
            break
        if swap.path is not None and not any(swap is other for other in placed):
            owner = dict(model.named_modules()).get(swap.path)
            warn_once(f"{swap.path} is missing" if owner is None else swap.difference(owner, owner is model), warned)


def has_foreign_forward(module: torch.nn.Module) -> bool:
    function = getattr(module.forward, "__func__", None)
    return function is not type(module).forward and not hasattr(function, "is_fused")


def _patch(owner: torch.nn.Module, swaps: list[Swap], warned: set[str]) -> None:
    if has_foreign_forward(owner):
        raise ValueError("its forward has been replaced already")
    original = type(owner).forward
    sites: list[Site] = []

    def stand_in(chain: tuple[str, ...], function: Forward) -> Forward:
        own = [Site(swap, owner, function, warned) for swap in swaps if swap.chain == chain]
        sites.extend(own)

        def fused(*args: Any, **kwargs: Any) -> Any:
            return call(own, args, kwargs)

        return fused

    if all(swap.chain for swap in swaps):
        outline = swaps[0].outlines[""]
        graph = graph_of(owner, outline.training)
        for chain in dict.fromkeys(swap.chain for swap in swaps):
            cut_out(graph, chain, lambda function: stand_in(chain, function))  # noqa: B023
        arity, rewired = len(graph.find_nodes(op="placeholder")), forward_of(graph)
        known = {name: value for name, value in vars(owner).items() if name in outline.settings}
        known["training"], layers = outline.training, len(owner._modules)

        def patched(*args: Any, **kwargs: Any) -> Any:
            """The traced forward takes only the branches that were taken then."""
            same_call = not kwargs and len(args) == arity and all(isinstance(arg, torch.Tensor) for arg in args)
            if same_call and len(owner._modules) == layers and all(getattr(owner, n) == v for n, v in known.items()):
                return rewired(owner, *args)
            if not torch.compiler.is_compiling():
                for site in sites:
                    site.expect_new_weights()
            warn_at(key, wrong_mode(outline.training) if owner.training != outline.training else _OTHER_CALL)
            return original(owner, *args, **kwargs)

    else:
        patched = stand_in((), original)
    key = sites[0].key

    def forward(self: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        if self is owner:
            return patched(*args, **kwargs)
        warn_at(key, "this is a copy of the module that was patched (patch the copy too)")
        return original(self, *args, **kwargs)

    forward.__code__ = forward.__code__.replace()  # torch.compile keeps only a few graphs for one code object
    vars(forward).update(__wrapped__=original, is_fused=True)
    owner.forward = MethodType(forward, owner)  # type: ignore[method-assign]
