"""Serves the loop over the Model Context Protocol, so that a user's coding agent can be the model."""

import asyncio
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations
from pydantic import Field

from agent.options import Options
from agent.report.attempts import attempt_line
from agent.search import manual
from agent.search.session import Session
from agent.search.venues import open_venue
from agent.store import catalogue
from agent.store.events import Activity, Event
from agent.store.leaderboard import Leaderboard, read_entry
from agent.store.runs import Run, find_run
from agent.store.solutions import load_solution
from evaluator import FusewrightError, UsageError, Venue
from evaluator.limits import REPLY_BYTES
from evaluator.settings import Precision
from evaluator.text import read_text

_INSTRUCTIONS = """\
fusewright judges faster replacements for PyTorch modules. You write the kernels. Call `prompt` for a problem, \
write the file that it asks for, and `submit` it. Then call `prompt` again: it has the verdict, the profile and what \
to try next. The fastest verified kernel is stored."""
_PROGRESS_SECONDS = 2
_FILTERS = ("device", "backend", "precision", "mode", "protocol", "overrides")

T = TypeVar("T")
ProblemName = Annotated[str, Field(description="A name that `problems` lists, or the path of a problem file.")]
BackendChoice = Annotated[Literal["cuda", "triton", "cpp"] | None, Field(description="The language to write in.")]
PrecisionChoice = Annotated[Precision | None, Field(description="The lowest precision allowed.")]
Overrides = Annotated[dict[str, Any] | None, Field(description='Constants to replace, as in {"batch_size": 8}.')]


def serve(options: Options) -> None:
    # The evaluator judges one candidate at a time, so calls that need it queue for one thread.
    with open_venue(options) as evaluator, ThreadPoolExecutor(1) as queue:
        tools = _Tools(options, evaluator, queue)
        server = MCPServer("fusewright", instructions=_INSTRUCTIONS, log_level="WARNING")
        for tool in (tools.problems, tools.prompt, tools.leaderboard, tools.show):
            server.add_tool(tool, annotations=ToolAnnotations(read_only_hint=True), structured_output=False)
        server.add_tool(tools.submit, structured_output=False)
        server.run("stdio")


class _Tools:
    """The docstrings of the public methods are what the agent reads."""

    def __init__(self, options: Options, evaluator: Venue, queue: Executor) -> None:
        self._options, self._evaluator, self._queue = options, evaluator, queue

    def problems(self) -> dict[str, Any]:
        """List the built-in problems, and the regions that `optimize` found in the user's networks."""
        with _tool_errors():
            listed = catalogue.summaries(self._options.workspace)
            return {"problems": {entry["problem"]: entry["summary"] for entry in listed}}

    async def prompt(
        self,
        context: Context,
        problem: ProblemName,
        backend: BackendChoice = None,
        precision: PrecisionChoice = None,
        overrides: Overrides = None,
    ) -> str:
        """Get the task: the module, the device, the rules, feedback on earlier attempts, and what to try next."""
        chosen = {"backend": backend, "precision": precision}
        return await self._queued(context, lambda _: manual.next_prompt(self._session(problem, overrides, chosen)))

    async def submit(
        self,
        context: Context,
        problem: ProblemName,
        source: Annotated[str | None, Field(description="Python that defines ModelNew, or a whole reply.")] = None,
        file: Annotated[str | None, Field(description="Instead of source: the path of a file that holds it.")] = None,
        author: Annotated[str | None, Field(description="Your model's name, for the record.")] = None,
        precision: PrecisionChoice = None,
        overrides: Overrides = None,
    ) -> dict[str, Any]:
        """Build, check and time a candidate, and store it if it is the best. This can take minutes.

        Give the same precision and overrides as to `prompt`. Only the status `verified` has times.
        """
        chosen = {"author": author, "precision": precision}

        def judge(report: Callable[[str], None]) -> dict[str, Any]:
            def listen(_: Run, event: Event) -> None:
                if isinstance(event, Activity) and event.text:
                    report(event.text)

            reply = _reply(source, file)
            run = manual.submit(self._session(problem, overrides, chosen), [reply], listen)
            return attempt_line(run, run.attempts[0])

        return await self._queued(context, judge)

    def leaderboard(self, problem: str | None = None) -> dict[str, Any]:
        """List the best stored solution of each problem or, given a problem, all of its solutions."""
        with _tool_errors():
            return {"solutions": Leaderboard(self._options.workspace).rows(problem, **self._filters())}

    def show(self, name: Annotated[str, Field(description="A problem, a solution's path or a run.")]) -> dict[str, Any]:
        """Get a stored solution's source and results, or a run's attempts."""
        with _tool_errors():
            if folder := find_run(self._options.workspace, name):
                run = Run.open(folder)
                return {"attempts": [attempt_line(run, attempt) for attempt in run.attempts if attempt.settled]}
            solution = load_solution(Leaderboard(self._options.workspace).one(name, **self._filters()))
            kernels = [kernel.model_dump() for kernel in solution.record.verdict.kernels]
            return read_entry(solution.folder).line | {"kernels": kernels, "source": solution.source()}

    def _filters(self) -> dict[str, Any]:
        return {name: getattr(self._options, name) for name in _FILTERS if name in self._options.model_fields_set}

    def _session(self, name: str, overrides: dict[str, Any] | None, chosen: dict[str, Any]) -> Session:
        """What the call chooses comes first, then what the problem declares, then the server's options."""
        listed = catalogue.load(name, self._options.workspace)
        changes = listed.defaults | {name: value for name, value in chosen.items() if value is not None}
        options = self._options.model_copy(update=changes | {"overrides": self._options.overrides | (overrides or {})})
        problem = listed.problem.with_overrides(options.overrides)
        return Session(self._evaluator, problem, options, resize=not listed.keeps_sizes)

    async def _queued(self, context: Context, work: Callable[[Callable[[str], None]], T]) -> T:
        """Report progress all the while, because clients give up on a call that stays silent."""
        stages, start = ["waiting for the evaluator"], time.monotonic()

        def begin() -> T:
            stages.append("measuring the problem")
            return work(stages.append)

        result = asyncio.wrap_future(self._queue.submit(begin))
        try:
            while not result.done():
                await context.report_progress(time.monotonic() - start, message=stages[-1])
                await asyncio.wait([result], timeout=_PROGRESS_SECONDS)
        finally:
            result.cancel()  # a cancelled call leaves the queue; one that has begun is still recorded
        with _tool_errors():
            return result.result()


def _reply(source: str | None, file: str | None) -> str:
    if source is not None and file is None:
        return source
    if source is not None or file is None:
        raise UsageError("Give either `source` or `file`.")
    if not (path := Path(file).expanduser()).is_file():
        raise UsageError(f"There is no file {path.absolute()}.")
    return read_text(path, REPLY_BYTES)


@contextmanager
def _tool_errors() -> Iterator[None]:
    """The SDK hides the text of any other exception from the client."""
    try:
        yield
    except FusewrightError as error:
        raise ToolError(str(error)) from None
