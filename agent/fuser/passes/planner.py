"""Decides which values reach memory, and which kernel or library call puts each one there.

A value is computed when something needs it in memory. Everything between such values is inlined into a kernel.
"""

import itertools
from dataclasses import dataclass, field, replace

import torch

from agent.fuser.codegen import library
from agent.fuser.codegen.conv import MOST_CHANNELS_IN_TILE, Chain, ConvKernel
from agent.fuser.codegen.cpp_rows import CppRows
from agent.fuser.codegen.kernel import Buffer, Kernel, inlined, is_stencil, stem_of, summand
from agent.fuser.codegen.pack import PackKernel
from agent.fuser.codegen.rows import domain_of, write_rows
from agent.fuser.codegen.triton_rows import TritonRows
from agent.fuser.ir.geometry import axes_of, can_fuse_pool
from agent.fuser.ir.graph import VIEWS, Graph, Node, Shape, in_order, make, reduce
from agent.fuser.passes import split_reductions


@dataclass(frozen=True)
class Strategy:
    language: str
    fuse_convolutions: bool = False
    recompute: bool = False  # after a norm's statistics, convolve again instead of storing the result and reading it


@dataclass(frozen=True)
class Call:
    """A line of PyTorch."""

    code: str
    reads: list[Buffer]
    result: Buffer | None
    always: bool = False  # even if its result is not needed


Step = Call | Kernel


@dataclass
class Plan:
    steps: list[Step] = field(default_factory=list)
    derive: list[Step] = field(default_factory=list)  # on weights alone, so cached between calls
    weights: list[Buffer] = field(default_factory=list)
    outputs: list[Buffer] = field(default_factory=list)

    @property
    def kernels(self) -> list[Kernel]:
        return [step for step in self.steps if isinstance(step, Kernel)]


