"""Helpers for writing a traced module as source."""

import operator

import torch
from torch import nn

from agent.fuser.passes.source import literal

__all__ = ["Code", "has_attribute", "literal"]


class Code(str):
    """Text that stands for itself inside a printed argument list."""

    def __repr__(self) -> str:
        return str(self)


def has_attribute(model: nn.Module, path: str) -> bool:
    try:
        return isinstance(operator.attrgetter(path)(model), torch.Tensor)
    except AttributeError:
        return False
