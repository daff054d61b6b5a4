"""Decides which kernels stay in the model, in eager mode and under torch.compile."""

import statistics
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from agent.dropin.runtime.patching import apply_swaps
from agent.dropin.runtime.sites import FallbackWarning
from agent.dropin.runtime.swaps import Swap
from agent.parts.checking import Truth
from agent.parts.racing import is_faster, race
from agent.parts.searching import Found
from agent.parts.subject import Subject

Model = Callable[..., Any]


class Chooser:
    def __init__(self, subject: Subject, truth: Truth) -> None:
        self._subject, self._truth = subject, truth
        self._kept: dict[str, Found] = {}
        self._models: dict[str, Model] = {"eager": subject.copy()}
        self.when_compiled: set[str] = set()
        self.refusals: dict[str, str] = {}
        self.notes: list[str] = []

    def swaps(self, when_compiled: set[str]) -> list[Swap]:
        return [
            replace(swap, when_compiled=name in when_compiled)
            for name, found in self._kept.items()
            for swap in found.swaps
        ]

    def offer(self, name: str, found: Found) -> None:
        """Keep the kernel beside the earlier ones, or note why not."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", FallbackWarning)
            model = self._patched([*self.swaps(set()), *found.swaps])
            try:
                objection = self._truth.objection(self._truth.results(model))
            except Exception as error:
                objection = f"the whole model fails with it: {type(error).__name__}: {error}"
        if objection:
            self.refusals[name] = objection
            return
        times = race(self._subject, {"with": model, "without": self._models.get("fused", self._models["eager"])})
        if is_faster(times["with"], times["without"]):
            self._kept[name], self._models["fused"] = found, model
            self.when_compiled.add(name)
        else:
            remarks = (str(warning.message) for warning in caught if warning.category is FallbackWarning)
            self.refusals[name] = ". ".join(["the whole model is not measurably faster with it", *remarks])

    def choose_for_compile(self) -> None:
        """A kernel is opaque to torch.compile, so even one that wins alone can lose there. Compiling is slow, so only
        two sets are tried: all kernels, and those that won alone."""
        usable = {name for name, found in self._kept.items() if not found.swaps[0].kernel.updated}
        winners = {name for name in usable if self._kept[name].vetted.verdict.speedups.get("compile", 0) > 1}
        self.when_compiled = set()
        try:
            best = self._models["compile"] = self._compiled(self._subject.copy())[0]
        except Exception as error:
            self.notes.append(f"torch.compile fails on the model: {_first_line(error)}")
            return
        for names in filter(None, [winners] if winners == usable else [winners, usable]):
            case = f"Under torch.compile, with {len(names)} of {len(self._kept)} kernels"
            try:
                model, objection = self._compiled(self._patched(self.swaps(names)))
            except Exception as error:
                objection = _first_line(error)
            if objection:
                self.notes.append(f"{case}: {objection}")
                continue
            times = race(self._subject, {"with": model, "without": best})
            if is_faster(times["with"], times["without"]):
                best, self._models["fused_compile"], self.when_compiled = model, model, names
            else:
                ours, theirs = map(statistics.median, times.values())
                self.notes.append(f"{case}: {ours:.4g} ms against {theirs:.4g} ms, which is no sure gain.")

    def confirm(self) -> dict[str, float]:
        """The times, measured afresh, since the races that chose the winners flatter them. A gain must show again."""
        times = race(self._subject, self._models)
        if "fused" in times and not is_faster(times["fused"], times["eager"]):
            self.refusals |= dict.fromkeys(self._kept, "the whole model's gain did not show in a second measurement")
            self._kept.clear()
            del times["fused"]
        if "fused_compile" in times and not (self._kept and is_faster(times["fused_compile"], times["compile"])):
            self.when_compiled.clear()
            del times["fused_compile"]
        return {name: statistics.median(own) for name, own in times.items()}

    def _patched(self, swaps: list[Swap]) -> nn.Module:
        apply_swaps(model := self._subject.copy(), swaps)
        return model

    def _compiled(self, model: nn.Module) -> tuple[Model, str]:
        def call(*args: Any, **kwargs: Any) -> Any:
            return model(*args, **kwargs)

        call.__code__ = call.__code__.replace()  # past a few graphs for one code object, it would not be compiled
        compiled = torch.compile(call, dynamic=False)
        return compiled, self._truth.objection(self._truth.results(model, compiled))


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"
