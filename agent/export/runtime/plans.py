"""How what a kernel saves gets from its forward pass to its backward pass, in one place of a graph.

At fixed sizes a trial run shows what is saved, and the forward operator returns just that. Any tape of those sizes
then serves any call, so both passes can be replayed from CUDA graphs. Where sizes vary, or a tape holds more than saved
tensors, the operator returns a ticket instead. The tape and its tensors live for as long as the ticket does.
"""

import hashlib
import itertools
import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from agent.export.runtime.launchers import Tensors, separated
from agent.export.runtime.steps import StepLauncher
from agent.export.runtime.tapes import SavedView, Tape, locate_saved
from agent.graph.blocks import apart_from_caller

Shapes = Sequence[Sequence[Any]]

PLANS: dict[str, "Plan"] = {}
_planned: dict[Any, "Plan"] = {}


def plan_for(launcher: StepLauncher, needs: Sequence[bool], shapes: Shapes) -> "Plan":
    """For operands of these shapes, of which those marked in `needs` get gradients. It may raise a kernel's error."""
    varies = any(not isinstance(size, int) and not size.node.expr.is_number for shape in shapes for size in shape)
    fixed = None if varies or launcher.may_fall_back else tuple(tuple(map(int, shape)) for shape in shapes)
    if (case := (launcher, tuple(needs), fixed)) not in _planned:
        plan = (fixed and FixedPlan.tried(launcher, needs, fixed)) or TicketPlan(launcher, needs)
        _planned[case] = PLANS[plan.key] = plan
    return _planned[case]


class Plan:
    """`forward` gives the launcher's results and then some extras. `backward` takes the `kept` ones among the operands
    and the results, and then the extras."""

    def __init__(self, launcher: StepLauncher, needs: Sequence[bool], kept: list[int], details: Any = None) -> None:
        self.launcher, self.needs, self.kept = launcher, tuple(needs), kept
        # The key is in the graph, so torch.compile's caches tell one plan from another.
        self.key = f"{launcher.key}-{hashlib.sha256(repr((self.needs, details)).encode()).hexdigest()[:16]}"

    def forward(self, operands: Tensors) -> Tensors:
        raise NotImplementedError

    def fake_extras(self, like: torch.Tensor) -> Tensors:
        raise NotImplementedError

    def backward(self, upstream: Tensors, given: Tensors, shapes: Shapes) -> Tensors:
        launcher, count = self.launcher, len(self.needs)
        kept = {
            n: launcher.conformed(n, each) if n < count else each for n, each in zip(self.kept, given, strict=False)
        }
        tape, views, own = self._reopen(given[len(self.kept) :])
        saved = [view.within(kept | own, launcher.device) for view in views]
        wanted = dict(itertools.compress(enumerate(shapes), self.needs))
        return launcher.backward(tape, saved, upstream, wanted, [*given, *own.values()])

    def _reopen(self, extras: Tensors) -> tuple[Tape, list[SavedView], dict[int, torch.Tensor]]:
        """With the bases that are the kernel's own, by their numbers."""
        raise NotImplementedError


