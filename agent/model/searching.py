"""Searches on the parts, within one budget."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from agent.export import harness
from agent.export.describing import kernel_of
from agent.export.runtime.layouts import layouts_in
from agent.export.runtime.swaps import Swap
from agent.export.vetting import Vetted, first_that_holds
from agent.export.writing import file_text
from agent.llm.proposers.base import Proposer, affects_every_problem
from agent.llm.proposers.choice import open_proposer
from agent.model.finding import Part
from agent.options import Options
from agent.search.budget import Budget
from agent.search.jobs import Job, Jobs, job_count
from agent.search.loop import Search
from agent.search.session import Session
from agent.store.events import Event, Note
from agent.store.runs import Run
from evaluator import FusewrightError, MachineError, Problem


@dataclass(frozen=True)
class Found:
    vetted: Vetted
    swaps: list[Swap]


class PartSearch:
    def __init__(self, options: Options, tf32: dict[str, bool], say: Callable[[str], None]) -> None:
        self._options, self._tf32, self._say, self._budget = options, tf32, say, Budget(options)

    def carry_out(self, tasks: list[tuple[Part, Problem]]) -> dict[str, Found | str]:
        """By part: its kernel, or why it has none."""
        outcomes: dict[str, Found | str] = {}
        faults: list[MachineError] = []

        def work(job: Job, task: tuple[Part, Problem]) -> None:
            part, problem = task
            try:
                outcomes[part.name] = self._search(job, part, problem, proposer)
            except FusewrightError as error:
                if affects_every_problem(error):
                    raise
                outcomes[part.name] = str(error)
                faults.extend([error] if isinstance(error, MachineError) else [])

        count = job_count(self._options, len(tasks))
        with open_proposer(self._options) as proposer, Jobs(self._options, count) as jobs:
            if tasks:
                jobs.machine()
            jobs.work_through(tasks, work)
        if faults and len(faults) == len(tasks):  # such as a missing compiler
            raise faults[0]
        return outcomes

    def _search(self, job: Job, part: Part, problem: Problem, proposer: Proposer | None) -> Found | str:
        if self._budget.out_of_time:
            return self._budget.limits_reached()[0]
        self._say(f"Searching on {part.name}, {part.share:.0%} of the time")
        conditions = {"precision": part.precision, "mode": "default" if part.training else "eval"}
        session = Session(job.venue, problem, job.options.model_copy(update=conditions), resize=False)
        job.venue.require(session.backend, session.settings)
        vetted = "" if proposer else first_that_holds(session, session.stored())  # the fuser would write the same again
        if not isinstance(vetted, Vetted):
            notes: list[str] = []

            def listen(_: Run, event: Event) -> None:
                if isinstance(event, Note):
                    notes.append(event.text)

            Search(session, run := session.start_run(listen), proposer, self._budget).carry_out()
            if not session.stored():
                failures = [f"its kernel is {a.verdict.status}: {a.verdict.reason}" for a in run.attempts if a.verdict]
                return next(iter([*failures[-1:], *notes]), "no kernel was written")
            vetted = first_that_holds(session, session.stored(), run)
        if not isinstance(vetted, Vetted):
            return vetted
        swaps = self._swaps(part, vetted)
        if (
            session.settings.on_gpu
            and not harness.in_cuda_graph(session, file_text(swaps[:1]), 0, patched=False).verified
        ):
            swaps = self._swaps(part, vetted := replace(vetted, any_stream=False))
        return Found(vetted, swaps)

    def _swaps(self, part: Part, vetted: Vetted) -> list[Swap]:
        traced, call = part.traced, part.places[0].call
        inputs, outputs = layouts_in(call.takes), layouts_in(call.returns)
        returns = outputs if len(outputs) > 1 else outputs[0]
        kernel = kernel_of(vetted, None, traced.weights, traced.parameters, traced.updated, returns, inputs, self._tf32)
        return [Swap(kernel, p.path, p.chain, p.outlines, p.weights, p.call.takes, p.call.returns) for p in part.places]
