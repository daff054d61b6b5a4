"""The steps of `optimize`, in order."""

import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import torch

from agent.export.runtime.patching import apply_swaps
from agent.export.runtime.sites import FallbackWarning
from agent.model.checking import Truth
from agent.model.choosing import Chooser
from agent.model.finding import Finder, Part
from agent.model.racing import alone_on
from agent.model.results import Optimized, PartResult
from agent.model.searching import Found, PartSearch
from agent.model.subject import Subject
from agent.options import Options


def optimize(subject: Subject, options: Options, most_parts: int, say: Callable[[str], None]) -> Optimized:
    search, on_gpu = PartSearch(options, subject.tf32, say), subject.device.type == "cuda"
    with subject.at_work(), warnings.catch_warnings():
        warnings.simplefilter("ignore", FallbackWarning)  # they are in the report where they matter
        say("Profiling and tracing the model")
        with tempfile.TemporaryDirectory(prefix="fusewright-") as folder:  # the values stay out of the workspace
            with alone_on(subject.device):
                finder = Finder(subject)
                chooser = Chooser(subject, Truth(subject))
                parts, declined = finder.find()
                tasks = [(part, finder.problem(part, Path(folder))) for part in parts[:most_parts]]
            if on_gpu:
                torch.cuda.empty_cache()  # for the judges
            outcomes = search.carry_out(tasks)

        say("Checking and timing the whole model")
        winners = [(part, found) for part in parts if isinstance(found := outcomes.get(part.name), Found)]
        with alone_on(subject.device):
            chooser.choose({part.name: found for part, found in sorted(winners, key=lambda pair: -_gain(*pair))})
            if "compile" in options.baselines:
                say("Comparing with torch.compile")
                chooser.choose_for_compile()
            times = chooser.confirm()

    unsearched = f"only the {most_parts} costliest parts were searched (see max_parts)"
    results = [_result(part, outcomes.get(part.name, unsearched), chooser) for part in parts] + declined
    swaps, model = chooser.swaps(chooser.when_compiled), subject.view()
    apply_swaps(model, swaps)
    device = torch.cuda.get_device_name(subject.device) if on_gpu else f"{torch.get_num_threads()} CPU threads"
    return Optimized(model, sorted(results, key=lambda result: -result.share), times, device, chooser.notes, swaps)


def _gain(part: Part, found: Found) -> float:
    return part.share * (1 - 1 / found.vetted.verdict.speedups["eager"])


def _result(part: Part, outcome: Found | str, chooser: Chooser) -> PartResult:
    places = [place.label for place in part.places]
    if isinstance(outcome, str):
        return PartResult(places, part.share, part.name, reason=outcome)
    reason = chooser.refusals.get(part.name, "")
    compiled = not reason and part.name in chooser.when_compiled
    return PartResult(places, part.share, part.name, outcome.vetted.verdict, not reason, compiled, reason)
