"""Python source for the values in a captured graph: arguments, results, and the model's own tensors."""

import keyword
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from agent.fuser.ir.graph import Declined, Node

PLAIN = (int, float, complex, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format)


def literal(value: Any) -> str:
    """`repr`, but valid code for infinities and NaN too."""
    if isinstance(value, list):
        return f"[{', '.join(map(literal, value))}]"
    if isinstance(value, tuple):
        return f"({literal(value[0])},)" if len(value) == 1 else f"({', '.join(map(literal, value))})"
    return f'float("{value}")' if isinstance(value, float) and not math.isfinite(value) else repr(value)


def template_of(value: Any, operands: list[Node], namespace: dict[str, Any] | None = None) -> str:
    """A format string that builds the value. Each node in it is appended to `operands`, and becomes a field.

    `namespace` holds the problem's globals, among which the class of a named tuple or dictionary is looked up.
    """

    def inner(item: Any) -> str:
        return template_of(item, operands, namespace)

    if isinstance(value, Node):
        operands.append(value)
        return f"{{{len(operands) - 1}}}"
    if isinstance(value, torch.device):
        return "device"
    if isinstance(value, PLAIN):
        return literal(value).replace("{", "{{").replace("}", "}}")
    kind = type(value)
    name = next((name for name, found in (namespace or {}).items() if found is kind), None)
    if isinstance(value, dict):
        items = "{{" + ", ".join(f"{inner(key)}: {inner(item)}" for key, item in value.items()) + "}}"
        return f"{name}({items})" if name else items
    if isinstance(value, list):
        return f"[{', '.join(map(inner, value))}]"
    if kind in (tuple, torch.Size):
        return f"({', '.join(map(inner, value))}{',' if len(value) == 1 else ''})"
    if kind.__module__ == "torch.return_types":
        return f"torch.return_types.{kind.__name__}({inner(list(value))})"
    if name and hasattr(kind, "_make"):
        return f"{name}._make({inner(list(value))})"
    raise Declined(f"it cannot write code that makes the model's {kind.__name__}")


def tensor_paths(module: nn.Module, path: str = "self") -> Iterator[tuple[str, torch.Tensor]]:
    """Code for each parameter, buffer and tensor attribute of a module and of those inside it."""

    def attribute(name: str) -> str:
        return f"{path}.{name}" if name.isidentifier() and not keyword.iskeyword(name) else f"getattr({path}, {name!r})"

    for name, value in (vars(module) | module._buffers | module._parameters).items():
        if isinstance(value, torch.Tensor):
            yield attribute(name), value
    for name, child in module.named_children():
        yield from tensor_paths(child, f"{path}._modules[{name!r}]" if name.isdigit() else attribute(name))