class Planner:
    def __init__(self, graph: Graph, strategy: Strategy) -> None:
        self._graph, self._strategy, self._users = graph, strategy, graph.users()
        self._rows = TritonRows if strategy.language == "triton" else CppRows
        self._plan = Plan()
        self._buffers: dict[Node, Buffer] = {}
        self._contiguous: dict[Buffer, Buffer] = {}
        self._offers: dict[Node, Kernel] = {}
        self._replaced: dict[Node, Node] = {}
        self._chains: dict[Node, Chain] = {}  # a convolution itself and the nodes that its kernel can go on to compute
        self._packs: dict[tuple[object, ...], PackKernel] = {}
        self._reductions = [node for node in self._users if node.is_reduction]
        self._numbers = itertools.count()

    def plan(self) -> Plan:
        updates = [node for node in self._graph.effects if node.op == "update"]
        for node in self._graph.nodes:
            if not node.constant and node not in updates:
                self._visit(node)
        for node in self._graph.outputs:
            shared = node.constant or node.base.op == "input"  # the caller may write to what it gets
            buffer = self.buffer(node)
            self._plan.outputs.append(self._call("{0}.clone()", [buffer], node, self._plan.steps) if shared else buffer)
        operands = [[self.buffer(arg) for arg in node.args] for node in updates]
        self._plan.steps += [
            Call(node.detail, reads, None, always=True) for node, reads in zip(updates, operands, strict=True)
        ]
        return self._plan

    def is_ready(self, node: Node) -> bool:
        return node in self._buffers or node in self._offers or node.constant or node.op == "input"

    def resolve(self, node: Node) -> Node:
        return self._replaced.get(node, node)

    def allocate(self, stem: str, shape: Shape, dtype: torch.dtype) -> Buffer:
        return Buffer(f"{stem}_{next(self._numbers)}", shape, dtype)

    def contiguous(self, node: Node) -> Buffer:
        buffer = self.buffer(node)
        if not buffer.contiguous and buffer not in self._contiguous:
            copy = self._contiguous[buffer] = replace(
                self.allocate(stem_of(node), node.shape, node.dtype), view_of=buffer
            )
            steps = self._plan.derive if node.constant and node.op != "weight" else self._plan.steps
            # Inputs and weights come first, so that a value added to an earlier kernel can read them.
            steps.insert(0 if node.op in ("input", "weight") else len(steps), Call("{0}.contiguous()", [buffer], copy))
        return self._contiguous.get(buffer, buffer)

    def buffer(self, node: Node) -> Buffer:
        node = self.resolve(node)
        if node not in self._buffers:
            self._buffers[node] = self._materialise(node)
        return self._buffers[node]

    def _visit(self, node: Node) -> None:
        """In the graph's order: extend or end the chains that reach this node, and run it if the library must."""
        if node in self._replaced or self._extend_chain(node):
            return
        if node.is_reduction and self._reduce_in_chain(node):
            return
        for arg in node.args:
            if self._chain(arg):
                self.buffer(arg)
        if node.op == "conv" and self._can_fuse(node):
            self._chains[node] = Chain(node)
        elif node.is_reduction and not self.is_ready(node):
            self._replace(split_reductions.in_stages(node, self._reductions, self._strategy.language))
        elif node.op in ("call", "random") or (node.op == "cumsum" and not self._rows.can_scan(domain_of(node))):
            self.buffer(node)

    def _chain(self, node: Node) -> Chain | None:
        """The chain of a node, unless every path back to its convolution now passes through memory."""
        if node not in self._chains or self.is_ready(node) or node in self._replaced:
            return None
        chain = self._chains[node]
        return chain if node is chain.conv or any(map(self._chain, node.args)) else None

    def _extend_chain(self, node: Node) -> bool:
        chains = [chain for arg in node.args if (chain := self._chain(arg))]
        if not chains:
            return False
        chain = replace(chains[0], mixes_channels=any(each.mixes_channels for each in chains))
        batch, channels = chain.conv.shape[:2]
        for arg in node.args:  # a kernel has one convolution, so any other chain ends here
            if (other := self._chain(arg)) and (other.conv, other.pool) != (chain.conv, chain.pool):
                self.buffer(arg)
        if node.is_pointwise and node.shape in ((batch, channels, *chain.space), (batch, 1, *chain.space)):
            self._chains[node] = chain
        elif node.is_reduction and node.detail == (1,) and channels <= MOST_CHANNELS_IN_TILE:
            self._chains[node] = replace(chain, mixes_channels=True)
        elif node.op in ("max_pool", "avg_pool") and chain.pool is None and can_fuse_pool(chain.conv, node):
            self._chains[node] = replace(chain, pool=node)
        return node in self._chains

    def _reduce_in_chain(self, node: Node) -> bool:
        """A reduction over all of space leaves partial results, which a small kernel finishes."""
        (x,) = node.args
        space = {dim for dim in range(2, len(x.shape)) if x.shape[dim] > 1}
        if not (chain := self._chain(x)) or not space or not space <= set(node.detail):
            return False
        mean, variance = reduce("mean", x, node.detail), reduce("var", x, node.detail)
        moments = node in (mean, variance) and variance in self._reductions
        kernel = self._conv_kernel(chain)
        if not self._strategy.recompute and not set(self._users[x]) <= ({mean, variance} if moments else {node}):
            kernel.store(x)
        partials = [self._adopt(buffer) for buffer in kernel.store_partials(x, "var" if moments else node.op)]
        self._add(kernel)
        self._replace(
            split_reductions.finish_moments(mean, variance, *partials)
            if moments
            else split_reductions.finish(node, *partials)
        )
        return True

    def _replace(self, replacements: dict[Node, Node]) -> None:
        self._replaced |= replacements
        self._reductions += [node for node in in_order(replacements.values()) if node.is_reduction]
        self._reductions = [node for node in dict.fromkeys(self._reductions) if node not in self._replaced]

    def _can_fuse(self, conv: Node) -> bool:
        per_sample = max(conv.numel, conv.args[0].numel * 8) // conv.shape[0]
        fills_tile = conv.shape[1] > 1 and any(axis.columns > axis.folded for axis in axes_of(conv, None))
        plain = conv.detail.groups == 1 and conv.args[1].constant
        return self._strategy.fuse_convolutions and plain and fills_tile and per_sample < 2**30

    def _conv_kernel(self, chain: Chain) -> ConvKernel:
        axes = axes_of(chain.conv, chain.pool)
        # With and without a pool that drops the last outputs, one packed copy serves.
        pairs = zip(axes, axes_of(chain.conv, None), strict=True)
        key = (
            chain.conv.args[0],
            tuple(a.border for a in axes),
            tuple(max(a.packed_size, b.packed_size) for a, b in pairs),
        )
        if key not in self._packs:
            self._packs[key] = PackKernel(self, *key)
            self._add(self._packs[key])
        return ConvKernel(self, chain, self._packs[key])

    def _materialise(self, node: Node) -> Buffer:
        if node.op in ("input", "weight"):
            buffer = Buffer(node.detail, node.shape, node.dtype, contiguous=False, scratch=False)
            self._plan.weights += [buffer] * (node.op == "weight")
            return buffer
        if finished := self._follows_from(node):
            return finished.store_per_row(node)
        if chain := self._chain(node):
            kernel: Kernel = (conv := self._conv_kernel(chain))
            conv.store(node)
        elif self._stays_in_library(node):
            return self._library_call(node)
        elif dependent := self._dependent_reduction(node):
            self._reductions.remove(dependent)
            self.buffer(dependent)
            return self.buffer(node)
        else:
            kernel = write_rows(self._rows, self, node, shortest_row=128 if self._rows is TritonRows else 8)
        self._add(kernel)
        return kernel.results[node]

    def _follows_from(self, node: Node) -> Kernel | None:
        """An earlier kernel that can work a node out from its rows' reductions and from weights, saving a launch."""
        kernels, pending = set(), [node]
        while pending:
            current = self.resolve(pending.pop())
            if current in self._offers and current.numel == node.numel:
                kernels.add(self._offers[current])
            elif current.base.op in ("scalar", "weight"):
                continue
            elif (
                current.numel == node.numel
                and not self.is_ready(current)
                and (current.is_pointwise or current.op == "reshape")
            ):
                pending += current.args
            else:
                return None
        return kernels.pop() if len(kernels) == 1 and node.op != "reshape" else None

    def _dependent_reduction(self, node: Node) -> Node | None:
        """A reduction over the same rows that works this one out on its way, as a variance does its mean."""
        if not node.is_reduction:
            return None
        alike = (other for other in self._reductions if domain_of(other) == domain_of(node) and other is not node)
        return next(
            (other for other in alike if not self.is_ready(other) and node in inlined(summand(other), self)), None
        )

    def _stays_in_library(self, node: Node) -> bool:
        if node.constant or node.op in ("call", "random", "linear", *VIEWS):
            return True
        if node.op == "cumsum":
            return not self._rows.can_scan(domain_of(node))
        if library.is_biased_gemm(node):
            return not self.is_ready(node.args[0]) and len(self._users.get(node.args[0], ())) == 1
        return node.op == "conv" and not is_stencil(node)

    def _library_call(self, node: Node) -> Buffer:
        code, operands = library.to_torch(node)
        reads = [self.buffer(operand) for operand in operands]
        result = self._call(code, reads, node, self._plan.derive if node.constant else self._plan.steps)
        result.scratch = not node.constant
        if node.op in VIEWS:
            result.view_of = reads[0]
        elif node.op in ("call", "random"):  # it may return a view of any argument
            for buffer in (result, *reads):
                buffer.root.scratch = False
        return result

    def _call(self, code: str, reads: list[Buffer], like: Node, steps: list[Step]) -> Buffer:
        result = replace(self.allocate(stem_of(like), like.shape, like.dtype), contiguous=False)
        steps.append(Call(code, reads, result, always=like.op == "random"))
        return result

    def _adopt(self, buffer: Buffer) -> Node:
        node = make("input", (), buffer.shape, buffer.dtype, buffer.name)
        self._buffers[node] = buffer
        return node

    def _add(self, kernel: Kernel) -> None:
        kernel.name = f"{kernel.kind}_kernel_{len(self._plan.kernels)}"
        self._plan.steps.append(kernel)
        self._buffers |= kernel.results
        self._offers |= dict.fromkeys(kernel.reduced, kernel)
