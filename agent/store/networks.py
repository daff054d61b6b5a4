"""networks/<id>.json holds what `optimize` found for one network: its regions, and its time before and after."""

from datetime import datetime, timezone
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field, PositiveFloat, ValidationError

from agent.store.files import slug, write_text
from agent.store.layout import FORMAT_VERSION
from agent.store.records import Contest
from evaluator import UsageError
from evaluator.limits import REPLY_BYTES
from evaluator.text import read_text

Variant = Literal["eager", "fused", "compile", "fused_compile"]
TITLES: dict[str, str] = {
    "eager": "eager",
    "fused": "eager, with the kernels",
    "compile": "torch.compile",
    "fused_compile": "torch.compile, with the kernels",
}


class RegionRecord(BaseModel):
    """A region, or work that no region can hold, which has no `problem`."""

    problem: str | None = None
    places: list[str]
    share: float = Field(ge=0, le=1.001)  # of the network's time in eager mode
    recoverable_ms: float = Field(0, ge=0)  # in all its places together
    contest: Contest | None = None
    run: str | None = None  # the search, which an unfinished `optimize` carries on
    time_ms: PositiveFloat | None = None  # of its best kernel, alone
    speedups: dict[str, float] = {}
    swapped: bool = False
    swapped_when_compiled: bool = False
    reason: str = ""


class NetworkRecord(BaseModel):
    """The latest result for one network, at one set of input shapes, on one device."""

    format_version: int = FORMAT_VERSION
    name: str
    key: str  # a digest of the network's structure, its inputs' shapes and the device
    device: str
    inputs: list[str]
    frozen: bool = False
    date: datetime = Field(default_factory=lambda: datetime.now(timezone.utc).replace(microsecond=0))
    finished: bool = False  # false while it runs, and where it was stopped or ran out of budget
    times_ms: dict[Variant, PositiveFloat] = {}
    regions: list[RegionRecord] = []
    notes: list[str] = []

    @property
    def id(self) -> str:
        return f"{slug(self.name)}-{slug(self.key)}"

    @property
    def speedups(self) -> dict[str, float]:
        return speedups_of({str(variant): time for variant, time in self.times_ms.items()})

    def path_in(self, workspace: Path) -> Path:
        return workspace / "networks" / f"{self.id}.json"

    def save(self, workspace: Path) -> None:
        write_text(self.path_in(workspace), self.model_dump_json(indent=1) + "\n")


def speedups_of(times: dict[str, float]) -> dict[str, float]:
    """With the kernels over eager mode and, compiled or not as is faster, over torch.compile."""
    if "eager" not in times:
        return {}
    fused = times.get("fused", times["eager"])
    speedups = {"eager": times["eager"] / fused}
    if "compile" in times:
        speedups["compile"] = times["compile"] / min(fused, times.get("fused_compile", times["compile"]))
    return speedups


def network_files(workspace: Path) -> list[Path]:
    return sorted(workspace.glob("networks/[!.]*.json"))


def load_network(path: Path) -> NetworkRecord:
    try:
        record = NetworkRecord.model_validate_json(read_text(path, REPLY_BYTES))
    except ValidationError:
        raise UsageError(f"{path} is damaged, so it is left out. Restore it, or run `optimize` again.") from None
    if record.format_version > FORMAT_VERSION:
        raise UsageError(f"{path} was written by a newer fusewright, so it is left out. Upgrade to read it.")
    return record
