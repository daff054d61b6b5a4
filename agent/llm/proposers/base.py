"""The one interface between the search and a model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from pydantic import BaseModel

from evaluator import FusewrightError


class ServiceError(FusewrightError):
    """The model's service, or the command that stands for it, failed for good."""


class PromptTooLong(ServiceError):
    """A shorter prompt may pass."""


def affects_every_problem(error: FusewrightError) -> bool:
    return isinstance(error, ServiceError) and not isinstance(error, PromptTooLong)


class Usage(BaseModel):
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float | None = None  # in the currency of the provider or of the user's prices

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        costs = [cost for cost in (self.cost, other.cost) if cost is not None]
        return Usage(
            input_tokens=self.input_tokens + other.input_tokens,
            output_tokens=self.output_tokens + other.output_tokens,
            cost=sum(costs) if costs else None,
        )


@dataclass(frozen=True)
class Tool:
    """Something that a model may try on a draft before it replies. `use` takes the source and gives the answer."""

    name: str
    description: str
    use: Callable[[str], str]


@dataclass
class ToolCall:
    id: str = ""
    name: str = ""
    arguments: str = ""
    extras: dict[str, Any] = field(default_factory=dict)  # Gemini wants its signatures back


@dataclass
class Reply:
    text: str = ""
    reasoning: str = ""
    cut_off: bool = False
    usage: Usage = field(default_factory=Usage)
    calls: list[ToolCall] = field(default_factory=list)


Progress = Callable[[str], None]


class Proposer(Protocol):
    author: str

    def propose(self, prompt: str, progress: Progress, tools: Sequence[Tool] = ()) -> Reply:
        """May be called from several threads at once. One that can't use tools ignores them."""

    def close(self) -> None:
        """End whatever is still running."""
