"""The steps of `optimize`, in order."""

import warnings
from contextlib import suppress
from datetime import date
from pathlib import Path

import torch

from agent.export.kernels import describe_kernel
from agent.export.runtime.kernels import FallbackWarning
from agent.export.runtime.patch import patch
from agent.export.vetting import Vetted
from agent.model.choosing import Chooser, Offer
from agent.model.finding import Finder, Region, rank
from agent.model.progress import Progress
from agent.model.results import Optimized, PartResult
from agent.model.searching import RegionSearch
from agent.model.sharing import sharing_weights
from agent.model.state import tensors_in
from agent.model.subject import Subject
from agent.options import Options
from agent.store.files import write_text
from agent.store.networks import NetworkRecord, RegionRecord, load_network
from evaluator import UsageError
from evaluator.text import digest

_TRAINING = (
    "The model is in training mode. These kernels serve only calls without gradients, so a training step uses none and "
    "is no faster. For inference, call model.eval() first. For training, give backward=True."
)
_STEPS = "The times are of a training step. The regions' shares, and the time to recover, are of its forward pass."
_GRAPH_BREAKS = (
    "The model has graph breaks, and compiling result.model loses the kernels after the first. To keep them, use "
    'torch.compile(model, backend="fusewright", options={"workspace": ...}).'
)
_INPUTS_NAMED = 4
_SHARE_FOR_MEASURING = 0.15  # of max_minutes


def optimize(subject: Subject, options: Options, most_parts: int, progress: Progress) -> Optimized:
    subject.backward = options.backward
    if options.backward:
        options = options.model_copy(update={"fuser": False, "frozen": False})  # the fuser writes no backward pass
    with subject.at_work(), warnings.catch_warnings():
        warnings.simplefilter("ignore", FallbackWarning)  # they are in the result where they matter
        result = _Optimization(subject, options, progress).carry_out(most_parts)
    patch(result.model, result._kernels, options.frozen)
    return result


