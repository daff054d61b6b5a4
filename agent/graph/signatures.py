"""Works out a problem's signature: its inputs' types and layouts, and how their sizes follow its axes."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_map_only

from agent.graph.blocks import Dim, Layout, Signature, apart_from_caller, load_source, weights_of
from agent.graph.capture import tensors_in
from evaluator import Problem
from evaluator.source.axes import Axes

_SMALL_SIZE = 6  # large enough that few dimensions shrink to 1 inside a block


def signature_of(problem: Problem, axes: Axes, dtype: torch.dtype | None, training: bool) -> Signature:
    """It has no axes if their values can't be read off the inputs' sizes, or an input has gaps."""
    small = _small_sizes(axes)
    resized = problem.with_overrides(small)
    inputs = inputs_of(resized)
    dims = _dims(resized, small) if axes else [[Dim(size) for size in tensor.shape] for tensor in tensors_in(inputs)]
    if dims is None:
        return signature_of(problem, {}, dtype, training)
    each = iter(dims)

    def layout_of(tensor: torch.Tensor) -> Layout:
        own_type = dtype if dtype and tensor.is_floating_point() else tensor.dtype
        return Layout(own_type, tuple(tensor.shape), tuple(tensor.stride()), tuple(next(each)))

    signature = Signature(
        problem.name, resized.source, dtype, training, tree_map_only(torch.Tensor, layout_of, inputs), axes
    )
    if axes and not all(layout.is_dense for layout in signature.layouts):
        return signature_of(problem, {}, dtype, training)
    return signature


def inputs_of(problem: Problem) -> list[Any]:
    """Fake tensors, unless making them needs values."""
    with _apart():
        module = load_source(problem.source)
        try:
            with FakeTensorMode(allow_non_fake_inputs=True):
                return list(module.get_inputs())
        except Exception:
            return list(module.get_inputs())


def weight_shapes(problem: Problem) -> dict[str, tuple[int, ...]]:
    """Without allocating them, unless the constructor needs values."""
    with _apart():
        module = load_source(problem.source)
        try:
            with torch.device("meta"):
                model = module.Model(*module.get_init_inputs() or [])
        except Exception:
            model = module.Model(*module.get_init_inputs() or [])
    return {name: tuple(weight.shape) for name, weight in weights_of(model).items()}


@contextmanager
def _apart() -> Iterator[None]:
    with apart_from_caller(torch.device("cpu")), torch.device("cpu"):
        yield


def _small_sizes(axes: Axes) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for name, (low, high) in axes.items():
        free = (size for size in range(max(low, _SMALL_SIZE), high + 1) if size not in sizes.values())
        sizes[name] = next(free, high)
    return sizes


def _dims(problem: Problem, values: dict[str, int]) -> list[list[Dim]] | None:
    """Each axis is moved in turn to see what follows it, and then all at once to check the formulas."""

    def shapes(**changed: int) -> list[list[int]]:
        return [list(tensor.shape) for tensor in tensors_in(inputs_of(problem.with_overrides(changed)))]

    base, moved = shapes(), {name: shapes(**{name: value + 1}) for name, value in values.items()}

    def dim_at(tensor: int, dim: int) -> Dim:
        size = base[tensor][dim]
        steps = {name: step for name in values if (step := moved[name][tensor][dim] - size)}
        if not steps:
            return Dim(size)
        first, *others = steps
        scale = steps[first] // math.prod(values[name] for name in others)
        return Dim(size - scale * math.prod(values[name] for name in steps), scale, tuple(steps))

    dims = [[dim_at(tensor, dim) for dim in range(len(shape))] for tensor, shape in enumerate(base)]
    readable = {dim.axes[0] for each in dims for dim in each if len(dim.axes) == 1 and dim.scale}
    for factor in (2, 5):
        far = {name: factor * value + 1 for name, value in values.items()}
        if shapes(**far) != [[dim.at(far) for dim in each] for each in dims]:
            return None
    return dims if all(axis in readable for each in dims for dim in each for axis in dim.axes) else None
