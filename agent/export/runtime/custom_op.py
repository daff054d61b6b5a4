"""The operator through which graphs call forward kernels. It is opaque to a compiler, and free in a CUDA graph."""

import itertools
from functools import cache
from typing import Any

import torch

from agent.export.runtime.launchers import LAUNCHERS, Launcher, Tensors, dense_strides
from agent.graph.blocks import Block


def operand_names(block: Block) -> list[int | str]:
    """The inputs and weights that the block uses, in the order in which the operator takes them."""
    return [name for name in block.pattern.leaves.values() if name in block.pattern.used]


def call_operator(launcher: Launcher, operands: dict[int | str, Any], shapes: list[list[Any]], frozen: bool) -> Any:
    updated, sizes = launcher.block.pattern.updated, list(itertools.chain(*shapes))
    tensors = [operands[name] for name in operand_names(launcher.block) if name not in updated]
    if not updated:
        return _OPERATOR(launcher.key, tensors, sizes, frozen)
    results = _updating(len(shapes))(launcher.key, tensors, [operands[number] for number in updated], sizes, frozen)
    return results if len(shapes) > 1 else [results]


@cache
def _updating(outputs: int) -> Any:
    """Compilers accept an operator that writes to its arguments only if it has a fixed number of results."""

    def run(key: str, tensors: Tensors, updated: Tensors, sizes: list[int], frozen: bool) -> Any:
        block, read, written = LAUNCHERS[key].block, iter(tensors), iter(updated)
        tensors = [next(written if name in block.pattern.updated else read) for name in operand_names(block)]
        torch.autograd.graph.increment_version(updated)
        return as_declared(_run(key, tensors, sizes, frozen))

    def fake(key: str, tensors: Tensors, updated: Tensors, sizes: list[Any], frozen: bool) -> Any:
        return as_declared(_fake(key, updated, sizes, frozen))

    def as_declared(results: Tensors) -> Any:
        return tuple(results) if outputs > 1 else results[0]

    arguments = "str key, Tensor[] tensors, Tensor(a!)[] updated, SymInt[] sizes, bool frozen"
    return define_operator(f"update{outputs}({arguments}) -> ({', '.join(['Tensor'] * outputs)})", run, fake)


def _run(key: str, tensors: Tensors, sizes: list[int], frozen: bool) -> Tensors:
    launcher = LAUNCHERS[key]
    given = dict(zip(operand_names(launcher.block), tensors, strict=True))
    inputs = [
        given[number] if number in given else torch.zeros(layout.shape, dtype=layout.dtype, device=launcher.device)
        for number, layout in enumerate(launcher.kernel.signature.layouts)
    ]
    return launcher(inputs, {name: weight for name, weight in given.items() if isinstance(name, str)}, frozen)


def _fake(key: str, tensors: Tensors, sizes: list[Any], frozen: bool) -> Tensors:
    pattern, remaining = LAUNCHERS[key].block.pattern, iter(sizes)
    shapes = [list(itertools.islice(remaining, len(order))) for order in pattern.output_orders]
    return [
        tensors[0].new_empty_strided(shape, dense_strides(shape, order), dtype=dtype)
        for shape, order, dtype in zip(shapes, pattern.output_orders, pattern.output_types, strict=True)
    ]


# One process may import several exported files, and fusewright too.
_NAMESPACE = next(name for n in itertools.count() if not hasattr(getattr(torch.ops, name := f"fused{n}"), "run"))
_LIBRARY = torch.library.Library(_NAMESPACE, "FRAGMENT")


def define_operator(schema: str, run: Any, fake: Any = None, *tags: torch.Tag) -> Any:
    """With a `fake` it is opaque, also to autograd. Without one, compilers and autograd see what `run` calls."""
    name = _LIBRARY.define(schema, tags=[torch.Tag.needs_exact_strides, *tags])
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd" if fake else "CompositeImplicitAutograd")
    if fake:
        _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
        torch.library.register_fake(f"{_NAMESPACE}::{name}", fake, lib=_LIBRARY)
    return getattr(getattr(torch.ops, _NAMESPACE), name).default


_OPERATOR = define_operator("run(str key, Tensor[] tensors, SymInt[] sizes, bool frozen) -> Tensor[]", _run, _fake)