class _Optimization:
    def __init__(self, subject: Subject, options: Options, progress: Progress) -> None:
        self._subject, self._options, self._progress = subject, options, progress
        self._with_compile = bool({"compile", "max-autotune"} & set(options.baselines))
        self._record = _new_record(subject, options.frozen)
        self._earlier = _unfinished(self._record.path_in(options.workspace))
        self._regions: list[Region] = []
        self._outcomes: dict[Region, Vetted | str] = {}
        progress.say("Running the model, also in float64")
        self._chooser = Chooser(subject, options.frozen, progress)
        if subject.backward:
            self._chooser.notes.append(_STEPS)
        elif subject.is_training:
            progress.say(_TRAINING)
            self._chooser.notes.append(_TRAINING)

    def carry_out(self, most_parts: int) -> Optimized:
        subject, chooser, progress = self._subject, self._chooser, self._progress
        progress.say("Tracing the model, and finding its regions")
        finder = Finder(subject, self._options.workspace, self._with_compile)
        searched = self._find(finder, most_parts)
        needed = chooser.prepare(finder.trace_seconds, self._with_compile)
        chooser.notes += finder.notes
        if subject.device.type == "cuda":
            torch.cuda.empty_cache()  # for the judges
        runs = {each.contest.key: each.run for each in self._earlier if each.contest and each.run}
        search = RegionSearch(self._options, progress, min(needed, progress.seconds_left / 2), runs, self._save)
        self._outcomes |= search.carry_out(searched)

        found = {region: vetted for region, vetted in self._outcomes.items() if isinstance(vetted, Vetted)}
        by_gain = sorted(found, key=lambda region: region.share * (1 / found[region].verdict.speedups["eager"] - 1))
        progress.expect(needed * max(1, len(found) / 2))
        chooser.choose({region: _offer(found[region]) for region in by_gain})
        if self._with_compile:
            chooser.choose_for_compile()
        progress.say("Timing the whole model")
        times = chooser.confirm()
        if finder.has_graph_breaks and "fused" in times:
            chooser.notes.append(_GRAPH_BREAKS)
        self._save(times, search.finished)
        parts = sorted(map(self._part, self._regions), key=lambda part: -part.share)
        kernels = chooser.kernels(chooser.when_compiled)
        model = sharing_weights(subject.model)
        return Optimized(
            model, parts, times, self._record.device, chooser.notes, kernels, self._record, subject.backward
        )

    def _find(self, finder: Finder, most_parts: int) -> list[Region]:
        """The regions to search. Those with a stored kernel do not count towards the limit."""
        self._regions = finder.find()
        new = [region for region in self._regions if region.problem and not region.stored]
        if self._with_compile and len(new) > most_parts:
            self._progress.say("Measuring the regions under torch.compile, to choose among them")
            until = self._progress.seconds + _SHARE_FOR_MEASURING * self._progress.seconds_left
            for region in new[: 2 * most_parts]:
                if self._progress.seconds < until:
                    with suppress(Exception):  # then the estimate stands
                        finder.measure(region)
            self._regions, new = rank(self._regions), rank(new)
        for region in self._regions:
            if (problem := region.problem) and all(s.record.contest.problem != problem.name for s in region.stored):
                write_text(self._options.workspace / "problems" / f"{problem.name}.py", problem.text)
        unsearched = f"only the {most_parts} regions with the most to gain were searched (see max_parts)"
        self._outcomes = dict.fromkeys(new[most_parts:], unsearched)
        self._save()
        return [region for region in self._regions if region.problem and region not in self._outcomes]

    def _part(self, region: Region) -> PartResult:
        outcome = self._outcomes.get(region) or region.reason or "its search has not ended"
        verdict = outcome.verdict if isinstance(outcome, Vetted) else None
        reason = outcome if isinstance(outcome, str) else self._chooser.refusals.get(region, "")
        compiled = not reason and region in self._chooser.when_compiled
        name = region.problem.name if region.problem else None
        training = self._subject.is_training and not self._subject.backward
        return PartResult(
            region.labels, region.share, name, verdict, not reason, compiled, reason, region.recoverable_ms, training
        )

    def _save(self, times: dict[str, float] | None = None, finished: bool = False) -> None:
        """Also while the search is under way, so that a second call finds the runs to carry on."""
        regions = [self._region_record(region) for region in self._regions]
        changes = {"regions": regions, "times_ms": times or {}, "notes": self._chooser.notes, "finished": finished}
        self._record = self._record.model_copy(update=changes)
        self._record.save(self._options.workspace)

    def _region_record(self, region: Region) -> RegionRecord:
        part = self._part(region)
        same = (each for each in self._earlier if (each.problem, each.places) == (part.problem, part.places))
        earlier = next(same, None)  # until its turn comes, a region keeps the run that it had
        return RegionRecord(
            problem=part.problem,
            places=part.places,
            share=part.share,
            recoverable_ms=part.recoverable_ms,
            contest=region.contest or (earlier.contest if earlier else None),
            run=region.run or (earlier.run if earlier else None),
            time_ms=part.verdict.time_ms if part.verdict else None,
            speedups=part.verdict.speedups if part.verdict else {},
            swapped=part.swapped,
            swapped_when_compiled=part.swapped_when_compiled,
            reason=part.reason,
        )


def _offer(vetted: Vetted) -> Offer:
    """With the verdict from this machine, which may not be the one that stored the kernel."""
    solution, verdict = vetted.solution, vetted.verdict
    origin = f"By {solution.record.origin.author}. Verified on {date.today()}"
    kernel = describe_kernel(solution.problem(), vetted.source, verdict, vetted.settings, vetted.machine, origin)
    return Offer(kernel, verdict)


def _new_record(subject: Subject, frozen: bool) -> NetworkRecord:
    def described(root: object) -> list[str]:
        return [f"{str(t.dtype).removeprefix('torch.')}{list(t.shape)}" for t in tensors_in(root)]

    on_gpu = subject.device.type == "cuda"
    device = torch.cuda.get_device_name(subject.device) if on_gpu else f"{torch.get_num_threads()} CPU threads"
    layers = [type(module).__name__ for module in subject.model.modules()]
    facts = [layers, described(subject.model), described(subject.examples), subject.autocast, device]
    key = digest(repr([*facts, "backward"] if subject.backward else facts))[:8]
    inputs = described(subject.examples[0])
    named = inputs if len(inputs) <= _INPUTS_NAMED else [*inputs[:_INPUTS_NAMED], f"{len(inputs) - _INPUTS_NAMED} more"]
    return NetworkRecord(name=subject.name, key=key, device=device, inputs=named, frozen=frozen)


def _unfinished(path: Path) -> list[RegionRecord]:
    """The regions of an earlier call on this network that was stopped, or that reached a limit."""
    with suppress(UsageError):
        if path.exists() and not (record := load_network(path)).finished:
            return record.regions
    return []
