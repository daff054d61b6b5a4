"""What `optimize` returns."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from torch import nn

from agent.export.runtime.swaps import Swap
from agent.export.writing import file_text
from agent.report.formatting import printable
from agent.store.files import write_output
from evaluator import Verdict
from evaluator.text import shorten

_TITLES = {
    "eager": "eager",
    "fused": "eager, with the kernels",
    "compile": "torch.compile",
    "fused_compile": "torch.compile, with the kernels",
}
_PLACES_NAMED = 3


@dataclass(frozen=True)
class PartResult:
    places: list[str]
    share: float  # of the original model's time, in eager mode
    problem: str | None = None  # its name in the workspace
    verdict: Verdict | None = None  # on its best kernel, alone
    swapped: bool = False
    swapped_when_compiled: bool = False
    reason: str = ""  # why it stays as it is

    def __str__(self) -> str:
        more = f" and {len(self.places) - _PLACES_NAMED} more" * (len(self.places) > _PLACES_NAMED)
        lines = [f"{self.share:4.0%}  {', '.join(self.places[:_PLACES_NAMED])}{more}"]
        if self.verdict:
            speedups = (f"{speedup:.2f}x {_TITLES.get(name, name)}" for name, speedup in self.verdict.speedups.items())
            lines.append(f"{self.problem} alone: {self.verdict.time_ms:.4g} ms, {', '.join(speedups)}")
        if self.swapped:
            lines.append("swapped in" + ", except under torch.compile" * (not self.swapped_when_compiled))
        else:
            lines.append(f"left as it is: {shorten(' '.join(self.reason.split()), 400)}")
        return "\n      ".join(lines)


@dataclass(frozen=True, repr=False)
class Optimized:
    model: nn.Module  # shares the original's parameters and buffers
    parts: list[PartResult]
    times_ms: dict[str, float]  # eager and compile; fused and fused_compile where any kernel is used
    device: str
    notes: list[str] = field(default_factory=list)
    _swaps: list[Swap] = field(default_factory=list)

    @property
    def speedups(self) -> dict[str, float]:
        """Of `model`, over the original in eager mode. And, compiled if that is faster, over torch.compile."""
        times = self.times_ms
        fused = times.get("fused", times["eager"])
        speedups = {"eager": times["eager"] / fused}
        if "compile" in times:
            speedups["compile"] = times["compile"] / min(fused, times.get("fused_compile", times["compile"]))
        return speedups

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file that needs no fusewright and holds no weights. Its `patch(model)` makes the same swaps."""
        write_output(Path(path), file_text(self._swaps))

    def __repr__(self) -> str:
        lines = [f"The whole model, on {self.device}"]
        for name, title in _TITLES.items():
            if time := self.times_ms.get(name):
                others = [other for other in ("eager", "compile") if other != name and other in self.times_ms]
                ratios = "".join(f"  {self.times_ms[other] / time:.2f}x {_TITLES[other]}" for other in others)
                lines.append(f"  {title:32}{time:9.4g} ms{ratios}")
            elif name == "fused" or (name == "fused_compile" and "compile" in self.times_ms):
                lines.append(f"  {title:32}the same, since none is used")
        parts = ["", "Its parts, by their share of the time", *map(str, self.parts)] if self.parts else []
        return printable("\n".join([*lines, *self.notes, *parts]))
