"""What `optimize` returns."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from torch import nn

from agent.export.runtime.kernels import Kernel
from agent.export.writing import file_text
from agent.report.formatting import printable
from agent.store.files import write_output
from agent.store.networks import TITLES, NetworkRecord, speedups_of
from evaluator import Verdict
from evaluator.text import shorten

_PLACES_NAMED = 3


@dataclass(frozen=True)
class PartResult:
    """What became of one region of the model, or of work that no region can hold."""

    places: list[str]
    share: float  # of the original model's time, in eager mode
    problem: str | None = None  # its name in the workspace
    verdict: Verdict | None = None  # on its best kernel, alone
    swapped: bool = False
    swapped_when_compiled: bool = False
    reason: str = ""  # why it stays as it is
    recoverable_ms: float = 0  # an estimate of how far its baseline lies above its floor, in all its places
    _in_training: bool = field(default=False, repr=False)

    def __str__(self) -> str:
        distinct = list(dict.fromkeys(self.places))
        more = f" and {len(distinct) - _PLACES_NAMED} more" if len(distinct) > _PLACES_NAMED else ""
        lines = [f"{self.share:4.0%}  {', '.join(distinct[:_PLACES_NAMED])}{more}"]
        if self.verdict:
            speedups = (f"{speedup:.2f}x {TITLES.get(name, name)}" for name, speedup in self.verdict.speedups.items())
            lines.append(f"{self.problem} alone: {self.verdict.time_ms:.4g} ms, {', '.join(speedups)}")
        elif self.problem:
            lines.append(f"{self.problem}: about {self.recoverable_ms:.3g} ms to recover")
        if self.swapped:
            when = " for calls without gradients" if self._in_training else ""
            lines.append(f"swapped in{when}{'' if self.swapped_when_compiled else ', except under torch.compile'}")
        else:
            lines.append(f"left as it is: {shorten(' '.join(self.reason.split()), 400)}")
        return "\n      ".join(lines)


@dataclass(frozen=True, repr=False)
class Optimized:
    """The model with its kernels, the measured times, and what became of each region."""

    model: nn.Module  # shares the original's parameters and buffers
    parts: list[PartResult]
    times_ms: dict[str, float]  # eager and compile; fused and fused_compile where any kernel is used
    device: str
    notes: list[str] = field(default_factory=list)
    _kernels: list[Kernel] = field(default_factory=list)
    _record: NetworkRecord | None = None
    _backward: bool = False

    @property
    def speedups(self) -> dict[str, float]:
        """Of `model`, over the original in eager mode. And, compiled if that is faster, over torch.compile."""
        return speedups_of(self.times_ms)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file that needs no fusewright and holds no weights. Its `patch(model)` uses the same kernels."""
        write_output(Path(path), file_text(self._kernels, bool(self._record and self._record.frozen)))

    def __repr__(self) -> str:
        passes = "forward and backward" if self._backward else "without gradients"
        lines = [f"The whole model, on {self.device}, {passes}"]
        for name, title in TITLES.items():
            if time := self.times_ms.get(name):
                others = [other for other in ("eager", "compile") if other != name and other in self.times_ms]
                ratios = "".join(f"  {self.times_ms[other] / time:.2f}x {TITLES[other]}" for other in others)
                lines.append(f"  {title:32}{time:9.4g} ms{ratios}")
            elif name == "fused" or (name == "fused_compile" and "compile" in self.times_ms):
                lines.append(f"  {title:32}the same, since none is used")
        parts = ["", "Its regions, by their share of the time", *map(str, self.parts)] if self.parts else []
        return printable("\n".join([*lines, *self.notes, *parts]))
