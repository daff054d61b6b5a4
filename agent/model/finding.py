"""Finds a model's regions, prints each as a problem, and ranks them by the time that a kernel could recover."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import fx

from agent.graph.observation import Captured, clone_with_strides
from agent.graph.printing.problem import Printed, print_problem, samples_of
from agent.graph.printing.sizes import Sample, Unprintable
from agent.graph.regions import Place, divide
from agent.graph.regions_capture import capture, compile_anew
from agent.graph.regions_flow import Flow
from agent.model.costs import Costs, timed_calls
from agent.model.labels import Labels
from agent.model.state import tensors_in
from agent.model.stored import as_region, stored_in
from agent.model.subject import Subject, example_name, first_line
from agent.model.timings import holding
from agent.store.records import Contest
from agent.store.solutions import Solution
from evaluator import Problem, UsageError
from evaluator.settings import Mode, Precision

LEAST_SHARE = 0.01
Values = dict[fx.Node, torch.Tensor]


@dataclass(eq=False)
class Region:
    """One problem, and all the places where the model computes it. Without a problem, `reason` says why."""

    places: list[Place]
    problem: Problem | None = None
    precision: Precision = "default"
    mode: Mode = "eval"
    reason: str = ""
    stored: list[Solution] = field(default_factory=list)  # those of this problem, perhaps at other constants
    samples: list[Sample] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    share: float = 0  # of the model's time in eager mode
    recoverable_ms: float = 0
    contest: Contest | None = None  # these two are known once its search has begun
    run: str | None = None


class Finder:
    """`against_compile` says whether kernels must beat torch.compile, or only eager mode."""

    def __init__(self, subject: Subject, workspace: Path, against_compile: bool) -> None:
        self._device, self._workspace, self._against_compile = subject.device, workspace, against_compile
        self._fp32, self._costs = subject.fp32_settings.precision, Costs(subject.device)
        self._backward, model = subject.backward, subject.copy()
        self._labels = Labels(model)
        calls = [partial(subject.caller(model, n).once, forward_only=True) for n in range(len(subject.examples))]
        shapes = [[tensor.shape for tensor in tensors_in(example)] for example in subject.examples]
        start = time.monotonic()
        try:
            self._graphs = capture(model, calls, shapes, subject.device, self._labels.weight_paths)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise UsageError(f"torch.compile can't trace the model: {first_line(error)}") from error
        self.trace_seconds = time.monotonic() - start
        with holding(self._device, "exclusive"):
            for graph in self._graphs:
                self._costs.time_nodes(graph)
        steps = (step for graph in self._graphs for call in timed_calls(graph) for step in call.steps.values())
        self._total_ms = sum(step.ms for step in steps) or 1
        self.notes: list[str] = [] if self._graphs else ["torch.compile finds no graph in the model."]
        self.has_graph_breaks = sum(len(timed_calls(graph)) for graph in self._graphs) > 1

    def find(self) -> list[Region]:
        """Regions with a stored kernel come first, and then the others by the time to recover. Then what is left."""
        stored: dict[str, Region] = {}
        places: list[Place] = []
        left: dict[str, Region] = defaultdict(lambda: Region([]))
        for graph in self._graphs:
            flow = self._take_stored(graph, stored)
            places += divide(flow)
            for node, reason in flow.boundaries.items():
                left[reason].places.append(Place(flow, (node,)))
        new = self._merge_across_graphs(self._group(places, left))
        for reason, region in left.items():
            region.reason = reason
        regions = [*stored.values(), *new, *left.values()]
        with holding(self._device, "exclusive"):
            for region in regions:
                self._weigh(region)
        regions = [region for region in regions if region.labels and (region.stored or region.share >= LEAST_SHARE)]
        for region in regions:
            if region in new:
                self._print(region)
        return rank(regions)

    def measure(self, region: Region) -> None:
        """Replace the estimate of the region's time under torch.compile by a measurement of its first place."""
        place = region.places[0]
        inputs, _ = _real_values(place)
        printed = print_problem(place, region.samples, self._fp32, inputs)
        call = partial(compile_anew(_module_of(printed, inputs), dynamic=False), *map(inputs.get, printed.inputs))
        call()
        with holding(self._device, "exclusive"):
            compiled_ms = self._costs.ms(call) * len(region.labels)
        region.recoverable_ms = max(0, compiled_ms - sum(map(self._costs.floor_ms, region.places)))

    def _take_stored(self, graph: Captured, regions: dict[str, Region]) -> Flow:
        """Adds the places that stored solutions cover to `regions`. Returns the flow around them."""
        taken: set[fx.Node] = set()
        for each in stored_in(graph, self._workspace, self._fp32, self._backward):
            region = regions.setdefault(each.problem.digest, Region([], each.problem, each.precision))
            region.mode = each.mode
            if each.solution not in region.stored:
                region.stored.append(each.solution)
            if not taken.issuperset(each.place.nodes):
                region.places.append(each.place)
                taken.update(each.place.nodes)
        return Flow(graph, taken)

    def _group(self, places: list[Place], left: dict[str, Region]) -> list[Region]:
        """Places that print alike are one region."""
        regions: dict[str, Region] = {}
        for place in sorted(places, key=lambda place: place.flow.graph.calls[0].example):
            try:
                text = print_problem(place, samples := samples_of(place), self._fp32).text
            except Unprintable as reason:
                left[str(reason)].places.append(place)
            else:
                regions.setdefault(text, Region([], samples=samples)).places.append(place)
        return list(regions.values())

    def _merge_across_graphs(self, regions: list[Region]) -> list[Region]:
        """Another example may run another graph, as a prompt does beside one token. A region that differs only in
        its inputs' sizes there gets those as axes."""
        timed = [region for region in regions if timed_calls(region.places[0].flow.graph)]
        apart = set()
        for other in (region for region in regions if region not in timed):
            if twin := next((region for region in timed if self._differ_only_in_size(region, other)), None):
                twin.samples += other.samples
            else:
                apart.add(other.places[0].flow.graph.calls[0].example)
        self.notes += [
            f"{example_name(number)} takes another path through the model, parts of which get no kernel. "
            "For those, give it as example_inputs in a second call."
            for number in sorted(apart)
        ]
        return timed

    def _differ_only_in_size(self, *regions: Region) -> bool:
        samples, places = [s for region in regions for s in region.samples], [region.places[0] for region in regions]
        outlines = {(tuple(node.target for node in place.nodes), len(place.sources)) for place in places}
        if len(outlines) > 1 or len({tuple(map(len, sample)) for sample in samples}) > 1:
            return False
        try:
            return len({print_problem(place, samples, self._fp32).text for place in places}) == 1
        except Unprintable:
            return False

    def _weigh(self, region: Region) -> None:
        costs, places = self._costs, region.places
        region.labels = [label for place in places for label in self._labels.of(place)]
        region.share = sum(map(costs.eager_ms, places)) / self._total_ms
        if not region.reason:
            baseline = costs.compiled_ms if self._against_compile else costs.eager_ms
            region.recoverable_ms = max(0, sum(map(baseline, places)) - sum(map(costs.floor_ms, places)))

    def _print(self, region: Region) -> None:
        """The problem is run once on the real values, so that a fault in printing can't send a search astray."""
        place = region.places[0]
        inputs, outputs = _real_values(place)
        printed = print_problem(place, region.samples, self._fp32, inputs)
        try:
            results = tensors_in(_module_of(printed, inputs)(*map(inputs.get, printed.inputs)))
            for result, output in zip(results, outputs, strict=True):
                scale = (
                    float(output.nan_to_num(0, 0, 0).abs().max())
                    if output.is_floating_point() and output.numel()
                    else 0
                )
                torch.testing.assert_close(result, output, rtol=0, atol=0.02 * scale, equal_nan=True)
        except Exception as error:
            region.reason = f"the problem that was printed for it does not compute the same: {first_line(error)}"
        else:
            region.problem, region.precision = Problem(name=printed.name, text=printed.text), printed.precision
            if self._backward:
                region.problem = as_region(region.problem, region.precision, region.mode, backward=True)


