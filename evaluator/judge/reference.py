"""The problem's own model, which the judge can run with any weights and in any arithmetic."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, Literal

import torch
from torch.func import functional_call
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_map_only

from evaluator.device import policy
from evaluator.device.base import Device
from evaluator.device.lazy_modules import with_lazy_inputs
from evaluator.device.shared_memory import lay_out_like
from evaluator.errors import ProblemError
from evaluator.facts import Cost
from evaluator.judge.cost import Meter, size_of
from evaluator.judge.operators import Operators, WithoutTieOrder
from evaluator.limits import MIB
from evaluator.numerics.arithmetic import Float64, Tf32, widen
from evaluator.numerics.layout import aliases, is_plain, map_keeping_layout, shares_storage, tensors_of
from evaluator.numerics.tensors import at_least_fp32, dense_info, flatten, info
from evaluator.problem import Problem
from evaluator.runner.loading import blame_problem, load_problem
from evaluator.runner.messages import describe_weights, named_weights, tensor_attributes
from evaluator.runner.step import ForwardPass, Step, Upstream, apart_from, noting_saved
from evaluator.settings import Settings

Inputs = list[Any]
Weights = dict[str, torch.Tensor]
Arithmetic = Literal["native", "float64", "float64 without casts", "fp32", "tf32 rounded", "tf32 truncated"]

CONSTRUCTION_SEED = 42  # no secret: both sides must build their models under it
SLICE_BYTES = 256 * MIB


class Reference:
    """A run's results are its outputs, followed by any inputs that the model overwrites. All are contiguous.

    In training, `outputs` has all of a `Step`'s results, of which the first `returned` are what forward() returns.
    """

    def __init__(self, problem: Problem, settings: Settings, device: Device) -> None:
        self.problem, self.settings = problem, settings
        self.module = load_problem(problem)
        with blame_problem(problem, "fails in get_init_inputs() or in Model's constructor"):
            policy.seed_everything(CONSTRUCTION_SEED)
            arguments = list(self.module.get_init_inputs() or [])
            self.init_arguments = with_lazy_inputs(arguments, self.module, problem.source)
            self.model = policy.construct(self.module.Model, self.init_arguments, CONSTRUCTION_SEED, settings)
        self.weight_infos = describe_weights(self.model)
        self.parameters = {weight.name for weight in self.weight_infos if weight.is_parameter}
        self.initial: Weights = {name: weight.detach() for name, weight in named_weights(self.model).items()}
        self.has_explicit_casts = False  # known after the first run in float64
        with device.hold("shared"), blame_problem(problem, "fails in forward()"):
            self._observe()
            self._rows = self._rows_per_slice()
        device.release_memory()

    def resized(self, problem: Problem) -> "Reference":
        """The same model, with the inputs of the problem at other sizes. The caller holds the device."""
        other = copy.copy(self)
        other.problem, other.module = problem, load_problem(problem)
        with blame_problem(problem, "fails in forward()"):
            other._observe()
            other._rows = other._rows_per_slice()
        return other

    def draw(self, seed: int, variant: str | None = None) -> Inputs:
        """The problem's own inputs, or a variant that it declares."""

        def make() -> Any:
            policy.seed_everything(seed)
            return self.module.get_input_variants()[variant] if variant else self.module.get_inputs()

        with blame_problem(self.problem, f"fails in {'get_input_variants' if variant else 'get_inputs'}()"):
            try:
                with torch.device(self.settings.device):  # far faster on a GPU, but not every problem allows it
                    inputs = make()
            except (RuntimeError, TypeError):
                inputs = make()
            if not isinstance(inputs, list | tuple):
                raise TypeError(f"it must return a list of forward()'s arguments, not {type(inputs).__name__}")
            detached = tree_map_only(torch.Tensor, torch.detach, list(inputs))
            return map_keeping_layout(lambda tensor: policy.cast(tensor, self.settings), detached)

    def run(self, inputs: Inputs, weights: Weights, seed: int, arithmetic: Arithmetic = "native") -> list[torch.Tensor]:
        state, float64 = self._state(weights), None
        # Slices of the batch are views too, which must not bring the whole batch along.
        each = map_keeping_layout if self._has_views else partial(tree_map_only, torch.Tensor)
        if arithmetic.startswith("float64"):
            state, inputs = tree_map_only(torch.Tensor, widen, state), each(widen, inputs)
            float64 = Float64(self._drawn_as, self._working_eps if arithmetic == "float64" else math.inf)
        if self.overwritten:
            inputs = each(torch.clone, inputs)
        call = self._prepare(state, inputs, seed)
        with ExitStack() as stack:
            if arithmetic != "native":
                stack.enter_context(policy.allowing_tf32(False))
            if float64:
                stack.enter_context(float64)
            if arithmetic.startswith("tf32"):
                stack.enter_context(sdpa_kernel(SDPBackend.MATH))  # shows attention's products
                stack.enter_context(Tf32(self.settings, rounding=arithmetic == "tf32 rounded"))
            outputs = call()
        if float64 and float64.has_rounded:
            self.has_explicit_casts = True
        overwritten = [tensors_of(inputs)[index] for index in self.overwritten]
        return [tensor.to(self.settings.device).contiguous() for tensor in outputs + overwritten]

    def slices(self, inputs: Inputs) -> Iterator[tuple[Any, Inputs]]:
        """Parts of the inputs that can run on their own, each with its index into the results."""
        if self._rows is None:
            yield ..., inputs
            return
        for start in range(0, self._batch, self._rows):
            rows = slice(start, start + self._rows)
            yield rows, self._take(inputs, rows)

    @property
    def sliced(self) -> bool:
        return self._rows is not None

    def is_gradient(self, index: int) -> bool:
        return self.step is not None and index in self.step.gradients

    def name_of(self, index: int) -> str:
        """A result's, to start a sentence with."""
        names = [f"Output {number}" for number in range(self.returned)] + (self.step.names if self.step else [])
        return [*names, *(f"Input {number}, which the reference overwrites," for number in self.overwritten)][index]

    def results_with_open_ties(self, weights: Weights) -> set[int]:
        """The results that depend on the order of equal values where PyTorch promises none, as `topk`'s indices do."""
        if not self.operators.selects:
            return set()
        _, inputs = next(self.slices(self.draw(0)))
        usual = self.run(inputs, weights, 0)
        try:
            with WithoutTieOrder():
                spoilt = self.run(inputs, weights, 0)
        except Exception:
            return set(range(len(usual)))
        return {index for index, pair in enumerate(zip(usual, spoilt, strict=True)) if not roughly_equal(*pair)}

    def _state(self, weights: Weights) -> Weights:
        """Copies of all that a call might update, so that no run affects the next."""
        attributes = tensor_attributes(self.model)
        return {
            name: value if name in self.parameters else value.clone() for name, value in (attributes | weights).items()
        }

    def _call(self, state: Weights, inputs: Sequence[Any], seed: int) -> Any:
        policy.seed_everything(seed)
        return functional_call(self.model, state, tuple(inputs))

    def _prepare(self, state: Weights, inputs: Inputs, seed: int) -> Callable[[], list[torch.Tensor]]:
        """A call that gives its results. Upstream gradients are drawn now, to be the same in every arithmetic."""
        if not (step := self.step):
            return lambda: flatten(self._call(state, inputs, seed))[0]
        inputs, layout = Upstream.split_off(inputs)
        upstream, parameters = step.upstream(seed, layout, self.settings.device), self._track(state)

        def take_step() -> list[torch.Tensor]:
            done = ForwardPass(lambda *x: flatten(self._call(state, x, seed))[0], inputs, parameters, step.leaves)
            gradients = done.gradients(upstream)
            results = [*done.outputs, *(gradients[leaf] for leaf in step.leaves), *(state[b] for b in step.buffers)]
            return [result.detach().to_dense() for result in results]

        return take_step

    def _track(self, state: Weights) -> Weights:
        """Makes leaves of the parameters that the problem trains, in `state`, and returns them."""
        trained = [name for name, parameter in self.model.named_parameters() if parameter.requires_grad]
        state |= {name: state[name].detach().requires_grad_() for name in trained}
        return {name: state[name] for name in trained}

    def _observe(self) -> None:
        """Learn what a call does: its cost, its outputs, what it overwrites, and whether it repeats itself."""
        inputs, state = self.draw(0), self._state(self.initial)
        given = tensors_of(inputs)
        self._observe_inputs(inputs)
        self.cost = Cost(input_bytes=size_of(inputs), weight_bytes=size_of(self.initial))
        versions = [tensor._version for tensor in given]
        output = self._call(state, inputs, 0)
        outputs, self.structure = flatten(output)
        if not outputs:
            raise ProblemError(f"Problem {self.problem.name} is unverifiable: forward() returns no tensor.")
        self.outputs = [dense_info(tensor) for tensor in outputs]
        self.returned, self.cost.output_bytes = len(outputs), size_of(outputs)
        self.overwritten = [index for index, tensor in enumerate(given) if tensor._version != versions[index]]
        buffers = self.initial.keys() - self.parameters
        self.updated_buffers = {name for name in buffers if not torch.equal(state[name], self.initial[name])}
        self.returns_views = bool(aliases(outputs, [], inputs, state))
        first = [tensor.clone() for tensor in outputs] if self.returns_views else outputs
        del inputs, given, output
        self.step = self._observe_step() if self.settings.backward else None
        inputs, self.operators = self.draw(0), Operators()
        call = self._prepare(state, inputs, 0)
        with Meter(self.cost), self.operators:
            second = call()[: self.returned]
        self.repeats = all(map(roughly_equal, first, second))
        self.aliases = aliases(second, outputs, inputs, state)

    def _observe_step(self) -> Step:
        """Learn which gradients there are, and add them and the updated buffers to the outputs."""
        state = self._state(self.initial)
        parameters = self._track(state)
        with noting_saved() as saved:
            done = ForwardPass.of_all(lambda *x: flatten(self._call(state, x, 0))[0], self.draw(0), parameters)
        self.cost.saved_values = sum(tensor.numel() for tensor in apart_from(saved, state.values()))
        upstream = done.ones()
        leaves = sorted(done.gradients(upstream), key=lambda leaf: isinstance(leaf, str))
        if not leaves:
            raise ProblemError(
                f"Problem {self.problem.name} has no backward pass: no gradient flows from an output to a float input "
                "or a parameter. Leave out --backward."
            )
        step = Step(self.outputs, list(upstream), leaves, sorted(self.updated_buffers))
        more = [*(done.leaves[leaf] for leaf in leaves), *(self.initial[name] for name in step.buffers)]
        self.outputs = self.outputs + [dense_info(tensor) for tensor in more]
        self.cost.output_bytes += size_of(more)
        return step

    def _observe_inputs(self, inputs: Inputs) -> None:
        given = tensors_of(inputs)
        self.example = tree_map_only(torch.Tensor, info, inputs)
        self.inputs = [info(tensor) for tensor in given]
        self.inputs_share_storage = shares_storage(given)
        self._has_views = self.inputs_share_storage or not all(map(is_plain, given))
        self.input_slots, self.separate_input_slots = lay_out_like(given), lay_out_like(given, separate=True)
        parameters = [self.initial[name] for name in sorted(self.parameters)]
        types = [tensor.dtype for tensor in given + parameters if tensor.is_floating_point() and tensor.itemsize > 1]
        self._drawn_as = types[0] if types else policy.cast(torch.zeros(()), self.settings).dtype
        self._working_eps = max(torch.finfo(dtype).eps for dtype in (*types, self._drawn_as, torch.float32))

    def _take(self, inputs: Inputs, rows: slice) -> Inputs:
        return tree_map_only(torch.Tensor, lambda t: t[rows] if t.shape[:1] == (self._batch,) else t, inputs)

    def _rows_per_slice(self) -> int | None:
        """Rows are independent if two of them give the same result alone as among four, the others changed."""
        self._batch = next((given.shape[0] for given in self.inputs if given.shape), 0)
        slices = self.cost.peak_bytes // max(SLICE_BYTES, 2 * self.cost.weight_bytes)
        if slices < 2 or self._batch < 4 or self._has_views or self.step:  # a weight's gradient needs every row
            return None
        if any(output.shape[:1] != [self._batch] for output in self.outputs):
            return None
        four = tree_map_only(torch.Tensor, torch.clone, self._take(self.draw(1), slice(4)))
        for tensor in tensors_of(four):
            if tensor.shape[:1] == (4,) and tensor.is_floating_point():
                tensor.sub_(0.5).mul_(4)[:2].mul_(3)  # away from any range in which the output is constant
        two = tree_map_only(torch.Tensor, lambda t: t[2:] if t.shape[:1] == (4,) else t, four)
        try:
            among, alone = (self.run(inputs, self.initial, 0, "float64") for inputs in (four, two))
        except Exception:
            return None
        pairs = zip(among, alone, strict=True)
        independent = all(a[2:].shape == b.shape and len(b) == 2 and roughly_equal(a[2:], b, 1e-9) for a, b in pairs)
        return max(1, self._batch // slices) if independent else None


def roughly_equal(first: torch.Tensor, second: torch.Tensor, tolerance: float = 1e-3) -> bool:
    """For two runs of the same code, which differ at most by the order of atomic additions."""
    if first.shape != second.shape:
        return False
    if torch.equal(first, second):
        return True
    first, second = (widen(at_least_fp32(tensor)).nan_to_num(0, 0, 0) * 1.0 for tensor in (first, second))
    return bool((first - second).norm() <= tolerance * first.norm())
