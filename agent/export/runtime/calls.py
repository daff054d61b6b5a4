"""Chooses between a kernel and the original forward. torch.compile traces this, and sees a kernel as one operator."""

import itertools
from typing import Any

import torch

from agent.export.runtime.layouts import fill, gather, made_up, matches
from agent.export.runtime.sites import SITES, Site, Tensors, warn_once


def call(sites: list[Site], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The sites stand in for one forward, each on other inputs."""
    first, compiling = sites[0], torch.compiler.is_compiling()
    reason = "the inputs' shapes, types or layouts are not those that were verified"
    for site in sites:
        if compiling and (site.kernel.updated or not site.swap.when_compiled):
            reason = ""
            continue
        weights, fits = site.weights(), matches((args, kwargs), site.swap.call)
        inputs = gather((args, kwargs), site.swap.call) if fits else []
        if training := _sign_of_training(site, [*inputs, *weights]):
            reason = training
            if not compiling:
                site.expect_new_weights()
        elif fits:
            device = inputs[0].device
            if torch.is_autocast_enabled(device.type):
                reason = "autocast is on"
            else:
                reason = _rehearse(site.key, str(device)) if compiling else site.obstacle(weights, device)
            if not reason:
                outputs = _OPERATOR(site.key, inputs, weights) if compiling else site.fused(inputs)
                return fill(site.swap.returns, iter(outputs))
            break
    if reason:
        warn_at(first.key, reason)
    return first.original(first.owner, *args, **kwargs)


def wrong_mode(training: bool) -> str:
    return f"the kernel was verified in {'training' if training else 'eval'} mode"


def _sign_of_training(site: Site, tensors: Tensors) -> str:
    for member, training in site.modes:
        if member.training != training:
            return wrong_mode(training)
    if torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors):
        return "gradients are needed (call the model under torch.no_grad())"
    return ""


@torch.compiler.assume_constant_result
def warn_at(key: str, reason: str) -> bool:
    warn_once(reason, SITES[key].warned)
    return True


@torch.compiler.assume_constant_result
def _rehearse(key: str, device_name: str) -> str:
    """Runs while torch.compile traces, because what a kernel keeps must not be allocated inside its CUDA graphs."""
    site, device = SITES[key], torch.device(device_name)
    if not (reason := site.obstacle(site.weights(), device)):
        site.fused([made_up(layout, device) for layout in site.inputs])
    return reason


def _run(key: str, inputs: Tensors, weights: Tensors) -> Tensors:
    """Compiled code does not watch all the conditions, so they are checked again."""
    site = SITES[key]
    if reason := site.obstacle(weights, inputs[0].device):
        warn_once(reason, site.warned)
    outputs = site.plain(inputs, weights) if reason else site.fused(inputs)
    taken = {tensor.untyped_storage().data_ptr() for tensor in (*inputs, *weights)}
    for index, tensor in enumerate(outputs):  # an operator must not return a view
        if tensor.untyped_storage().data_ptr() in taken:
            outputs[index] = site.outputs[index].empty(tensor.device).copy_(tensor)
        taken.add(tensor.untyped_storage().data_ptr())
    return outputs


def _fake(key: str, inputs: Tensors, weights: Tensors) -> Tensors:
    return [layout.empty(inputs[0].device) for layout in SITES[key].outputs]


# One process may import several of these files.
_NAME = next(name for n in itertools.count() if not hasattr(getattr(torch.ops, name := f"fused{n}"), "run"))
_LIBRARY = torch.library.Library(_NAME, "FRAGMENT")
_LIBRARY.define("run(str key, Tensor[] inputs, Tensor[] weights) -> Tensor[]", tags=[torch.Tag.needs_exact_strides])
_LIBRARY.impl("run", _run, "CompositeExplicitAutograd")
torch.library.register_fake(f"{_NAME}::run", _fake, lib=_LIBRARY)
_OPERATOR = getattr(torch.ops, _NAME).run.default
