"""Decides which kernels stay in the model, in eager mode and under torch.compile."""

import statistics
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from agent.export.runtime.patching import apply_swaps
from agent.export.runtime.sites import FallbackWarning
from agent.export.runtime.swaps import Swap
from agent.model.checking import Truth
from agent.model.racing import is_faster, race
from agent.model.searching import Found
from agent.model.subject import Subject

Model = Callable[..., Any]
_NO_GAIN = "the whole model is not measurably faster with it"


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

    def choose(self, kernels: dict[str, Found]) -> None:
        """One at a time, in order. Gains that are each lost in the noise can add up, so the rest then try together."""
        for name, found in kernels.items():
            if objection := self._offer({name: found}):
                self.refusals[name] = objection
        rest = {name: kernels[name] for name, objection in self.refusals.items() if objection == _NO_GAIN}
        rest = {name: found for name, found in rest.items() if found.vetted.verdict.speedups["eager"] > 1}
        if len(rest) > 1 and not self._offer(rest):
            self.refusals = {name: objection for name, objection in self.refusals.items() if name not in rest}
        self.when_compiled = set(self._kept)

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

    def _offer(self, kernels: dict[str, Found]) -> str:
        """Keep the kernels beside the earlier ones, or say why not."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", FallbackWarning)
            model = self._patched([swap for found in (self._kept | kernels).values() for swap in found.swaps])
            try:
                if objection := self._truth.objection(self._truth.results(model)):
                    return objection
            except Exception as error:
                return f"the whole model fails with it: {_first_line(error)}"
        times = race(self._subject, {"with": model, "without": self._models.get("fused", self._models["eager"])})
        if not is_faster(times["with"], times["without"]):
            return ". ".join([_NO_GAIN, *(str(each.message) for each in caught if each.category is FallbackWarning)])
        self._kept |= kernels
        self._models["fused"] = model
        return ""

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
