"""Decides which kernels stay in the model, in eager mode and under torch.compile."""

import statistics
import time
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, replace

from torch import nn

from agent.export.runtime.kernels import FallbackWarning, Kernel
from agent.export.runtime.patch import decisions_of, patch
from agent.graph.regions_capture import compile_anew
from agent.model.checking import truth_of
from agent.model.finding import Region
from agent.model.progress import Progress
from agent.model.subject import Subject, first_line
from agent.model.timings import Variant, holding, is_faster, time_variants
from evaluator import Verdict

_NO_GAIN = "the whole model is not measurably faster with it"
_TIMING_SECONDS = 8  # about what one comparison takes
_SHARE_FOR_TIMING = 0.1  # of the time that is left
_CLEAR_LOSS = 0.9


@dataclass(frozen=True)
class Offer:
    kernel: Kernel
    verdict: Verdict  # on the kernel alone


class Chooser:
    """Tries kernels in copies of the model. Close to the time limit, it tries them together and not one by one."""

    def __init__(self, subject: Subject, frozen: bool, progress: Progress) -> None:
        self._subject, self._frozen, self._progress = subject, frozen, progress
        with holding(subject.device, "shared"):
            self._truths = [truth_of(subject, number) for number in range(len(subject.examples))]
        self._kept: dict[Region, Offer] = {}
        self._variants = {"eager": Variant(subject.copy())}
        self._offer_seconds = self._compile_seconds = 0.0
        self.when_compiled: set[Region] = set()
        self.refusals: dict[Region, str] = {}
        self.notes: list[str] = []

    def kernels(self, when_compiled: set[Region]) -> list[Kernel]:
        return [replace(offer.kernel, when_compiled=region in when_compiled) for region, offer in self._kept.items()]

    def prepare(self, trace_seconds: float, with_compile: bool) -> float:
        """Compiles the baseline. Returns the seconds that choosing and timing will need at least."""
        self._offer_seconds = 1.5 * trace_seconds + _TIMING_SECONDS
        if with_compile and self._progress.seconds_left < 10 * trace_seconds + 2 * _TIMING_SECONDS:
            self.notes.append("max_minutes left no time to compare the whole model with torch.compile.")
        elif with_compile:
            self._progress.say("Compiling the model, as the baseline")
            start = time.monotonic()
            try:
                self._variants["compile"] = variant = self._compiled(self._subject.copy())
                self._truths[0].results(variant)
                self._compile_seconds = time.monotonic() - start + _TIMING_SECONDS
            except Exception as error:
                self._variants.pop("compile", None)
                self.notes.append(f"torch.compile fails on the model: {first_line(error)}")
        return self._offer_seconds + self._compile_seconds + _TIMING_SECONDS

    def choose(self, offers: dict[Region, Offer]) -> None:
        """One at a time, in order. Gains that are each lost in the noise can add up, so the rest then try together."""
        rest = {}
        for region, offer in offers.items():
            if (speedup := max(offer.verdict.speedups.values())) < _CLEAR_LOSS:
                self.refusals[region] = f"{_NO_GAIN}, since the kernel alone is slower ({speedup:.2f}x)"
            elif self._progress.seconds_left < 2 * self._offer_seconds + self._compile_seconds + _TIMING_SECONDS:
                rest[region] = offer
            else:
                self._offer({region: offer})
        tried = {region: offers[region] for region, reason in self.refusals.items() if reason == _NO_GAIN}
        self.refusals |= dict.fromkeys(rest, "it gains nothing alone, and max_minutes left no time to try it")
        together = {region: offer for region, offer in (tried | rest).items() if offer.verdict.speedups["eager"] > 1}
        if len(together) > 1 or together.keys() & rest.keys():
            self._offer(together)
        self.when_compiled = set(self._kept)

    def choose_for_compile(self) -> None:
        """A kernel is opaque to torch.compile, so even one that wins alone can lose there. Compiling is slow, so only
        two sets are tried: those that won alone, and all."""
        winners = {region for region, offer in self._kept.items() if offer.verdict.speedups.get("compile", 0) > 1}
        self.when_compiled = set()
        if not (best := self._variants.get("compile")):
            return
        for regions in filter(None, [winners] if winners == self._kept.keys() else [winners, set(self._kept)]):
            case = f"Under torch.compile, with {len(regions)} of {len(self._kept)} kernels"
            if self._progress.seconds_left < self._compile_seconds / 2:
                self.notes.append(f"{case}: max_minutes left no time to try it.")
                continue
            self._progress.say(case)
            variant = self._compiled(self._patched(self.kernels(regions)))
            if objection := self._truths[0].objection(variant):
                self.notes.append(f"{case}: {objection}")
                continue
            times = self._times({"with": variant, "without": best})
            if is_faster(times["with"], times["without"]):
                best, self._variants["fused_compile"], self.when_compiled = variant, variant, regions
            else:
                ours, theirs = map(statistics.median, times.values())
                self.notes.append(f"{case}: {ours:.4g} ms against {theirs:.4g} ms, which is no sure gain.")

    def confirm(self) -> dict[str, float]:
        """The times, measured afresh, since those that chose the winners flatter them. A gain must show again."""
        times = self._times(self._variants)
        if "fused" in times and not is_faster(times["fused"], times["eager"]):
            self.refusals |= dict.fromkeys(self._kept, "the whole model's gain did not show in a second measurement")
            self._kept.clear()
            del times["fused"]
        if "fused_compile" in times and not (self._kept and is_faster(times["fused_compile"], times["compile"])):
            self.when_compiled.clear()
            del times["fused_compile"]
        return {name: statistics.median(own) for name, own in times.items()}

    def _offer(self, offers: dict[Region, Offer]) -> None:
        """Keep the kernels beside the earlier ones, or note why not."""
        self._progress.say(f"Trying {', '.join(offer.kernel.name for offer in offers.values())} in the whole model")
        start = time.monotonic()
        variant = Variant(self._patched(offer.kernel for offer in (self._kept | offers).values()))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", FallbackWarning)
            objection = self._truths[0].objection(variant)
        if not objection:
            fallbacks = [str(each.message) for each in caught if each.category is FallbackWarning]
            unused = {r: why for r, offer in offers.items() if (why := _why_unused(offer.kernel, variant, fallbacks))}
            self.refusals |= unused
            offers = {region: offer for region, offer in offers.items() if region not in unused}
        if offers and not objection:
            times = self._times({"with": variant, "without": self._variants.get("fused", self._variants["eager"])})
            others = (truth.objection(variant) for truth in self._truths[1:])
            objection = next(filter(None, others), "") if is_faster(times["with"], times["without"]) else _NO_GAIN
        if objection:
            self.refusals |= dict.fromkeys(offers, objection)
        elif offers:
            self.refusals = {region: reason for region, reason in self.refusals.items() if region not in offers}
            self._kept, self._variants["fused"] = self._kept | offers, variant
            self.notes += [
                f"The kernel for {offer.kernel.name} serves only the sizes of example_inputs, and not the whole range."
                for offer in offers.values()
                if offer.verdict.sizes and not offer.kernel.signature.axes
            ]
        self._offer_seconds = max(self._offer_seconds, time.monotonic() - start)

    def _times(self, variants: dict[str, Variant]) -> dict[str, list[float]]:
        return time_variants(self._subject, variants, _SHARE_FOR_TIMING * self._progress.seconds_left)

    def _patched(self, kernels: Iterable[Kernel]) -> nn.Module:
        return patch(self._subject.copy(), list(kernels), self._frozen)

    def _compiled(self, model: nn.Module) -> Variant:
        return Variant(model, compile_anew(model, dynamic=False))


def _why_unused(kernel: Kernel, variant: Variant, fallbacks: list[str]) -> str:
    """Empty if the kernel ran in the variant's latest call."""
    own = [decision for decision in decisions_of(variant.model) if decision.kernel == kernel.name]
    if not any(decision.replaced for decision in own):
        return f"the kernel can't be used: {own[0].reason if own else 'its problem was not found again in the graph'}"
    return next((text for text in fallbacks if f"of {kernel.name}," in text), "")
