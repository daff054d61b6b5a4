"""Copies and restores the state of a model and its inputs, wherever it lies: in buffers, caches or closures."""

import copy
import copyreg
import random
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn

from agent.graph.observation import clone_with_strides

Change = Callable[[torch.Tensor], torch.Tensor]
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
_COPIED_WHOLE = (np.ndarray, torch.jit.ScriptModule, *_GENERATORS)


class Function(nn.Module):
    """A plain function or a method, as a module."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function
        self.eval()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def walk(root: Any) -> Iterator[Any]:
    """The root and all that it holds, in a fixed order. Hooks, loggers and the like are given but not entered."""
    seen, waiting = set(), [root]
    while waiting:
        yield (value := waiting.pop())
        if id(value) not in seen:
            seen.add(id(value))
            waiting += reversed(_held_by(value) or [])


def tensors_in(root: Any) -> list[torch.Tensor]:
    return [value for value in walk(root) if isinstance(value, torch.Tensor)]


def duplicate(root: Any, tensor: Change) -> Any:
    """A deep copy whose tensors come from `tensor`. What `walk` does not enter, or can't be copied, is shared."""
    values, known = list(walk(root)), dict[int, Any]()
    for value in values:
        if isinstance(value, torch.Tensor):
            known[id(value)] = known[id(value)] if id(value) in known else tensor(value)
        elif isinstance(value, nn.Module):
            hooks = (hook for name, held in vars(value).items() if _is_hooks(name) for hook in held.values())
            known |= {id(hook): hook for hook in hooks if not _is_method_of_module(hook)}
        elif _held_by(value) is None and not isinstance(value, _COPIED_WHOLE) and not _is_method_of_module(value):
            known[id(value)] = value
    for value in reversed(values):
        if _attributes(value) and not isinstance(value, nn.Module):
            try:
                copy.deepcopy(value, known)
            except Exception:
                known[id(value)] = value
    return copy.deepcopy(root, known)


class Snapshot:
    """Puts objects back as they were, without replacing any, so that compiled code still knows them.

    Parameters are too large to copy for each snapshot. `pristine` has their values, by their ids.
    """

    def __init__(self, root: Any, pristine: Mapping[int, torch.Tensor]) -> None:
        values = list({id(value): value for value in walk(root)}.values())
        self._containers = [(value, _content(value)) for value in values if isinstance(value, dict | list | deque)]
        self._objects = [(value, held) for value in values if (held := _attributes(value)) is not None]
        tensors = (value for value in values if isinstance(value, torch.Tensor) and value.layout == torch.strided)
        self._tensors = [(t, clone_with_strides(t)) for t in tensors if not isinstance(t, nn.Parameter)]
        self._tensors += [(value, pristine[id(value)]) for value in values if id(value) in pristine]

    def restore(self) -> bool:
        """Returns whether anything had changed."""
        containers = [(value, then) for value, then in self._containers if not _is_same(_content(value), then)]
        objects = [(value, then) for value, then in self._objects if not _is_same(_attributes(value) or {}, then)]
        tensors = [(now, then) for now, then in self._tensors if not _has_same_values(now, then)]
        for container, content in containers:
            container.clear()
            if isinstance(container, dict):
                container.update(content)
            else:
                container.extend(content.values())
        for value, attributes in objects:
            for name in (_attributes(value) or {}).keys() - attributes.keys():
                object.__delattr__(value, name)
            for name, attribute in attributes.items():
                object.__setattr__(value, name, attribute)
        for now, then in tensors:
            if now.shape == then.shape:
                now.copy_(then)
            else:
                now.data = then.clone()
        return bool(containers or objects or tensors)


def _has_same_values(now: torch.Tensor, then: torch.Tensor) -> bool:
    if torch.equal(now, then):
        return True
    return now.shape == then.shape and bool(((now == then) | (now.isnan() & then.isnan())).all())


def _content(container: Any) -> dict[Any, Any]:
    return dict(container.items() if isinstance(container, dict) else enumerate(container))


def _is_same(now: dict[Any, Any], then: dict[Any, Any]) -> bool:
    return now.keys() == then.keys() and all(now[key] is then[key] for key in now)


def _is_hooks(name: str) -> bool:
    return name.startswith("_") and name.endswith("_hooks")


def _is_method_of_module(value: Any) -> bool:
    return isinstance(value, MethodType) and isinstance(value.__self__, nn.Module)


def _attributes(value: Any) -> dict[str, Any] | None:
    """None for anything but a module or a plain object of the user's or of a library's, such as a cache."""
    kind = type(value)
    in_standard_library = kind.__module__.partition(".")[0] in sys.stdlib_module_names
    is_standard = in_standard_library and not isinstance(value, SimpleNamespace | nn.Module)
    if is_standard or isinstance(value, (torch.Tensor, type, ModuleType, dict, list, tuple, *_COPIED_WHOLE)):
        return None
    slots = {name: getattr(value, name) for name in copyreg._slotnames(kind) if hasattr(value, name)}  # type: ignore[attr-defined]
    if (callable(value) and not isinstance(value, nn.Module)) or not (slots or hasattr(value, "__dict__")):
        return None
    return getattr(value, "__dict__", {}) | slots


def _held_by(value: Any) -> list[Any] | None:
    if isinstance(value, dict):
        return list(value.values())
    if isinstance(value, list | tuple | set | deque):
        return list(value)
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    if (attributes := _attributes(value)) is None:
        return None
    held = [attribute for name, attribute in sorted(attributes.items()) if not _is_hooks(name)]
    return held + _reached_by(value.function, set()) if isinstance(value, Function) else held


def _reached_by(function: Any, seen: set[int]) -> list[Any]:
    """What a function finds in its closure, its defaults and its globals, also through the functions beside it."""
    if isinstance(function, MethodType):
        return [function.__self__]
    if not isinstance(function, FunctionType) or id(function) in seen:
        return []
    seen.add(id(function))
    found = [function.__globals__[name] for name in _names_in(function.__code__) if name in function.__globals__]
    found += function.__defaults__ or ()
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # not assigned yet
            found.append(cell.cell_contents)
    beside = (each for each in found if getattr(each, "__globals__", None) is function.__globals__)
    return found + [value for each in beside for value in _reached_by(each, seen)]


def _names_in(code: CodeType) -> list[str]:
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return [*code.co_names, *(name for each in inner for name in _names_in(each))]
