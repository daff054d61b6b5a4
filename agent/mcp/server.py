"""Serves the loop over the Model Context Protocol, so that a user's coding agent can be the model."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations
from pydantic import Field

from agent.mcp.calls import Answer, Calls, Report
from agent.options import Options
from agent.report.attempts import attempt_line
from agent.search import manual, tools
from agent.search.session import Session, candidate_in
from agent.search.venues import open_venue
from agent.store import catalogue
from agent.store.events import Activity, Event
from agent.store.leaderboard import Leaderboard, read_entry
from agent.store.runs import Run, find_run
from agent.store.solutions import load_solution
from evaluator import FusewrightError, Problem, UsageError, Venue
from evaluator.languages import LANGUAGES
from evaluator.limits import REPLY_BYTES
from evaluator.settings import Precision
from evaluator.text import read_text

_INSTRUCTIONS = """\
fusewright judges faster replacements for PyTorch modules. You write the kernels. Call `prompt` for a problem, \
write the file that it asks for, and `submit` it. Then call `prompt` again: it has the verdict, the profile and what \
to try next. The fastest verified kernel is stored. `check` compiles a file in seconds, and `profile` measures it \
without recording it. These four can take minutes: if your calls have a time limit, pass `wait_seconds`, and call \
`result` for as long as the status is `running`."""
_POLL_SECONDS = 45  # many clients stop waiting at 60
_FILTERS = ("device", "backend", "precision", "mode", "protocol", "backward", "overrides")

ProblemName = Annotated[str, Field(description="A name that `problems` lists, or the path of a problem file.")]
BackendChoice = Annotated[
    str | None,
    Field(
        pattern=f"^({'|'.join(LANGUAGES)})$",
        description="The one language to write in. Default: any that the machine builds.",
    ),
]
PrecisionChoice = Annotated[Precision | None, Field(description="The lowest precision allowed.")]
Backward = Annotated[bool | None, Field(description="Judge a training step: forward, and every gradient.")]
Overrides = Annotated[dict[str, Any] | None, Field(description='Constants to replace, as in {"batch_size": 8}.')]
Source = Annotated[str | None, Field(description="Python that defines ModelNew, or a whole reply.")]
File = Annotated[str | None, Field(description="Instead of source: the path of a file that holds it.")]
Tidy = Annotated[bool | None, Field(description="The task is to tidy the best kernel, which is stored if no slower.")]
Wait = Annotated[
    float | None,
    Field(ge=0, description=f"Answer after this long, such as {_POLL_SECONDS}, with a call to give to `result`."),
]


def serve(options: Options) -> None:
    # The evaluator judges one candidate at a time, so calls that need it queue for one thread.
    with open_venue(options) as evaluator, ThreadPoolExecutor(1) as queue:
        tools = _Tools(options, evaluator, Calls(queue))
        server = MCPServer("fusewright", instructions=_INSTRUCTIONS, log_level="WARNING")
        for reader in (tools.problems, tools.leaderboard, tools.show, tools.result):
            server.add_tool(reader, annotations=ToolAnnotations(read_only_hint=True), structured_output=False)
        # These run the files that they are given, so a client must not approve them unasked.
        for runner in (tools.prompt, tools.check, tools.profile, tools.submit):
            server.add_tool(runner, annotations=ToolAnnotations(read_only_hint=False), structured_output=False)
        server.run("stdio")


class _Tools:
    """The docstrings of the public methods are what the agent reads."""

    def __init__(self, options: Options, evaluator: Venue, calls: Calls) -> None:
        self._options, self._evaluator, self._calls = options, evaluator, calls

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
        tidy: Tidy = None,
        backward: Backward = None,
        wait_seconds: Wait = None,
    ) -> Answer:
        """Get the task: the module, the device, the rules, feedback on earlier attempts, and what to try next.

        It runs the problem's file, without a sandbox.
        """
        chosen = {"backend": backend, "precision": precision, "backward": backward, "tidy": tidy}

        def render(_: Report) -> str:
            return manual.next_prompt(self._session(problem, overrides, chosen))

        with _tool_errors():
            return await self._calls.make(context, render, wait_seconds)

    async def check(
        self,
        context: Context,
        problem: ProblemName,
        source: Source = None,
        file: File = None,
        arch: Annotated[str | None, Field(description="Such as sm_80. Default: this machine's GPU, or sm_90.")] = None,
        precision: PrecisionChoice = None,
        overrides: Overrides = None,
        backward: Backward = None,
        wait_seconds: Wait = None,
    ) -> Answer:
        """Compile a candidate without a GPU, and get its errors, registers, spills and shared memory."""

        def compile_it(report: Report) -> Answer:
            sized, options, _ = self._load(problem, overrides, {"precision": precision, "backward": backward})
            report("compiling")
            return tools.compilation(tools.check(sized, candidate_in(reply), options, arch))

        with _tool_errors():
            reply = _reply(source, file)
            return await self._calls.make(context, compile_it, wait_seconds)

    async def profile(
        self,
        context: Context,
        problem: ProblemName,
        source: Source = None,
        file: File = None,
        precision: PrecisionChoice = None,
        overrides: Overrides = None,
        backward: Backward = None,
        wait_seconds: Wait = None,
    ) -> Answer:
        """Judge a candidate without recording it, and get where its time goes, beside the baselines'."""

        def measure(report: Report) -> Answer:
            session = self._session(problem, overrides, {"precision": precision, "backward": backward})
            return tools.profile(session, candidate_in(reply), file or "", report)

        with _tool_errors():
            reply = _reply(source, file)
            return await self._calls.make(context, measure, wait_seconds)

    async def submit(
        self,
        context: Context,
        problem: ProblemName,
        source: Source = None,
        file: File = None,
        author: Annotated[str | None, Field(description="Your model's name, for the record.")] = None,
        precision: PrecisionChoice = None,
        overrides: Overrides = None,
        tidy: Tidy = None,
        backward: Backward = None,
        wait_seconds: Wait = None,
    ) -> Answer:
        """Build, check and time a candidate, and store it if it is the best. This can take minutes.

        Give the same precision, overrides, backward and tidy as to `prompt`. Only the status `verified` has times.
        """
        chosen = {"author": author, "precision": precision, "backward": backward, "tidy": tidy}

        def judge(report: Report) -> Answer:
            def listen(_: Run, event: Event) -> None:
                if isinstance(event, Activity) and event.text:
                    report(event.text)

            run = manual.submit(self._session(problem, overrides, chosen), [reply], listen)
            return attempt_line(run, run.attempts[0])

        with _tool_errors():
            reply = _reply(source, file)  # now, because the agent may change the file while the call waits
            return await self._calls.make(context, judge, wait_seconds)

    async def result(
        self,
        context: Context,
        call: Annotated[str | None, Field(description="From an answer that is `running`. Default: the latest.")] = None,
        wait_seconds: Annotated[float, Field(ge=0, description="How long to wait for it.")] = _POLL_SECONDS,
    ) -> Answer:
        """Get the result of a call that was still running, or that you stopped waiting for."""
        with _tool_errors():
            return await self._calls.poll(context, call, wait_seconds)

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

    def _load(
        self, name: str, overrides: dict[str, Any] | None, chosen: dict[str, Any]
    ) -> tuple[Problem, Options, bool]:
        """What the call chooses comes first, then what the problem declares, then the server's options.

        The last value says whether the problem may be made smaller for a CPU.
        """
        listed = catalogue.load(name, self._options.workspace)
        changes = listed.defaults | {name: value for name, value in chosen.items() if value is not None}
        options = self._options.model_copy(update=changes | {"overrides": self._options.overrides | (overrides or {})})
        return listed.problem.with_overrides(options.overrides), options, not listed.keeps_sizes

    def _session(self, name: str, overrides: dict[str, Any] | None, chosen: dict[str, Any]) -> Session:
        return Session(self._evaluator, *self._load(name, overrides, chosen))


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
