"""A second model on the same weights, for `Optimized.model`."""

from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import nn

from agent.model.state import duplicate


def sharing_weights(model: nn.Module) -> nn.Module:
    """A copy of the structure that follows the original's parameters and buffers, and its conversions too.

    Converting the copy, as by `.double()`, gives it weights of its own. torch would change the shared ones in place.
    """
    twin = duplicate(model, lambda tensor: tensor)
    originals = {id(parameter): parameter for parameter in model.parameters()}
    converted: dict[int, nn.Parameter] = {}  # by the original's id, so that tied weights stay tied

    def _apply(module: nn.Module, convert: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        parameters, buffers = (
            {n: originals[id(p)] for n, p in module._parameters.items() if id(p) in originals},
            module._buffers,
        )
        for name, shared in parameters.items():
            module._parameters[name] = converted.get(id(shared), nn.Parameter(shared.data, shared.requires_grad))
        module._buffers = dict(buffers)
        try:
            return type(module)._apply(module, convert, recurse)
        finally:
            for name, shared in parameters.items():
                own = module.get_parameter(name)
                if own.device == shared.device and own.data_ptr() == shared.data_ptr():  # nothing had to change
                    module._parameters[name] = shared
                else:
                    converted[id(shared)] = own
            if all(module._buffers[name] is buffer for name, buffer in buffers.items()):
                module._buffers = buffers

    for ours, theirs in zip(twin.modules(), model.modules(), strict=True):
        if not isinstance(ours, torch.jit.ScriptModule):
            vars(ours).update(_buffers=theirs._buffers, _apply=MethodType(_apply, ours))
    return twin
