"""Takes training steps with a runner's model."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from evaluator.device import policy
from evaluator.errors import Failure
from evaluator.numerics.layout import tensors_of
from evaluator.runner.messages import Contract, named_weights
from evaluator.runner.step import Forward, ForwardPass, Leaf, Step, Upstream, apart_from, leaf_name, noting_saved


class Trainer:
    """Every step starts from the buffers that the judge last wrote, and from weights that seem to have changed."""

    def __init__(self, model: nn.Module, contract: Contract, pairs: dict[str, str], device: str) -> None:
        self.contract = contract
        self._model, self._pairs, self._device = model, pairs, device
        self._start = {name: self._weight(name).detach().clone() for name in self._step.buffers}

    def note_written(self, own_name: str) -> None:
        for name, start in self._start.items():
            if self._pairs.get(name, name) == own_name:
                start.copy_(self._weight(name))

    def prepare(
        self, forward: Forward, inputs: list[Any], seed: int, frozen: Collection[Leaf] = ()
    ) -> Callable[[], list[torch.Tensor]]:
        """A step, which gives its results. The gradients of the `frozen` leaves are zeros."""
        inputs, layout = Upstream.split_off(inputs)
        upstream, parameters = self._step.upstream(seed, layout, self._device), self._parameters()
        wanted = [leaf for leaf in self._step.leaves if leaf not in frozen]
        idle = [weight for name, weight in parameters.items() if name in frozen and weight.requires_grad]
        weights = [weight for weight in named_weights(self._model).values() if not weight.is_inference()]
        self._restore_buffers()

        def step() -> list[torch.Tensor]:
            torch.autograd.graph.increment_version(weights)
            with _without_gradients(idle):
                done = ForwardPass(forward, inputs, parameters, wanted)
                return self._results(done, done.gradients(upstream), self._buffers(), frozen)

        return step

    def accumulate(
        self, forward: Forward, inputs: list[Any], seed: int, other_inputs: list[Any], other_first: bool
    ) -> list[torch.Tensor]:
        """Two forward passes, then their backward passes, into `.grad`. The other one's upstream gradients are zeros,
        so the results should be those of a lone step on `inputs`."""
        parameters, leaves = self._parameters(), self._step.leaves
        upstream = self._step.upstream(seed, Upstream.DENSE, self._device)
        zeros = {index: torch.zeros_like(gradient) for index, gradient in upstream.items()}

        def start(given: list[Any]) -> tuple[ForwardPass, list[torch.Tensor]]:
            self._restore_buffers()
            policy.seed_everything(seed)
            return ForwardPass(forward, given, parameters, leaves), [buffer.clone() for buffer in self._buffers()]

        try:
            if other_first:
                (other, _), (own, buffers) = start(other_inputs), start(inputs)
                other.accumulate(zeros)
                own.accumulate(upstream)
            else:
                (own, buffers), (other, _) = start(inputs), start(other_inputs)
                own.accumulate(upstream)
                other.accumulate(zeros)
            gradients = {leaf: tensor.grad for leaf, tensor in own.leaves.items() if tensor.grad is not None}
            return self._results(own, gradients, buffers)
        finally:
            self._model.zero_grad()

    def overwrites_upstream(self, forward: Forward, inputs: list[Any]) -> bool:
        given, drawn = (self._step.upstream(0, Upstream.DENSE, self._device) for _ in range(2))
        ForwardPass(forward, inputs, self._parameters(), self._step.leaves).gradients(given)
        return not all(map(torch.equal, given.values(), drawn.values()))

    def saved_bytes(self, forward: Forward, inputs: list[Any]) -> int:
        """Beyond the inputs, weights and outputs."""
        with noting_saved() as saved:
            outputs = ForwardPass(forward, inputs, self._parameters(), self._step.leaves).outputs
        lasting = [*tensors_of(inputs), *named_weights(self._model).values(), *outputs]
        return sum(tensor.untyped_storage().nbytes() for tensor in apart_from(saved, lasting))

    @property
    def _step(self) -> Step:
        assert self.contract.step
        return self.contract.step

    def _weight(self, name: str) -> torch.Tensor:
        if (weight := named_weights(self._model).get(self._pairs.get(name, name))) is None:
            raise Failure("rejected", f"ModelNew has no buffer `{name}`, which the reference updates in each step.")
        return weight

    def _parameters(self) -> dict[str, torch.Tensor]:
        own = named_weights(self._model)
        return {leaf: own[self._pairs[leaf]] for leaf in self._step.leaves if isinstance(leaf, str)}

    def _buffers(self) -> list[torch.Tensor]:
        return [self._weight(name).detach() for name in self._step.buffers]

    def _restore_buffers(self) -> None:
        """Through `.data`, as a pending backward pass may have saved one."""
        for name, start in self._start.items():
            self._weight(name).data.copy_(start)

    def _results(
        self,
        done: ForwardPass,
        gradients: dict[Leaf, torch.Tensor],
        buffers: list[torch.Tensor],
        frozen: Collection[Leaf] = (),
    ) -> list[torch.Tensor]:
        step = self._step
        if missing := [leaf_name(leaf) for leaf in step.leaves if leaf not in gradients and leaf not in frozen]:
            raise Failure(
                "incorrect",
                f"No gradient reaches {', '.join(missing[:8])}. Pass each float input and parameter to a "
                "torch.autograd.Function, whose backward() returns a gradient for it, even one that is all zeros.",
            )
        results = [output.detach() for output in done.outputs]
        more = [*map(gradients.get, step.leaves), *buffers]
        for tensor, wanted in zip(more, self.contract.outputs[len(results) :], strict=True):
            dtype = getattr(torch, wanted.dtype)  # a weight may have another type than its partner, or more 1s
            if tensor is None:
                tensor = torch.zeros(wanted.shape, dtype=dtype, device=self._device)
            results.append(tensor.to_dense().reshape(wanted.shape).to(dtype))
        return results


@contextmanager
def _without_gradients(parameters: list[torch.Tensor]) -> Iterator[None]:
    for parameter in parameters:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in parameters:
            parameter.requires_grad_(True)
