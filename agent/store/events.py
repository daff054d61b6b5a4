"""What happens in a run. The display, the run's log and resuming all read these."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field, TypeAdapter

from agent.store.records import Origin
from evaluator import Verdict


class Note(BaseModel):
    event: Literal["note"] = "note"
    text: str


class Activity(BaseModel):
    """What one strand of the run is doing now, or with no text that it is done. Shown, but not logged."""

    event: Literal["activity"] = "activity"
    strand: str
    text: str = ""


class Proposed(BaseModel):
    """The reply is on disk."""

    event: Literal["proposed"] = "proposed"
    number: int
    turn: int
    origin: Origin
    cut_off: bool = False


class Judged(BaseModel):
    event: Literal["judged"] = "judged"
    number: int
    source_sha256: str | None
    verdict: Verdict
    repeats: str | None = None  # the earlier attempt with the same source, whose verdict this is


class Settled(BaseModel):
    """The store has taken the candidate or not. Its last checks can change the verdict."""

    event: Literal["settled"] = "settled"
    number: int
    verdict: Verdict
    stored: str | None = None
    remark: str = ""


class Finished(BaseModel):
    event: Literal["finished"] = "finished"
    reason: str


Event = Annotated[Note | Activity | Proposed | Judged | Settled | Finished, Field(discriminator="event")]
EVENTS: TypeAdapter[Event] = TypeAdapter(Event)
