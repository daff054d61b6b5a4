"""The built-in fuser, which needs no model. It runs in a worker, since it traces the problem."""

from pydantic import BaseModel

from evaluator import Evaluator, Problem, Settings

AUTHOR = "fuser"


class FusedProgram(BaseModel):
    source: str
    approach: str
    rewrites: list[str]
    tuned_ms: float | None
    tuning: dict[str, list[float | None]]


class Fused(BaseModel):
    programs: list[FusedProgram]  # in the order in which to try them
    notes: list[str]


def fuse(evaluator: Evaluator, problem: Problem, settings: Settings) -> Fused:
    language = "triton" if settings.on_gpu else "cpp"
    evaluator.require("triton" if settings.on_gpu else "cpp", settings)
    return Fused.model_validate(
        evaluator.run_job("agent.fuser.job:fuse", problem=problem, settings=settings, language=language)
    )
