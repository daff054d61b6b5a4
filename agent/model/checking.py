"""Whether the whole model is still right, by the judge's rule: no further from float64 than its precision allows."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from agent.model.subject import Change, Subject, tensors_in
from evaluator import UsageError
from evaluator.facts import Cost
from evaluator.judge.cost import Meter
from evaluator.judge.trials import MOST_OFF, floor_of, limit_of, uses_tf32
from evaluator.numerics.arithmetic import Float64, Tf32, widen
from evaluator.numerics.comparison import Size, errors, is_discrete, spread

Results = list[torch.Tensor]


class Truth:
    """A call's results are its outputs, followed by the model's buffers."""

    def __init__(self, subject: Subject) -> None:
        self._subject, settings, cost = subject, subject.fp32_settings, Cost()
        native = self.results(subject.copy())
        if len(native) == len(list(subject.model.buffers())):
            raise UsageError("The model returns no tensor, so a faster one could not be checked against it.")
        self._under(Meter(cost))
        rivals = [native]
        if uses_tf32(cost, settings):
            rivals += [
                self._under(sdpa_kernel(SDPBackend.MATH), Tf32(settings, rounding)) for rounding in (True, False)
            ]
        exact = self._in_float64(native)
        self._truths = exact or native
        self._limits: list[tuple[Size, int]] = []
        for index, truth in enumerate(self._truths):
            found = [errors(rival[index], truth) for rival in rivals]
            yardstick = Size(max(each.rms for each in found), max(each.largest for each in found))
            floor = floor_of(cost, settings)
            if not exact and truth.is_floating_point():  # then the rivals don't show the type's own rounding
                floor = max(floor, 4 * torch.finfo(truth.dtype).eps)
            scale = Size() if is_discrete(truth) else Size() | spread(truth)
            self._limits.append((limit_of(yardstick, scale, floor), 2 * max(each.non_finite for each in found)))

    def results(
        self, model: nn.Module, function: Callable[..., Any] | None = None, change: Change = torch.detach
    ) -> Results:
        """Of a fresh copy's first call, which `function` may make in its own way."""
        call = self._subject.caller(function or model, change)
        self._subject.seed()
        return [tensor.clone() for tensor in (*tensors_in(call()), *model.buffers())]

    def objection(self, results: Results) -> str:
        if [result.shape for result in results] != [truth.shape for truth in self._truths]:
            return "the whole model's outputs have other shapes with it"
        for result, truth, (limit, mismatches) in zip(results, self._truths, self._limits, strict=True):
            found = errors(result, truth)
            if found.non_finite > mismatches or found.rms > limit.rms or found.largest > limit.largest:
                excess = max(found.rms / (limit.rms or 1), found.largest / (limit.largest or 1))
                how = f"{found.non_finite:,} values differ" if excess <= 1 else f"{excess:.2g} times the error allowed"
                return f"the whole model is not correct with it: {how}"
        return ""

    def _under(self, *modes: AbstractContextManager[Any], change: Change | None = None) -> Results:
        model = self._subject.copy(change)

        def call(*args: Any, **kwargs: Any) -> Any:
            with ExitStack() as stack:
                for mode in modes:
                    stack.enter_context(mode)
                return model(*args, **kwargs)

        return self.results(model, call, change or torch.detach)

    def _in_float64(self, native: Results) -> Results | None:
        """None where the model does not run in it, or computes something else, as with other dropout masks."""
        try:
            drawn_as = next((result.dtype for result in native if result.is_floating_point()), torch.float32)
            exact = self._under(Float64(drawn_as), change=widen)
            pairs = [(ours, theirs) for ours, theirs in zip(native, exact, strict=True) if not is_discrete(ours)]
            return exact if all(errors(a, b).rms <= MOST_OFF * spread(b).rms for a, b in pairs) else None
        except Exception:
            return None
