"""From a stored solution to a file that has been tested the way production runs it."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from agent.export import harness
from agent.export.vetting import Vetted, first_that_holds
from agent.options import Options
from agent.search.budget import Budget
from agent.search.loop import Search
from agent.search.session import Session
from agent.store.solutions import Solution
from evaluator import FusewrightError, Venue, Verdict
from evaluator.text import shorten

logger = logging.getLogger("fusewright")


class NotExported(FusewrightError):
    exit_code = 1


@dataclass(frozen=True)
class Export:
    text: str
    shapes: list[tuple[Session, Vetted]]


def export(
    venue: Venue, solution: Solution, shapes: list[dict[str, Any]], options: Options, say: Callable[[str], None]
) -> Export:
    """`shapes` are overrides, each for one more shape."""
    contest = solution.record.contest
    mode, case = (contest.mode, "as a training step") if contest.backward else ("eval", "in eval mode")
    conditions = {"precision": contest.precision, "mode": mode, "protocol": "strict", "backward": contest.backward}
    options = options.model_copy(update=conditions | {"backend": None, "fuser": True})
    problems = [solution.problem().with_overrides(shape) for shape in [{}, *shapes]]
    sessions = [Session(venue, p, options, resize=False) for p in {p.digest: p for p in problems}.values()]
    kernels: list[Vetted] = []

    def write() -> str:
        cases = [(session.problem, vetted) for session, vetted in zip(sessions, kernels, strict=False)]
        return venue.run_job("agent.export.job:write", cases=cases, frozen=options.frozen)

    for number, session in enumerate(sessions):
        say(f"Verifying {case}, on {', '.join(map(str, session.description.inputs))}")
        kernels.append(_kernel_for(session, solution))
        text = write()
        in_cuda_graph = session.settings.on_gpu and not contest.backward  # the judge can't replay a backward pass
        say("Testing under torch.compile" + (" and in a CUDA graph" if in_cuda_graph else ""))
        _require(harness.under_compile(session, text, number), "under torch.compile")
        if in_cuda_graph and not harness.in_cuda_graph(session, text, number, may_fall_back=False).verified:
            logger.warning("The kernel fails in a CUDA graph, so it will run only on the default stream.")
            kernels[number] = replace(kernels[number], any_stream=False)
            _require(harness.in_cuda_graph(session, text := write(), number, may_fall_back=True), "in a CUDA graph")
    return Export(text, list(zip(sessions, kernels, strict=True)))


def _kernel_for(session: Session, chosen: Solution) -> Vetted:
    """The chosen solution or one like it. A kernel is often written for one shape or mode, so the fuser stands by."""
    same_shape = chosen.record.contest.problem_sha256 == session.problem.digest
    found = first_that_holds(session, [chosen, *session.stored()] if same_shape else [*session.stored(), chosen])
    if isinstance(found, Vetted):
        return found
    if session.settings.backward:
        raise NotExported(f"No kernel holds as a training step at this shape: {found}")
    logger.info("%s. So the fuser writes a kernel for this case.", found.rstrip("."))
    run = session.start_run(lambda *_: None)
    Search(session, run, None, Budget(session.options)).carry_out()
    if isinstance(fused := first_that_holds(session, session.stored(), run), Vetted):
        return fused
    sizes = "".join(f" --set {name}={value!r}".replace(", ", ",") for name, value in session.problem.overrides.items())
    raise NotExported(f"No kernel holds in eval mode at this shape. Search for one with `run --mode eval{sizes}`.")


def _require(verdict: Verdict, where: str) -> None:
    if not verdict.verified:
        raise NotExported(
            f"The file is {verdict.status} {where}, so it was not written:\n{shorten(verdict.reason, 1500)}"
        )
