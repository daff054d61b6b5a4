"""The stored solutions that may serve a graph: the bundled ones, and a workspace's if it is named."""

import itertools
import logging
import math
from collections.abc import Container, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import fx

from agent.export.kernels import kernel_of
from agent.export.runtime.kernels import Kernel
from agent.export.runtime.splicing import devices_in, graphs_in
from agent.export.runtime.step_matching import StepBlock, StepMatcher
from agent.graph.blocks import Block
from agent.graph.capture import tensors_in
from agent.graph.constants import Family
from agent.graph.dataflow import example_of
from agent.graph.matching import Matcher
from agent.graph.signatures import weight_shapes
from agent.graph.terms import NoCanonicalForm, hint
from agent.store import bundled
from agent.store.outcomes import outcomes
from agent.store.solutions import Solution, Solutions
from evaluator import Problem, Verdict
from evaluator.device.policy import HALF_TYPES

logger = logging.getLogger("fusewright")

_COMPILED = ("compile", "max-autotune")
_MUCH_LESS_MEMORY = 0.75
_kernels: dict[tuple[Path, str], Kernel] = {}


def kernels_for(graph: fx.GraphModule, workspace: Path | None, frozen: bool) -> list[tuple[Kernel, str]]:
    """Those whose weights the graph could supply, best first, each with the reason if it must not be used."""
    counts = set(_element_counts(graph))
    found = []
    passes = {False, any(tensor.requires_grad for tensor in _tensors_of(graph))}
    for solution in sorted(solutions_for(graph, workspace, passes), key=lambda each: -_gain(each, frozen)):
        try:
            if _weight_counts(solution.problem().source) <= counts:
                key = solution.folder, solution.record.date.isoformat()
                solution.source()  # raises if it has been edited since
                _kernels[key] = _kernels.get(key) or kernel_of(solution)
                found.append((_kernels[key], _objection(solution, frozen)))
        except Exception as error:  # one bad solution must not fail the user's compile
            logger.warning("%s is left out: %s", solution.folder, error)
    return found


@dataclass(frozen=True)
class Occurrence:
    """A stored solution's problem in a graph, at one set of constants."""

    solution: Solution
    overrides: dict[str, Any]  # on top of the solution's own; they include the axes' values here
    places: list[frozenset[fx.Node]]
    sizes: dict[str, Any]  # each axis at the first place: an int, or the graph's SymInt


class _StepFamily(Family):
    def _block_at(self, overrides: dict[str, Any], with_axes: bool = False) -> Block:
        block = super()._block_at(overrides, with_axes)
        return StepBlock(block.signature, block.device)


def occurrences(graph: fx.GraphModule, workspace: Path | None, backward: bool = False) -> list[Occurrence]:
    """The solutions that were verified for a place's constants come first, and then the faster ones."""
    found: list[Occurrence] = []
    solutions = sorted(solutions_for(graph, workspace, [backward]), key=lambda each: -_gain(each, frozen=True))
    matcher = (StepMatcher if backward else Matcher)(graph, may_fix_sizes=False)
    family_of = _StepFamily if backward else Family
    for solution, device in itertools.product(solutions, devices_in(graph)):
        contest = solution.record.contest
        if (solution.record.machine.device == "cpu") == (device.type == "cpu"):
            try:
                family = family_of(
                    solution.problem(), HALF_TYPES.get(contest.precision), contest.mode != "eval", device
                )
                for overrides, matches in family.find(matcher):
                    found.append(Occurrence(solution, overrides, [match.nodes for match in matches], matches[0].axes))
            except Exception as error:
                logger.warning("%s is left out: %s", solution.folder, error)
    return sorted(found, key=lambda each: len(each.overrides))


def solutions_for(graph: fx.GraphModule, workspace: Path | None, passes: Container[bool] = (False,)) -> list[Solution]:
    """Those that were judged strictly, for a kind of device and a type that the graph has. `passes` has the values
    that their `backward` may have."""
    tensors = _tensors_of(graph)
    on_gpu, types = {tensor.is_cuda for tensor in tensors}, {tensor.dtype for tensor in tensors}

    def may_serve(solution: Solution) -> bool:
        contest = solution.record.contest
        has_type = contest.precision == "native" or HALF_TYPES.get(contest.precision, torch.float32) in types
        return (
            contest.protocol == "strict"
            and contest.backward in passes
            and (solution.record.machine.device != "cpu") in on_gpu
            and has_type
        )

    return list(filter(may_serve, Solutions(workspace or bundled.SOLUTIONS.parent).all()))


def _gain(solution: Solution, frozen: bool) -> float:
    """Over the best compiled baseline, or 0 without one. Unless frozen, deriving from the weights counts."""
    verdict = solution.record.verdict

    # A time that is the host's launching says nothing of a network, whose launches overlap or are in a CUDA graph.
    assert verdict.timing
    theirs = [each.device_ms or each.median_ms for name, each in verdict.baselines.items() if name in _COMPILED]
    ours = max(verdict.timing.device_ms or verdict.timing.median_ms, 0 if frozen else verdict.unfrozen_ms or 0)
    return min(theirs, default=0) / ours


def _objection(solution: Solution, frozen: bool) -> str:
    verdict = solution.record.verdict
    if verdict.flags:
        return f"the kernel changes settings that the whole process shares: {', '.join(verdict.flags)}"
    if verdict.sizes and not verdict.sizes[0].own_kernels and verdict.backend != "torch":
        return "the solution's own kernels did not run when it was judged"
    if not (gain := _gain(solution, frozen)):
        return "the kernel was not timed against torch.compile"
    compared = [outcome for name, outcome in outcomes(verdict).items() if name in _COMPILED]
    if solution.record.contest.backward and "loss" not in compared and _saves_memory(verdict):
        return ""
    if "tie" in compared and not verdict.launch_bound:
        return "the kernel ties with torch.compile"
    if gain <= 1:
        cure = ", unless the weights are frozen" if _gain(solution, frozen=True) > 1 else ""
        return f"the kernel is not faster than torch.compile ({gain:.2f}x){cure}"
    return ""


def _saves_memory(verdict: Verdict) -> bool:
    """Memory limits training, so there a kernel that needs much less of it need not be faster."""
    ours = verdict.timing and verdict.timing.peak_memory_bytes
    theirs = [each.peak_memory_bytes or 0 for name, each in verdict.baselines.items() if name in _COMPILED]
    return bool(ours and ours <= _MUCH_LESS_MEMORY * min(theirs))


def _tensors_of(graph: fx.GraphModule) -> list[torch.Tensor]:
    return [tensor for each in graphs_in(graph) for node in each.graph.nodes for tensor in tensors_in(example_of(node))]


def _element_counts(graph: fx.GraphModule) -> Iterator[int]:
    for tensor in _tensors_of(graph):
        with suppress(NoCanonicalForm):
            yield math.prod(map(hint, tensor.shape))


@lru_cache(maxsize=1024)
def _weight_counts(source: str) -> frozenset[int]:
    """Of the matrices and filters. Smaller weights say little, and some, such as counters, never reach a graph."""
    shapes = weight_shapes(Problem(name="problem", text=source)).values()
    return frozenset(math.prod(shape) for shape in shapes if len(shape) > 1)
