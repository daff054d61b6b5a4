"""Finds the stored and bundled solutions' problems in a captured graph, and fits each to the examples' sizes."""

import re
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import fx

from agent.graph.observation import Captured
from agent.graph.printing.problem import judged_with, problem_name
from agent.graph.printing.sizes import expression_of
from agent.graph.regions import Place, trimmed
from agent.graph.regions_flow import Flow
from agent.model.library import Occurrence, occurrences
from agent.store.solutions import Solution
from evaluator import Problem
from evaluator.settings import Mode, Precision
from evaluator.source.axes import as_overrides, axes_of
from evaluator.source.constants import value_of

_FP32 = ("default", "fp32", "tf32")


@dataclass(frozen=True)
class Stored:
    """A place that computes a solution's problem. At other constants, `problem` is a new one with those written in."""

    solution: Solution
    problem: Problem
    precision: Precision
    mode: Mode
    place: Place

    @property
    def is_exact(self) -> bool:
        return self.problem.digest == self.solution.record.contest.problem_sha256


def stored_in(graph: Captured, workspace: Path, fp32: Precision, backward: bool = False) -> list[Stored]:
    """No two overlap, unless they are for the same problem. Larger ones win, then those verified at these constants."""
    with _without_guards(graph):
        found = occurrences(graph.module, workspace, backward)
    flow, candidates = Flow(graph), []
    for occurrence in found:
        solution, places = occurrence.solution, [_place(flow, nodes) for nodes in occurrence.places]
        precision = fp32 if solution.record.contest.precision in _FP32 else solution.record.contest.precision
        problem, fitted = solution.problem(), _at_examples(occurrence, graph)
        mode = solution.record.contest.mode if backward else "eval"
        problem = problem if fitted.digest == problem.digest else as_region(fitted, precision, mode, backward)
        candidates += [Stored(solution, problem, precision, mode, place) for place in places if _is_sure(place)]

    owners: dict[fx.Node, str] = {}
    chosen = []
    for each in sorted(candidates, key=lambda each: (-len(each.place.nodes), not each.is_exact)):
        work = [node for node in each.place.nodes if not flow.is_view(node)]
        if all(owners.get(node, each.problem.digest) == each.problem.digest for node in work):
            owners |= dict.fromkeys(work, each.problem.digest)
            chosen.append(each)
    return chosen


def _without_guards(graph: Captured) -> Any:
    """Matching compares sizes, which would otherwise fix the graph's symbols at their present values."""
    values = (node.meta.get("example_value") for node in graph.module.graph.nodes)
    symbol = next((value for value in values if isinstance(value, torch.SymInt)), None)
    return nullcontext() if symbol is None else symbol.node.shape_env.suppress_guards()


def _place(flow: Flow, nodes: frozenset[fx.Node]) -> Place:
    live = (node for node in nodes if node in flow.base and node.op.startswith("call"))
    return Place(flow, trimmed(flow, sorted(live, key=flow.position.__getitem__)))


def _is_sure(place: Place) -> bool:
    """The matcher takes a varying size that was traced at 1 for a constant."""
    values = (node.meta["example_value"] for node in place.sources if place.flow.steps[node].dtype)
    symbols = (size.node for value in values for size in value.shape if isinstance(size, torch.SymInt))
    return bool(place.nodes) and all(symbol.hint != 1 or symbol.expr.is_number for symbol in symbols)


def as_region(problem: Problem, precision: Precision, mode: Mode, backward: bool) -> Problem:
    """Under a name of its own, so that `prompt` and `submit` need no --set."""
    step = f'JUDGED_WITH = {{"precision": "{precision}", "mode": "{mode}", "backward": True}}'
    line = step if backward else judged_with(precision)
    text, count = re.subn(r"(?m)^JUDGED_WITH = \{.*\}$", line, problem.source)
    text = text if count else f"{text}\n\n{line}\n"
    return Problem(name=problem_name(re.sub(r"_[0-9a-f]{6}$", "", problem.name), text), text=text)


def _at_examples(occurrence: Occurrence, graph: Captured) -> Problem:
    """Stated at the first example's sizes. An axis that does not cover all the examples gets their range."""
    symbols = {
        expression_of(node.meta["example_value"]): node
        for node in graph.module.graph.find_nodes(op="placeholder")
        if isinstance(node.meta.get("example_value"), torch.SymInt)
    }
    problem = occurrence.solution.problem().with_overrides(occurrence.overrides)
    for name, size in occurrence.sizes.items():
        calls = ({symbol: call.steps[node].number for symbol, node in symbols.items()} for call in graph.calls)
        series = [int(expression_of(size).subs(values)) for values in calls]
        if series[0] != value_of(problem.source, name):
            problem = problem.with_overrides({name: series[0]})
        low, high = axes_of(problem.source)[name]
        if min(series) < low or max(series) > high:
            problem = problem.with_overrides(as_overrides({name: (min(series), max(series))}))
    return problem
