"""Whether a whole training step is still right: its outputs, its gradients and its buffers."""

import statistics
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import torch

from agent.model.state import Change, tensors_in
from agent.model.subject import Subject, example_name, first_line
from agent.model.timings import Variant
from evaluator import UsageError
from evaluator.device.policy import HALF_TYPES, allowing_tf32
from evaluator.numerics.arithmetic import Float64, widen
from evaluator.numerics.tolerance import FP32_FLOOR, MOST_OFF, TF32_FLOOR

Results = dict[str, torch.Tensor]
_FACTOR = 3  # the judge allows 2, but it weighs one block, and here hundreds of small tensors must all pass
_MOST_NOISE = 0.4  # beyond this, a limit would hardly tell a gradient from zeros


class StepTruth:
    """The truth is the step in fp32 for a model in half precision, and else in float64. Each result may be `_FACTOR`
    times as far from it as the model's own is, in norm, or as the model's results typically are. Where the model's
    own gradients are very noisy, the factor for gradients is smaller."""

    def __init__(self, subject: Subject, example: int = 0) -> None:
        self._subject, self._example = subject, example
        try:
            native = self.results(Variant(subject.copy()))
        except (UsageError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise UsageError(f"The model fails on {example_name(example)}: {type(error).__name__}: {error}") from error
        types = {each.dtype for each in (*native.values(), torch.zeros(0, dtype=subject.autocast))}
        coarsest = max((dtype for dtype in types if dtype.is_floating_point), key=lambda dtype: torch.finfo(dtype).eps)
        floor = TF32_FLOOR if subject.fp32_settings.tf32_convolutions else FP32_FLOOR
        exact = self._in_higher_precision(native)
        if exact is None:  # then nothing shows the type's own rounding, which can tip a ReLU
            floor = max(floor, torch.finfo(coarsest).eps) ** 0.5
        self._truth = exact or native
        sizes = {name: _size(truth) for name, truth in self._truth.items()}
        errors = {name: _distance(native[name], truth) for name, truth in self._truth.items()}
        gradients = [name for name in sizes if name.startswith("the gradient")]
        typical = statistics.median([errors[name] / sizes[name] for name in gradients if sizes[name]] or [0])
        # Some gradients are zero but for rounding, as that of a bias before a norm is.
        negligible = max(FP32_FLOOR, torch.finfo(coarsest).eps / 8) * max(sizes[name] for name in gradients)
        self._limits = {name: max(_FACTOR * errors[name], floor * sizes[name]) for name in sizes}
        # Errors so large come from ReLUs and maxima that tip, and grow only with the root of the rounding.
        factor = _FACTOR if typical <= MOST_OFF else _FACTOR**0.5
        for name in gradients:
            if errors[name] >= sizes[name] or sizes[name] <= negligible * floor:
                self._limits[name] = max(self._limits[name], negligible)
            else:
                self._limits[name] = max(factor * errors[name], max(factor * typical, floor) * sizes[name])

    def results(
        self, variant: Variant, change: Change = torch.detach, mode: AbstractContextManager[Any] | None = None
    ) -> Results:
        caller = self._subject.caller(variant.model, self._example, change)
        self._subject.seed()
        try:
            with mode or nullcontext():
                outputs, gradients = caller(variant.compiled)
            named = {f"output {number}": output for number, output in enumerate(tensors_in(outputs))}
            named |= {f"the gradient of {name}": gradient for name, gradient in gradients.items()}
            named |= {f"the buffer {name}": buffer for name, buffer in variant.model.named_buffers()}
            return {name: tensor.detach().to_dense().clone() for name, tensor in named.items()}
        finally:
            caller.reset()

    def objection(self, variant: Variant) -> str:
        """Empty if the variant is right."""
        where = f" on {example_name(self._example)}" if self._example else ""
        try:
            results = self.results(variant)
        except Exception as error:
            return f"the whole model fails with it{where}: {first_line(error)}"
        for name, truth in self._truth.items():
            # A compiler may give zeros where autograd gives no gradient, but never the reverse.
            if name not in results or results[name].shape != truth.shape:
                return f"the whole model is not correct with it{where}: {name} is missing or has another shape"
            if not (distance := _distance(results[name], truth)) <= self._limits[name]:
                how = (
                    f"has {distance / self._limits[name]:.2g} times the error allowed"
                    if self._limits[name]
                    else "differs"
                )
                return f"the whole model is not correct with it{where}: {name} {how}"
        return ""

    def _in_higher_precision(self, native: Results) -> Results | None:
        """None where the model does not run in it, or computes something else, as with other dropout masks."""
        in_half = all(each.dtype in HALF_TYPES.values() for each in self._subject.trained(self._subject.model).values())
        change = _to_fp32 if in_half and not self._subject.autocast else widen
        drawn_as = next(result.dtype for result in native.values() if result.is_floating_point())
        with suppress(Exception), allowing_tf32(False):
            mode = Float64(drawn_as) if change is widen else None
            exact = self.results(Variant(self._subject.copy(change)), change, mode)
            off = {name: _distance(native[name], each) / size for name, each in exact.items() if (size := _size(each))}
            outputs_agree = all(share <= MOST_OFF for name, share in off.items() if name.startswith("output"))
            # Without random numbers, gradients that are far off behind equal outputs show the model's own noise.
            most = _MOST_NOISE if outputs_agree and not self._drew_random_numbers() else 2 * MOST_OFF
            return exact if statistics.median(off.values()) <= most else None
        return None

    def _drew_random_numbers(self) -> bool:
        """In the last step, which began from the seed."""
        state = self._subject.generator.get_state()
        self._subject.seed()
        return not torch.equal(state, self._subject.generator.get_state())


def _to_fp32(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.dtype in HALF_TYPES.values() else tensor


def _size(tensor: torch.Tensor) -> float:
    wide = tensor.to(torch.promote_types(tensor.dtype, torch.float32)).nan_to_num(0, 0, 0)
    return float(torch.linalg.vector_norm(wide.abs(), dtype=torch.float64)) / max(1, tensor.numel()) ** 0.5


def _distance(result: torch.Tensor, truth: torch.Tensor) -> float:
    if bool((result.isfinite() != truth.isfinite()).any()):
        return float("inf")
    wide = torch.promote_types(truth.dtype, torch.float32)
    return _size(result.to(wide) - truth.to(wide))
