"""The built-in fuser, which needs no model. It runs in a worker, since it traces the problem."""

from pydantic import BaseModel

from evaluator import Problem, Settings, Venue
from evaluator.errors import WorkerError
from evaluator.verdict import Backend

AUTHOR = "fuser"


class FusedProgram(BaseModel):
    """The source of a `ModelNew`, how the fuser came to it, and its rough time on a GPU."""

    source: str
    approach: str
    rewrites: list[str]
    tuned_ms: float | None


class Fused(BaseModel):
    """What the fuser offers for a problem. `notes` say what it left out, and why."""

    programs: list[FusedProgram]  # in the order in which to try them
    notes: list[str]


def fuse(evaluator: Venue, problem: Problem, settings: Settings, max_extra_memory: float | None = None) -> Fused:
    """A fault in the fuser is a note and not an error, so that a model can still take its turns."""
    language: Backend = "triton" if settings.on_gpu else "cpp"
    evaluator.require(language, settings)
    try:
        job = {"problem": problem, "settings": settings.on_one_device(), "language": language}
        answer = evaluator.run_job("agent.fuser.job:fuse", **job, max_extra_memory=max_extra_memory)
    except WorkerError as error:
        return Fused(
            programs=[], notes=[f"The fuser declined, after a fault of its own: {str(error).splitlines()[-1]}"]
        )
    return Fused.model_validate(answer)