class FixedPlan(Plan):
    def __init__(
        self, launcher: StepLauncher, needs: Sequence[bool], shapes: Shapes, views: list[SavedView], own: Tensors
    ) -> None:
        self._shapes, self._views, self._sizes = shapes, views, [len(each) for each in own]
        self._first_own = len(needs) + len(launcher.result_orders)
        kept = sorted({view.base for view in views if view.base is not None and view.base < self._first_own})
        super().__init__(launcher, needs, kept, (shapes, views, self._sizes))
        self._expected = self._outline(views)
        self._tapes: dict[Any, Tape] = {}  # by stream, since autograd runs a backward pass on its forward pass's

    @classmethod
    def tried(cls, launcher: StepLauncher, needs: Sequence[bool], shapes: Shapes) -> "FixedPlan | None":
        """None unless passes on different values save alike, and each into new memory on the device."""
        with apart_from_caller(launcher.device), launcher.running():
            other_tape, _, other_views, other_own = _fixed_pass(launcher, needs, launcher.made_up(shapes))
            tape, results, views, own = _fixed_pass(launcher, needs, operands := launcher.made_up(shapes))
            addresses = [each.data_ptr() for each in (*own, *other_own)]
            is_new = len(set(addresses)) == len(addresses) and all(each.device == launcher.device for each in own)
            if not (is_new and views == other_views and tape.can_replace(other_tape)):
                return None
            del other_own
            plan = cls(launcher, needs, shapes, views, own)
            plan._tapes[plan._stream()] = tape
            # Whatever the backward pass builds or keeps at its first call must stay out of a CUDA graph.
            kept = [[*operands, *results][number] for number in plan.kept]
            plan.backward(list(map(torch.ones_like, results)), [*kept, *own], shapes)
        return plan

    def forward(self, operands: Tensors) -> Tensors:
        conformed = list(itertools.starmap(self.launcher.conformed, enumerate(operands)))
        tape, results, views, own = _fixed_pass(self.launcher, self.needs, conformed)
        if self._outline(views) != self._expected or [len(each) for each in own] != self._sizes:
            raise RuntimeError(f"The kernel {self.launcher.kernel.name} saves other tensors than when it was compiled.")
        self._tapes[self._stream()] = tape
        return [*results, *own]

    def fake_extras(self, like: torch.Tensor) -> Tensors:
        return [like.new_empty(size, dtype=torch.uint8) for size in self._sizes]

    def _reopen(self, extras: Tensors) -> tuple[Tape, list[SavedView], dict[int, torch.Tensor]]:
        if self._stream() not in self._tapes:  # the forward pass was a replay from another stream
            with apart_from_caller(self.launcher.device):
                self.forward(self.launcher.made_up(self._shapes))
        return self._tapes[self._stream()], self._views, dict(enumerate(extras, self._first_own))

    def _outline(self, views: list[SavedView]) -> list[SavedView]:
        """Operands may share memory, so it does not matter in which of them a saved tensor was found. Nor does the
        stride of a dimension of size 1."""
        views = [replace(v, stride=tuple(s * (n > 1) for n, s in zip(v.shape, v.stride, strict=True))) for v in views]
        return [replace(v, base=0, offset=0) if v.base is not None and v.base < len(self.needs) else v for v in views]

    def _stream(self) -> Any:
        return torch.cuda.current_stream().cuda_stream if self.launcher.device.type == "cuda" else None


def _fixed_pass(
    launcher: StepLauncher, needs: Sequence[bool], operands: Tensors
) -> tuple[Tape, Tensors, list[SavedView], Tensors]:
    tape, results, saved = launcher.forward(operands, needs, may_fall_back=False)
    results = separated(results, launcher.result_orders, operands)
    views, own = locate_saved(saved, [*operands, *results])
    return tape, results, views, separated(own, [[0]] * len(own), [*operands, *results])


class TicketPlan(Plan):
    """The operands go through the graph, or it would use their memory for something else."""

    def __init__(self, launcher: StepLauncher, needs: Sequence[bool]) -> None:
        kept = [number for number, name in enumerate(launcher.names) if name not in launcher.statistics]
        super().__init__(launcher, needs, kept)  # the kernel sees only copies of the statistics
        self._numbers = itertools.count()
        self._held: dict[int, tuple[Tape, list[SavedView], dict[int, torch.Tensor]]] = {}

    def forward(self, operands: Tensors) -> Tensors:
        operands = list(itertools.starmap(self.launcher.conformed, enumerate(operands)))
        tape, results, saved = self.launcher.forward(operands, self.needs, may_fall_back=True)
        views, own = locate_saved(saved, operands)
        ticket = torch.tensor([number := next(self._numbers)], device="cpu")
        self._held[number] = tape, views, dict(enumerate(own, len(operands)))
        weakref.finalize(ticket.untyped_storage(), self._held.pop, number)
        return [*separated(results, self.launcher.result_orders, [*operands, *own]), ticket]

    def fake_extras(self, like: torch.Tensor) -> Tensors:
        return [like.new_empty(1, dtype=torch.int64, device="cpu")]

    def _reopen(self, extras: Tensors) -> tuple[Tape, list[SavedView], dict[int, torch.Tensor]]:
        if (number := int(extras[0])) not in self._held:
            raise RuntimeError(
                f"What the kernel {self.launcher.kernel.name} saved is gone, since a hook replaced it with a copy. "
                "Compile with dynamic=False."
            )
        return self._held[number]
