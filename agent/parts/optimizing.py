"""The steps of `optimize`, in order."""

import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import torch

from agent.dropin.runtime.patching import apply_swaps
from agent.dropin.runtime.sites import FallbackWarning
from agent.options import Options
from agent.parts.checking import Truth
from agent.parts.choosing import Chooser
from agent.parts.finding import LEAST_SHARE, Finder, Part
from agent.parts.results import Optimized, PartResult
from agent.parts.searching import Found, PartSearch
from agent.parts.subject import Subject


def optimize(subject: Subject, options: Options, most_parts: int, say: Callable[[str], None]) -> Optimized:
    search = PartSearch(options, subject.tf32, say)
    with subject.at_work(), warnings.catch_warnings():
        warnings.simplefilter("ignore", FallbackWarning)  # they are in the report where they matter
        say("Profiling and tracing the model")
        finder = Finder(subject)
        chooser = Chooser(subject, Truth(subject))
        parts, declined = finder.find()
        parts = [part for part in parts if part.share >= LEAST_SHARE]
        with tempfile.TemporaryDirectory(prefix="fusewright-") as folder:  # the values stay out of the workspace
            tasks = [(part, finder.problem(part, Path(folder))) for part in parts[:most_parts]]
            if subject.device.type == "cuda":
                torch.cuda.empty_cache()  # for the judges
            outcomes = search.carry_out(tasks)
        found = {part.name: outcome for part in parts if isinstance(outcome := outcomes.get(part.name), Found)}
        reasons = {name: outcome for name, outcome in outcomes.items() if isinstance(outcome, str)}

        say("Checking and timing the whole model")
        for part in sorted(parts, key=lambda part: -_gain(part, found.get(part.name))):
            if part.name in found:
                reasons[part.name] = chooser.offer(part.name, found[part.name])
        if "compile" in options.baselines:
            say("Comparing with torch.compile")
            chooser.choose_for_compile()
        times = chooser.times()

    def result_of(part: Part) -> PartResult:
        reason = reasons.get(part.name, f"only the {most_parts} costliest parts were searched (see max_parts)")
        verdict = found[part.name].vetted.verdict if part.name in found else None
        places = [place.label for place in part.places]
        return PartResult(
            places, part.share, part.name, verdict, not reason, part.name in chooser.when_compiled, reason
        )

    results = sorted([*map(result_of, parts), *declined], key=lambda result: -result.share)
    swaps, model = chooser.swaps(chooser.when_compiled), subject.view()
    apply_swaps(model, swaps)
    return Optimized(model, results, times, _name_of(subject.device), chooser.notes, swaps)


def _gain(part: Part, found: Found | None) -> float:
    return part.share * (1 - 1 / found.vetted.verdict.speedups["eager"]) if found else 0


def _name_of(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else f"{torch.get_num_threads()} CPU threads"
