"""Decides which values reach memory, and which kernel or library call puts each one there. The result is a Schedule.

Design note. Fusion is the default: a value gets a buffer only when something needs it in memory, and all that lies
between two such values is inlined into one kernel. These need memory:

- the graph's outputs, and the operands and results of library calls, such as GEMMs;
- an operand that is broadcast, and a reduction that runs along other rows than the kernel that uses it;
- a value that would cost too much to inline again. This keeps the source linear in the depth of the model.

The planner walks the graph once, in order. On the way it follows each convolution's epilogue: the pointwise operators,
one pool and the reductions over channels that can be applied to a tile of the implicit GEMM. A reduction over space
ends an epilogue with partial results, and is replaced by a small reduction of those. A long reduction with few rows is
split in the same way.

`buffer(node)` schedules a node. It picks the kind of kernel, and a builder inlines the node's inputs into that
kernel's body (inlining.py). The builder asks for the buffers that it must load, which schedules their producers first.
A finished kernel still offers its reductions: a later request for one adds a store to it instead of a launch.

Whatever depends on weights alone goes to a second list of steps, whose results are kept between calls.
"""

import itertools
from dataclasses import dataclass, replace

import torch

from agent.fuser.ir.geometry import ImplicitGemm, axes_of, can_fuse_pool, domain_of
from agent.fuser.ir.graph import CALLS, VIEWS, Graph, Node, Shape, call, in_order, make, reduce
from agent.fuser.ir.loops import Buffer
from agent.fuser.ir.schedule import Kernel, LibraryCall, PackKernel, Schedule, Step
from agent.fuser.passes import buffers, split_reductions
from agent.fuser.passes.implicit_gemm import MOST_CHANNELS_IN_TILE, ConvBuilder, PackBuilder
from agent.fuser.passes.inlining import KernelBuilder, inlined, stem_of, summand
from agent.fuser.passes.rows import RowBuilder, build_rows, fits_in_registers

_MOST_INLINED = 80  # operators behind one value
_MOST_READS_AGAIN = 3  # with more tensors than this behind a value, storing it moves less memory than recomputing it


@dataclass(frozen=True)
class Strategy:
    """The choices that tell one program for a graph from another."""

    language: str
    implicit_gemm_types: tuple[torch.dtype, ...] = ()  # the library does the convolutions of other types
    recompute: bool = False  # after a norm's statistics, convolve again instead of storing the result and reading it


def plan(graph: Graph, strategy: Strategy) -> Schedule:
    return _Planner(graph, strategy).schedule()