def rank(regions: list[Region]) -> list[Region]:
    return sorted(regions, key=lambda r: (r.problem is None, not r.stored, -r.recoverable_ms, -r.share))


def _real_values(place: Place) -> tuple[Values, list[torch.Tensor]]:
    """The place's inputs and weights, and its outputs, in its graph's first call."""
    flow, inside, outputs = place.flow, set(place.nodes), place.outputs
    sources, values, results = set(place.sources), Values(), Values()

    def note(node: fx.Node, run: Callable[[], Any], alive: dict[fx.Node, Any]) -> Any:
        if node not in inside:
            return run()
        for operand, source in _resolved(flow, node):
            if source in sources and source not in values:
                values[source] = alive[operand] if flow.is_weight(source) else clone_with_strides(alive[operand])
        results[node] = result = run()
        if node is place.nodes[-1]:  # later nodes may overwrite them
            results.update({output: results[output].clone() for output in outputs})
        return result

    flow.graph.replay(flow.graph.calls[0], note)
    return values, [results[output] for output in outputs]


def _resolved(flow: Flow, node: fx.Node) -> Iterator[tuple[fx.Node, fx.Node]]:
    return ((operand, flow.resolve(operand)) for operand in node.all_input_nodes)


def _module_of(printed: Printed, values: Values) -> torch.nn.Module:
    """The printed problem's model, with the real weights."""
    names: dict[str, Any] = {"__name__": __name__}
    exec(compile(printed.text, f"{printed.name}.py", "exec", dont_inherit=True), names)
    with torch.device("meta"):
        module = names["Model"](*names["get_init_inputs"]())
    module.load_state_dict({path: values[node].detach() for path, node in printed.weights.items()}, False, assign=True)
    return module.eval()
