"""The judge's side of a model that runs in another process."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from pydantic import BaseModel, Field, FiniteFloat, TypeAdapter, ValidationError
from torch.utils._pytree import tree_map_only

from evaluator.device.base import Device
from evaluator.device.shared_memory import POISON, SharedMemory, Slot, lay_out
from evaluator.errors import Failure
from evaluator.judge.reference import CONSTRUCTION_SEED, Inputs, Reference, Weights
from evaluator.judge.weights import pair
from evaluator.numerics.layout import distinct, shares_storage, tensors_of
from evaluator.numerics.tensors import dense_info, info, take
from evaluator.process.worker import Worker
from evaluator.runner.messages import Contract, WeightInfo

T = TypeVar("T")


class Report(BaseModel):
    """What a runner claims about a call."""

    milliseconds: float = Field(gt=0, allow_inf_nan=False)
    memory: int | None


@dataclass(frozen=True)
class Call:
    """One call of a runner, with its results at the positions that were asked for."""

    report: Report
    round_trip_ms: float  # by the judge's own clock
    positions: list[torch.Tensor]
    samples: list[torch.Tensor]


class Stage:
    """The shared memory, laid out for one problem. Weights pass through it one at a time, between calls."""

    def __init__(
        self, reference: Reference, device: Device, at_least: int = 0, arena: SharedMemory | None = None
    ) -> None:
        """Takes new shared memory of `at_least` bytes, unless given an `arena` that has `bytes_needed`."""
        self.reference, self.device = reference, device
        output_slots = _output_slots(reference)
        self._end = output_slots[-1].next_offset
        size = max(at_least, self.bytes_needed(reference))
        self.arena = arena or SharedMemory(device, device.share_memory(size), size)
        self.contract = Contract(reference.structure, reference.outputs, output_slots, self.arena.size, reference.step)
        self._place_inputs(reference.input_slots)
        self._outputs = [self.arena.view(slot) for slot in output_slots]

    @staticmethod
    def bytes_needed(reference: Reference) -> int:
        weights = (lay_out([info(weight)])[0] for weight in reference.initial.values())
        return max(slot.next_offset for slot in (_output_slots(reference)[-1], *weights))

    @property
    def results(self) -> list[torch.Tensor]:
        return self._outputs + [self.inputs[index] for index in self.reference.overwritten]

    def fill(self, inputs: Inputs) -> Inputs:
        """Wipe the last runner's outputs and put the inputs in. Returns them with slots in place of tensors."""
        reference, given = self.reference, tensors_of(inputs)
        if reference.inputs_share_storage:
            self._place_inputs(reference.input_slots if shares_storage(given) else reference.separate_input_slots)
        self.arena.poison(self._end)
        for view, tensor in zip(self.inputs, given, strict=True):
            target = distinct(view)
            target.copy_(tensor if target.shape == view.shape else distinct(tensor))
        slots = iter(self.input_slots)
        return tree_map_only(torch.Tensor, lambda _: next(slots), inputs)

    def is_untouched_around(self, slot: Slot) -> bool:
        """Whether the guards of an input's storage, and any gaps between its values, still hold the poison."""
        if not self.arena.guards_intact(slot):
            return False
        if slot.size == slot.info.numel * slot.dtype.itemsize:
            return True
        rest = self.arena.storage(slot).clone()
        for other in self.input_slots:
            if other.offset == slot.offset:
                size = other.dtype.itemsize
                strides = [step * size for step in other.info.stride]
                rest.as_strided([*other.info.shape, size], [*strides, 1], other.start * size).fill_(POISON)
        return bool((rest == POISON).all())

    def _place_inputs(self, slots: list[Slot]) -> None:
        self.input_slots, self.inputs = slots, [self.arena.view(slot) for slot in slots]


class RunnerHandle:
    """Gives orders to a runner, whose process is stopped whenever it has no request to answer."""

    def __init__(self, worker: Worker, stage: Stage) -> None:
        self.worker, self._stage = worker, stage
        self._written: Weights = {}
        arguments = {"contract": stage.contract, "arguments": stage.reference.init_arguments, "seed": CONSTRUCTION_SEED}
        self.weights = self.ask("attach", list[WeightInfo], descriptor=stage.arena.descriptor, **arguments)
        strict = stage.reference.settings.protocol == "strict"
        self.pairs = pair(stage.reference.weight_infos, self.weights) if strict else {}
        if stage.reference.step:
            self.tell("start_training", pairs=self.pairs)

    def ask(self, method: str, answer_type: type[T], **arguments: Any) -> T:
        with self._running():
            return _parse(answer_type, self.worker.call(method, **arguments))

    def tell(self, method: str, **arguments: Any) -> None:
        with self._running():
            self.worker.call(method, **arguments)

    def move_to(self, stage: Stage) -> None:
        """Go on with the same model at other sizes, in the same shared memory."""
        if stage is not self._stage:
            self._stage = stage
            self.tell("expect", contract=stage.contract)

    def write(self, weights: Weights) -> None:
        for ours, theirs in self.pairs.items():
            if self._written.get(ours) is not weights[ours]:
                (slot,) = lay_out([dense_info(weights[ours])])
                self._stage.arena.view(slot).copy_(weights[ours])
                self.tell("write_weight", name=theirs, slot=slot)
                self._written[ours] = weights[ours]

    def forget(self, names: Iterable[str]) -> None:
        """The model has changed these weights itself, so the next `write` must not skip them."""
        for name in names:
            self._written.pop(name, None)

    def call(self, inputs: Inputs, seed: int, positions: list[torch.Tensor] | None = None, **options: Any) -> Call:
        """Run on a cold cache. The results are sampled before the judge's clock stops, so late work is of no use."""
        stage = self._stage
        slots = stage.fill(inputs)
        stage.device.flush_cache()
        stage.device.spread_threads(self.worker.pid)
        with self._running():
            start = time.perf_counter()
            answer = self.worker.call("call", inputs=slots, seed=seed, **options)
        samples = [take(result, chosen) for result, chosen in zip(stage.results, positions or [], strict=False)]
        stage.device.synchronize()
        round_trip = (time.perf_counter() - start) * 1e3
        return Call(_parse(Report, answer), round_trip, positions or [], samples)

    def launch_time(self, inputs: Inputs, **options: Any) -> float:
        return self.ask("launch_time", FiniteFloat, inputs=self._stage.fill(inputs), **options)

    def saved_bytes(self, inputs: Inputs, **options: Any) -> int:
        return self.ask("saved_bytes", int, inputs=self._stage.fill(inputs), **options)

    @contextmanager
    def _running(self) -> Iterator[None]:
        self._stage.device.synchronize()
        self.worker.resume()
        try:
            yield
        finally:
            self.worker.pause()


def _output_slots(reference: Reference) -> list[Slot]:
    outputs = [torch.empty(out.shape, dtype=getattr(torch, out.dtype), device="meta") for out in reference.outputs]
    after = max((slot.next_offset for slot in reference.separate_input_slots), default=0)
    return lay_out([info(tensor) for tensor in outputs], after)


def _parse(answer_type: type[T], answer: Any) -> T:
    try:
        return TypeAdapter(answer_type).validate_python(answer)
    except ValidationError:
        raise Failure(
            "rejected", "The candidate interfered with the evaluator: its process gave an impossible answer."
        ) from None
