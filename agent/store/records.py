"""What is stored with a solution. docs/store.md describes the format."""

from datetime import datetime
from typing import Any

from pydantic import BaseModel, model_validator

from agent.llm.proposers.base import Usage
from agent.store.layout import FORMAT_VERSION
from evaluator import Problem, Settings, Verdict
from evaluator.facts import Machine
from evaluator.settings import Mode, Precision, Protocol
from evaluator.text import digest


class Contest(BaseModel):
    """Results compete only where all of this is the same."""

    problem: str
    problem_sha256: str  # of the text with the overrides written in, so it covers the shapes
    overrides: dict[str, Any]
    precision: Precision
    mode: Mode
    protocol: Protocol
    device: str
    backward: bool = False

    @classmethod
    def of(cls, problem: Problem, settings: Settings, machine: Machine) -> "Contest":
        conditions = settings.model_dump(include={"precision", "mode", "protocol", "backward"})
        return cls(
            problem=problem.name,
            problem_sha256=problem.digest,
            overrides=problem.overrides,
            device=machine.name,
            **conditions,
        )

    @property
    def key(self) -> str:
        parts = [self.problem, self.problem_sha256, self.precision, self.mode, self.protocol, self.device]
        return digest("\n".join([*parts, "backward"] if self.backward else parts))[:8]


class Origin(BaseModel):
    """Where a candidate came from."""

    author: str
    attempt: str = ""  # RUN/NUMBER
    parent: str | None = None  # the attempt that it was asked to improve or repair
    approach: str = ""
    rewrites: list[str] = []
    usage: Usage = Usage()


class Record(BaseModel):
    format_version: int = FORMAT_VERSION
    contest: Contest
    source_sha256: str
    inputs: list[str]
    outputs: list[str]
    floor_ms: float
    date: datetime
    origin: Origin
    machine: Machine
    verdict: Verdict

    @model_validator(mode="after")
    def _is_verified(self) -> "Record":
        if not self.verdict.verified:
            raise ValueError("only a verified candidate has a record")
        return self
