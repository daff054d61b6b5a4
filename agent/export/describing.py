"""Writes down what a kernel was verified for."""

import math
from collections.abc import Container, Iterable
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from agent.export.runtime.layouts import PLAIN_TENSORS, Layout
from agent.export.runtime.swaps import Kernel, Outline, holdings, tensor_digest
from agent.export.vetting import Vetted
from evaluator import Problem
from evaluator.judge.weights import is_statistic

_EVERY_MODULE = frozenset(vars(nn.Module()))
_SANITY_FACTOR = 4  # two results may each be at the limit, and on inputs that suit them less


class Unsuitable(Exception):
    """No kernel can stand in here. The message completes a sentence that starts with "it"."""


def layout_of(tensor: torch.Tensor) -> Layout:
    return Layout(tensor.dtype, tensor.device.type, tuple(tensor.shape), tuple(tensor.stride()))


def template_of(value: Any, verb: str) -> Any:
    if type(value) in PLAIN_TENSORS and value.layout == torch.strided and not value.is_nested:
        return layout_of(value)
    if type(value) in (tuple, list):
        return type(value)(template_of(item, verb) for item in value)
    if type(value) is dict and all(type(key) in (str, int) for key in value):
        return {key: template_of(item, verb) for key, item in value.items()}
    if _is_plain(value):
        return value
    raise Unsuitable(f"{verb} a {type(value).__name__}, which is neither a plain tensor nor a plain value")


def outlines_of(owner: nn.Module, layers: Iterable[str] | None = None) -> dict[str, Outline]:
    """Of the module and all in it, or only those layers."""
    paths = [path for path, _ in owner.named_modules(remove_duplicate=False)] if layers is None else ["", *layers]
    return {path: _outline(owner.get_submodule(path)) for path in paths}


def kernel_of(
    vetted: Vetted,
    problem: Problem | None,
    weights: dict[str, torch.Tensor],
    parameters: Iterable[str],
    updated: Iterable[str],
    outputs: Any,
    inputs: Any,
    tf32: dict[str, bool],
) -> Kernel:
    """`inputs` and `outputs` are templates. The judge takes the gaps out of their layouts, so a site must too."""
    verdict, description, updated = vetted.verdict, vetted.description, tuple(updated)
    free = {*parameters, *filter(is_statistic, weights)}
    work = {"conv": description.cost.convolution_flops, "matmul": description.cost.product_flops}
    in_fp32 = vetted.settings.precision not in ("fp16", "bf16")
    return Kernel(
        source=vetted.source,
        problem=problem.source if problem else None,
        evidence=vetted.evidence,
        architecture=vetted.machine.architecture,
        tf32={operator: allowed for operator, allowed in tf32.items() if in_fp32 and work[operator]},
        training=vetted.settings.mode != "eval",
        inputs=tree_map_only(Layout, dense, inputs),
        outputs=tree_map_only(Layout, dense, outputs),
        weights={name: layout_of(weight) for name, weight in weights.items()},
        partners={name: verdict.renamed.get(name, name) for name in weights if name in free},
        fixed=fixed_digests(weights, [*free, *updated]),
        updated=updated,
        tolerance=_SANITY_FACTOR * max(trial.error_limit for trial in verdict.trials),
        any_stream=vetted.any_stream,
    )


def fixed_digests(weights: dict[str, torch.Tensor], varying: Container[str]) -> dict[str, str]:
    """Of the weights that the judge never changes, on whose values a kernel may therefore rely."""
    return {name: tensor_digest(w) for name, w in weights.items() if name not in varying and not is_statistic(name)}


def dense(layout: Layout) -> Layout:
    """With any gaps and overlaps taken out."""
    stride = torch.empty_like(layout.empty(torch.device("meta"))).stride()
    return Layout(layout.dtype, layout.device, layout.shape, tuple(stride))


def _outline(module: nn.Module) -> Outline:
    if isinstance(module, torch.jit.ScriptModule):
        raise Unsuitable("holds a TorchScript module")
    ignored = set(_EVERY_MODULE)
    if not module.training:  # the judge turns dropout off, and in this mode that changes nothing
        ignored |= {"p"} if isinstance(module, nn.modules.dropout._DropoutNd) else set()
        ignored |= {"dropout"} if isinstance(module, nn.RNNBase | nn.MultiheadAttention) else set()
    settings = {name: value for name, value in vars(module).items() if name not in ignored and _is_plain(value)}
    return Outline(type(module).__name__, module.training, holdings(module), settings)


def _is_plain(value: Any) -> bool:
    """Whether it prints as code that gives it again."""
    if type(value) in (tuple, list):
        return all(map(_is_plain, value))
    if type(value) is float:
        return not math.isnan(value)
    return value is None or type(value) in (bool, int, str, torch.dtype)
