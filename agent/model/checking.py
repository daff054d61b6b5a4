"""Whether the whole model is still right, by the judge's rule: no further from float64 than its precision allows."""

from contextlib import AbstractContextManager, ExitStack, suppress
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from agent.model.state import Change, tensors_in
from agent.model.step_checking import StepTruth
from agent.model.subject import Subject, example_name, first_line
from agent.model.timings import Variant
from evaluator import UsageError
from evaluator.facts import Cost
from evaluator.judge.cost import Meter
from evaluator.numerics.arithmetic import Float64, Tf32, widen
from evaluator.numerics.comparison import errors, is_discrete, spread
from evaluator.numerics.tolerance import MOST_OFF, Tolerance, floor_of, uses_tf32

Results = list[torch.Tensor]


def truth_of(subject: Subject, example: int = 0) -> "Truth | StepTruth":
    return StepTruth(subject, example) if subject.backward else Truth(subject, example)


class Truth:
    """For one example. A call's results are its outputs, and then the inputs, caches and buffers as it leaves them."""

    def __init__(self, subject: Subject, example: int = 0) -> None:
        self._subject, self._example, settings, cost = subject, example, subject.fp32_settings, Cost()
        try:
            native = self.results(Variant(subject.copy()))
        except (UsageError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise UsageError(f"The model fails on {example_name(example)}: {type(error).__name__}: {error}") from error
        with suppress(Exception):  # not every operator runs under a dispatch mode, and the cost only widens the floor
            self._under(Meter(cost))
        references = [native]
        if uses_tf32(cost, settings):
            references += [self._under(sdpa_kernel(SDPBackend.MATH), Tf32(settings, each)) for each in (True, False)]
        exact = self._in_float64(native)
        self._tolerances = []
        for index, truth in enumerate(exact or native):
            floor = floor_of(cost, settings)
            if not exact and truth.is_floating_point():  # then the references don't show the type's own rounding
                floor = max(floor, 4 * torch.finfo(subject.autocast or truth.dtype).eps)
            self._tolerances.append(Tolerance.measure(truth, [each[index] for each in references], floor))

    def results(self, variant: Variant, change: Change = torch.detach) -> Results:
        caller = self._subject.caller(variant.model, self._example, change)
        self._subject.seed()
        try:
            outputs = tensors_in(caller(variant.compiled))
            if not outputs:
                raise UsageError("The model returns no tensor, so a faster one could not be checked against it.")
            state = (*tensors_in(caller.example), *variant.model.buffers())
            return [tensor.detach().clone() for tensor in (*outputs, *state)]
        finally:
            caller.reset()

    def objection(self, variant: Variant) -> str:
        """Empty if the variant is right."""
        where = f" on {example_name(self._example)}" if self._example else ""
        try:
            results = self.results(variant)
        except Exception as error:
            return f"the whole model fails with it{where}: {first_line(error)}"
        if [result.shape for result in results] != [tolerance.truth.shape for tolerance in self._tolerances]:
            return f"the whole model's outputs have other shapes with it{where}"
        for result, tolerance in zip(results, self._tolerances, strict=True):
            if how := _excess(result, tolerance):
                return f"the whole model is not correct with it{where}: {how}"
        return ""

    def _under(
        self, *modes: AbstractContextManager[Any], weights: Change | None = None, inputs: Change = torch.detach
    ) -> Results:
        model = self._subject.copy(weights)

        def call(*args: Any, **kwargs: Any) -> Any:
            with ExitStack() as stack:
                for mode in modes:
                    stack.enter_context(mode)
                return model(*args, **kwargs)

        return self.results(Variant(model, call), inputs)

    def _in_float64(self, native: Results) -> Results | None:
        """None where the model does not run in it, or computes something else, as with other dropout masks."""
        drawn_as = next((result.dtype for result in native if result.is_floating_point()), torch.float32)
        for weights in (widen, None):  # if a wide copy of the weights does not fit, each operator widens its own
            with suppress(Exception):
                exact = self._under(Float64(drawn_as), weights=weights, inputs=widen)
                pairs = [(ours, theirs) for ours, theirs in zip(native, exact, strict=True) if not is_discrete(ours)]
                return exact if all(errors(a, b).rms <= MOST_OFF * spread(b).rms for a, b in pairs) else None
        return None


def _excess(result: torch.Tensor, tolerance: Tolerance) -> str:
    """It quotes no value, since the reason is stored in the workspace."""
    found = tolerance.errors(result)
    if tolerance.admits(found):
        return ""
    if wrong := found.overall.non_finite:
        # Rounding can tip a near tie, as in an argmax. The model itself shows how often.
        ties = 0 if tolerance.ignored is None else int(tolerance.ignored.sum())
        return "" if is_discrete(result) and wrong <= ties else f"{wrong:,} values differ"
    pairs = ((found.overall, tolerance.limit), (found.local, tolerance.local_limit))
    excess = max(max(error.rms / (limit.rms or 1), error.largest / (limit.largest or 1)) for error, limit in pairs)
    return f"{excess:.2g} times the error allowed"