class _Planner:
    def __init__(self, graph: Graph, strategy: Strategy) -> None:
        self._graph, self._strategy, self._users = graph, strategy, graph.users()
        self._forward: list[Step] = []
        self._derive: list[Step] = []
        self._weights: list[Buffer] = []
        self._buffers: dict[Node, Buffer] = {}
        self._contiguous: dict[Buffer, Buffer] = {}
        self._offers: dict[Node, RowBuilder] = {}
        self._computed: set[Node] = set()  # inlined into some finished kernel
        self._replaced: dict[Node, Node] = {}
        self._epilogues: dict[Node, ImplicitGemm] = {}  # by each node that the GEMM's kernel can compute
        self._packs: dict[tuple[object, ...], PackKernel] = {}
        self._reductions = [node for node in self._users if node.is_reduction]
        self._numbers = itertools.count()

    def schedule(self) -> Schedule:
        for node in self._graph.nodes:
            if not node.constant and node.op != "update":
                self._visit(node)
        outputs = self._outputs()
        updates = self._updates()
        self._forward += updates
        for number, kernel in enumerate(step for step in self._forward if isinstance(step, Kernel)):
            kernel.name = f"{kernel.kind}_kernel_{number}"
        return buffers.finish(self._strategy.language, self._forward, self._derive, outputs, self._weights)

    def is_ready(self, node: Node) -> bool:
        return node in self._buffers or node in self._offers or node.constant or node.op == "input"

    def resolve(self, node: Node) -> Node:
        return self._replaced.get(node, node)

    def allocate(self, stem: str, shape: Shape, dtype: torch.dtype) -> Buffer:
        return Buffer(f"{stem}_{next(self._numbers)}", shape, dtype)

    def contiguous(self, node: Node) -> Buffer:
        buffer = self.buffer(node)
        if not buffer.contiguous and buffer not in self._contiguous:
            copy = replace(self.allocate(stem_of(node), node.shape, node.dtype), view_of=buffer)
            step = LibraryCall(call("{0}.contiguous()", node), reads=[buffer], writes=[copy])
            if node.op in ("input", "weight"):  # first, so that a store added to an earlier kernel can read them
                self._forward.insert(0, step)
            else:
                (self._derive if node.constant else self._forward).append(step)
            self._contiguous[buffer] = copy
        return self._contiguous.get(buffer, buffer)

    def buffer(self, node: Node) -> Buffer:
        node = self.resolve(node)
        if node not in self._buffers:
            self._buffers[node] = self._materialise(node)
        return self._buffers[node]

    def _outputs(self) -> list[Buffer]:
        """Outputs share memory with each other, and with inputs and weights, only where the model's own do."""
        owners: dict[Buffer, int] = {}
        outputs = []
        for node, memory in zip(self._graph.outputs, self._graph.output_memory, strict=True):
            buffer = self.buffer(node)
            as_it_is = memory is None or (buffer.root.scratch and owners.setdefault(buffer.root, memory) == memory)
            outputs.append(buffer if as_it_is else self._clone(node))
        return outputs

    def _updates(self) -> list[Step]:
        """These come last, when all that needs the old values has read them. One may overwrite another's operand."""
        updates = [node for node in self._graph.effects if node.op == "update"]
        targets = {self.buffer(node.args[0]) for node in updates}
        steps: list[Step] = []
        for node in updates:
            operands = [
                self._clone(arg) if self.buffer(arg).root in targets else self.buffer(arg) for arg in node.args[1:]
            ]
            steps.append(LibraryCall(node, reads=[self.buffer(node.args[0]), *operands]))
        return steps

    def _clone(self, node: Node) -> Buffer:
        return self._call(call("{0}.clone()", node), [self.buffer(node)], self._forward)

    def _visit(self, node: Node) -> None:
        """Extend or end the epilogues that reach this node, and schedule it now if no kernel can inline it."""
        if node in self._replaced:
            return
        self._store_costly_operands(node)
        if self._extend_epilogue(node) or (node.is_reduction and self._reduce_in_epilogue(node)):
            return
        for arg in node.args:
            if self._gemm_behind(arg):
                self.buffer(arg)
        if node.op == "conv" and self._suits_implicit_gemm(node):
            self._epilogues[node] = ImplicitGemm(node)
        elif node.is_reduction and not self.is_ready(node):
            self._replace(split_reductions.in_stages(node, self._reductions, self._strategy.language))
        elif node.op in CALLS or (node.op == "cumsum" and self._stays_in_library(node)):
            self.buffer(node)
        elif node.op in ("linear", "conv") and not node.is_stencil:  # the call waits, in case a bias follows
            self.buffer(node.args[0])

    def _store_costly_operands(self, node: Node) -> None:
        for arg in node.args:
            if self.is_ready(arg.base):
                continue
            recomputed = arg in self._computed and node not in self._computed and node.is_pointwise
            if (recomputed and self._full_reads(arg) > _MOST_READS_AGAIN) or self._work(arg) > _MOST_INLINED:
                self.buffer(arg.base)

    def _full_reads(self, node: Node) -> int:
        """The tensors of a node's size that a kernel must read to inline it."""
        operands = {arg.base for found in inlined(node, self) for arg in found.args}
        return sum(1 for arg in operands if arg.numel >= node.numel and self.is_ready(arg))

    def _work(self, node: Node) -> int:
        """The operators that inlining a node takes. Those behind a cat, slice or permute count once for each use."""
        seen: set[Node] = set()
        pending, again = [node], 0
        while pending:
            current = self.resolve(pending.pop())
            if current in seen or self.is_ready(current):
                continue
            seen.add(current)
            if current.op in ("cat", "slice", "permute"):
                again += sum(map(self._work, current.args))
            elif current.op not in ("linear", "conv") or current.is_stencil:
                pending += current.args
        return len(seen) + again

    def _gemm_behind(self, node: Node) -> ImplicitGemm | None:
        """The GEMM in whose epilogue a node lies, unless every path back to it now passes through memory."""
        if node not in self._epilogues:
            return None
        gemm, pending, seen = self._epilogues[node], [node], set()
        while pending:
            current = pending.pop()
            if current in seen or current not in self._epilogues or self.is_ready(current) or current in self._replaced:
                continue
            if current is gemm.conv:
                return gemm
            seen.add(current)
            pending += current.args
        return None

    def _extend_epilogue(self, node: Node) -> bool:
        gemms = [gemm for arg in node.args if (gemm := self._gemm_behind(arg))]
        if not gemms:
            return False
        gemm = replace(gemms[0], reduces_channels=any(each.reduces_channels for each in gemms))
        batch, channels = gemm.conv.shape[:2]
        for arg in node.args:  # a kernel has one mainloop, so any other epilogue ends here
            if (other := self._gemm_behind(arg)) and (other.conv, other.pool) != (gemm.conv, gemm.pool):
                self.buffer(arg)
        if node.is_pointwise and node.shape in ((batch, channels, *gemm.space), (batch, 1, *gemm.space)):
            self._epilogues[node] = gemm
        elif node.is_reduction and node.detail == (1,) and channels <= MOST_CHANNELS_IN_TILE:
            self._epilogues[node] = replace(gemm, reduces_channels=True)
        elif node.op in ("max_pool", "avg_pool") and gemm.pool is None and can_fuse_pool(gemm.conv, node):
            self._epilogues[node] = replace(gemm, pool=node)
        return node in self._epilogues

    def _reduce_in_epilogue(self, node: Node) -> bool:
        """A reduction over all of space leaves partial results, which a small kernel finishes."""
        (x,) = node.args
        space = {dim for dim in range(2, len(x.shape)) if x.shape[dim] > 1}
        if not (gemm := self._gemm_behind(x)) or not space or not space <= set(node.detail):
            return False
        mean, variance = reduce("mean", x, node.detail), reduce("var", x, node.detail)
        moments = node in (mean, variance) and variance in self._reductions
        builder = self._conv_builder(gemm)
        if not self._strategy.recompute and not set(self._users[x]) <= ({mean, variance} if moments else {node}):
            builder.store_result(x)
        partials = [self._adopt(buffer) for buffer in builder.store_partials(x, "var" if moments else node.op)]
        self._add(builder)
        if moments:
            self._replace(split_reductions.finish_moments(mean, variance, *partials))
        else:
            self._replace(split_reductions.finish(node, *partials))
        return True

    def _replace(self, replacements: dict[Node, Node]) -> None:
        self._replaced |= replacements
        self._reductions += [node for node in in_order(replacements.values()) if node.is_reduction]
        self._reductions = [node for node in dict.fromkeys(self._reductions) if node not in self._replaced]

    def _suits_implicit_gemm(self, conv: Node) -> bool:
        per_sample = max(conv.numel, conv.args[0].numel * 8) // conv.shape[0]
        fills_tile = conv.shape[1] > 1 and any(axis.columns > axis.folded for axis in axes_of(conv, None))
        plain = conv.detail.groups == 1 and conv.args[1].constant
        return conv.dtype in self._strategy.implicit_gemm_types and plain and fills_tile and per_sample < 2**30

    def _conv_builder(self, gemm: ImplicitGemm) -> ConvBuilder:
        # With and without a pool that drops the last outputs, one packed copy serves.
        pairs = zip(gemm.axes, axes_of(gemm.conv, None), strict=True)
        sizes = tuple(max(pooled.packed_size, plain.packed_size) for pooled, plain in pairs)
        key = (gemm.conv.args[0], tuple(axis.border for axis in gemm.axes), sizes)
        if key not in self._packs:
            self._add(pack := PackBuilder(self, *key))
            self._packs[key] = pack.kernel
        return ConvBuilder(self, gemm, self._packs[key])

    def _materialise(self, node: Node) -> Buffer:
        if node.op in ("input", "weight"):
            buffer = Buffer(node.detail, node.shape, node.dtype, contiguous=False, scratch=False)
            if node.op == "weight":
                self._weights.append(buffer)
            return buffer
        if finished := self._follows_from(node):
            return finished.store_per_row(node)
        if gemm := self._gemm_behind(node):
            conv = self._conv_builder(gemm)
            conv.store_result(node)
            self._add(conv)
            return conv.results[node]
        if self._stays_in_library(node):
            return self._library_call(node)
        if dependent := self._dependent_reduction(node):
            self._reductions.remove(dependent)
            self.buffer(dependent)
            return self.buffer(node)
        rows = build_rows(self, node, self._strategy.language)
        self._add(rows)
        self._offers |= dict.fromkeys(rows.reduced, rows)
        return rows.results[node]

    def _follows_from(self, node: Node) -> RowBuilder | None:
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
                pending += dict.fromkeys(current.args)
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
        if node.constant or node.op in ("linear", *CALLS, *VIEWS):
            return True
        if node.op == "cumsum":
            return not fits_in_registers(domain_of(node), self._strategy.language)
        if node.is_biased_gemm:
            return not self.is_ready(node.args[0]) and len(self._users.get(node.args[0], ())) == 1
        return node.op == "conv" and not node.is_stencil

    def _library_call(self, node: Node) -> Buffer:
        reads = [self.buffer(operand) for operand in node.library_operands]
        result = self._call(node, reads, self._derive if node.constant else self._forward)
        result.scratch = not node.constant
        if node.op in ("alias", *VIEWS):
            result.view_of = reads[0]
        if node.op in CALLS:  # its elements may overlap, so a kernel must not write to it
            for buffer in (result, *reads):
                buffer.root.writable = False
        return result

    def _call(self, node: Node, reads: list[Buffer], steps: list[Step]) -> Buffer:
        result = replace(self.allocate(stem_of(node), node.shape, node.dtype), contiguous=False)
        steps.append(LibraryCall(node, reads=reads, writes=[result]))
        return result

    def _adopt(self, buffer: Buffer) -> Node:
        node = make("input", (), buffer.shape, buffer.dtype, buffer.name)
        self._buffers[node] = buffer
        return node

    def _add(self, builder: KernelBuilder) -> None:
        self._forward.append(builder.kernel)
        self._buffers |= builder.results
        self._computed |= builder.computed
