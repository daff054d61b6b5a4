"""The operators through which graphs call a kernel's two passes. `step` ties them together for autograd."""

import itertools
from typing import Any

import torch

from agent.export.runtime.custom_op import define_operator
from agent.export.runtime.instances import in_order
from agent.export.runtime.launchers import Tensors, dense_strides
from agent.export.runtime.plans import PLANS, FixedPlan, Plan


def call_step(plan: Plan, operands: dict[int | str, Any], shapes: list[list[Any]]) -> Any:
    """On a graph's proxies. The graph itself writes the new running statistics, so the operators have no effects."""
    launcher = plan.launcher
    results = _STEP(plan.key, [operands[name] for name in launcher.names], list(itertools.chain(*shapes)))
    for number, name in enumerate(launcher.statistics, len(shapes)):
        operands[name].copy_(results[number])
    return results


def is_step(node: torch.fx.Node) -> bool:
    return node.target is _STEP


class _BothPasses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Plan, sizes: list[Any], *operands: torch.Tensor) -> tuple[torch.Tensor, ...]:
        forward, ctx.backward_operator = _FIXED if isinstance(plan, FixedPlan) else _TICKETED
        returned, count = forward(plan.key, list(operands), sizes), len(plan.launcher.result_orders)
        results = [each.detach() for each in returned[:count]]  # autograd forbids writing to a Function's views
        kept = [[*operands, *results][number] for number in plan.kept]
        ctx.save_for_backward(*kept, *returned[count:])
        ctx.mark_non_differentiable(*results[len(plan.launcher.block.pattern.outputs) :])
        ctx.plan, ctx.sizes = plan, [size for operand in operands for size in operand.shape]
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> Any:
        plan, orders = ctx.plan, ctx.plan.launcher.block.pattern.output_orders
        if torch.is_grad_enabled():
            raise RuntimeError(
                f"The kernel {plan.launcher.kernel.name} has no second derivative. For create_graph=True, call a model "
                "that is neither patched nor compiled."
            )
        dense = [_laid_out(each, order) for each, order in zip(upstream, orders, strict=False)]
        gradients = iter(ctx.backward_operator(plan.key, dense, list(ctx.saved_tensors), ctx.sizes))
        return None, None, *(next(gradients) if needed else None for needed in plan.needs)


def _laid_out(tensor: torch.Tensor, order: list[int]) -> torch.Tensor:
    """Here a compiler can fuse the copy into whatever makes the tensor."""
    return tensor.permute(order).contiguous().permute(sorted(range(len(order)), key=order.__getitem__))


def _step(key: str, operands: Tensors, sizes: list[Any]) -> Tensors:
    return list(_BothPasses.apply(PLANS[key], sizes, *operands))


def _forward_pass(key: str, operands: Tensors, sizes: list[int]) -> Tensors:
    with PLANS[key].launcher.running():
        return PLANS[key].forward(operands)


def _fake_forward_pass(key: str, operands: Tensors, sizes: list[Any]) -> Tensors:
    launcher, like = PLANS[key].launcher, operands[0]
    orders, types = launcher.block.pattern.output_orders, launcher.block.pattern.output_types
    outputs = map(_fake_dense, itertools.repeat(like), _shapes_from(sizes, orders), orders, types)
    statistics = (operands[launcher.names.index(name)] for name in launcher.statistics)
    return [*outputs, *(each.new_empty(each.numel()) for each in statistics), *PLANS[key].fake_extras(like)]


def _backward_pass(key: str, upstream: Tensors, saved: Tensors, sizes: list[int]) -> Tensors:
    launcher = PLANS[key].launcher
    with launcher.running():
        upstream = list(map(in_order, upstream, launcher.result_orders))
        return PLANS[key].backward(upstream, saved, _shapes_from(sizes, launcher.operand_orders))


def _fake_backward_pass(key: str, upstream: Tensors, saved: Tensors, sizes: list[Any]) -> Tensors:
    launcher = PLANS[key].launcher
    return [
        _fake_dense(upstream[0], shape, launcher.operand_orders[number], launcher.type_of(number))
        for number, shape in enumerate(_shapes_from(sizes, launcher.operand_orders))
        if PLANS[key].needs[number]
    ]


def _shapes_from(sizes: list[Any], orders: list[list[int]]) -> list[list[Any]]:
    remaining = iter(sizes)
    return [list(itertools.islice(remaining, len(order))) for order in orders]


def _fake_dense(like: torch.Tensor, shape: list[Any], order: list[int], dtype: torch.dtype) -> torch.Tensor:
    return like.new_empty_strided(shape, dense_strides(shape, order), dtype=dtype)


def _define_passes(prefix: str, *tags: torch.Tag) -> tuple[Any, Any]:
    forward = f"{prefix}forward(str key, Tensor[] operands, SymInt[] sizes) -> Tensor[]"
    backward = f"{prefix}backward(str key, Tensor[] upstream, Tensor[] saved, SymInt[] sizes) -> Tensor[]"
    return (
        define_operator(forward, _forward_pass, _fake_forward_pass, *tags),
        define_operator(backward, _backward_pass, _fake_backward_pass, *tags),
    )


_STEP = define_operator("step(str key, Tensor[] operands, SymInt[] sizes) -> Tensor[]", _step)
_FIXED, _TICKETED = _define_passes("fixed_"), _define_passes("ticketed_", torch.Tag.cudagraph_unsafe)
