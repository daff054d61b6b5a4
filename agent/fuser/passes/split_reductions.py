"""Split reductions: parts in parallel, then the partial results."""

import math
from collections.abc import Container

from agent.fuser.ir.geometry import domain_of
from agent.fuser.ir.graph import Node, pointwise, pooled_moments, reduce, reshape
from agent.fuser.passes.rows import fits_in_registers

_SHORTEST_PART = 32


def in_stages(node: Node, wanted_reductions: Container[Node], language: str) -> dict[Node, Node]:
    """Replacements for a reduction whose rows are too few to keep the device busy, or too long to read only once."""
    (x,), domain = node.args, domain_of(node)
    mean, variance = reduce("mean", x, node.detail), reduce("var", x, node.detail)
    moments = node in (mean, variance) and variance in wanted_reductions
    if language == "triton":
        wanted = not fits_in_registers(domain, language) and (moments or domain.height < 512 * min(32, domain.lanes))
    else:
        wanted = domain.height < 16 and domain.width > 2**16
    adjacent = math.prod(x.shape[node.detail[0] : node.detail[-1] + 1]) == domain.width
    if not wanted or not adjacent:
        return {}
    width, longest = domain.width, 256 if domain.lanes > 1 else 8192
    part = next(size for size in range(longest, 0, -1) if width % size == 0)
    if part < _SHORTEST_PART:
        return {}
    parts = reshape(x, (-1, width // part, part, domain.lanes))
    if not moments:
        return {node: reshape(reduce(node.op, reduce(node.op, parts, [2]), [1]), node.shape)}
    pooled = pooled_moments(reduce("mean", parts, [2]), reduce("var", parts, [2]), [1])
    return {old: reshape(new, node.shape) for old, new in zip((mean, variance), pooled, strict=True)}


def finish(node: Node, partials: Node) -> dict[Node, Node]:
    """`partials` is [batch, channels, parts], from a convolution's kernel. For a mean, it holds sums."""
    total = reduce("sum" if node.op == "mean" else node.op, partials, _partial_dims(node))
    return {node: reshape(total / _count(node) if node.op == "mean" else total, node.shape)}


def finish_moments(mean: Node, variance: Node, counts: Node, means: Node, squares: Node) -> dict[Node, Node]:
    dims = _partial_dims(mean)
    overall = reduce("sum", counts / _count(mean) * means, dims)
    spread = reduce("sum", (squares + counts * pointwise("square", means - overall)) / _count(mean), dims)
    return {mean: reshape(overall, mean.shape), variance: reshape(spread, mean.shape)}


def _partial_dims(node: Node) -> list[int]:
    return [dim for dim in node.detail if dim < 2] + [2]


def _count(node: Node) -> int:
    return node.args[0].numel // node.numel
