"""The commands and their arguments."""

import importlib.util
import logging
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from agent.cli import flags
from agent.cli.flags import Json, with_flags
from agent.report.console import Remarks, tell
from evaluator import FusewrightError, MachineError, UsageError

app = typer.Typer(
    help="Turns a PyTorch module into verified, faster, fused kernels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)

Given = dict[str, Any]
_PROBLEM_HELP = "A built-in name, a file or a folder."
OneProblem = Annotated[str, typer.Argument(metavar="PROBLEM", help="A built-in name, a region's name or a file.")]
Problems = Annotated[list[str] | None, typer.Argument(metavar="PROBLEM...", help=_PROBLEM_HELP)]
Output = Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The file to write.")]
Files = Annotated[
    list[Path], typer.Argument(metavar="FILE...", help="Python source or a whole reply; - for standard input.")
]


@app.command()
@with_flags(flags.SEARCH, flags.JOBS, flags.JUDGING, flags.MODEL)
def run(
    given: Given,
    problems: Problems = None,
    resume: Annotated[str | None, typer.Option(metavar="RUN", help="Carry on a run that was stopped.")] = None,
    as_json: Json = False,
) -> None:
    """Search for a faster kernel, and store the best."""
    from agent.cli.run import run

    raise typer.Exit(run(problems or [], resume, given, as_json))


@app.command()
@with_flags(
    flags.FROZEN,
    flags.SEARCH | {"max_minutes": ("N", "End after this long, even in a turn.")},
    flags.JOBS,
    flags.JUDGING,
    flags.MODEL,
)
def optimize(
    given: Given,
    problem: Annotated[str, typer.Argument(metavar="FILE", help="A problem file that holds a whole network.")],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Write the kernels as one file that patches it."),
    ] = None,
    max_parts: Annotated[int, typer.Option(metavar="N", help="How many regions are searched.")] = 8,
    as_json: Json = False,
) -> None:
    """Find a network's regions, and keep the kernels that make it faster."""
    from agent.cli.optimize import optimize

    raise typer.Exit(optimize(problem, output, max_parts, given, as_json))


@app.command("eval")
@with_flags(flags.JUDGING)
def evaluate(given: Given, problem: OneProblem, files: Files, as_json: Json = False) -> None:
    """Judge candidates, and store nothing."""
    from agent.cli.eval import evaluate

    raise typer.Exit(evaluate(problem, files, given, as_json))


@app.command()
@with_flags(flags.COMPILING)
def check(
    given: Given,
    problem: OneProblem,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A candidate, or a model's reply. - is standard input.")],
    arch: Annotated[str | None, typer.Option(metavar="sm_NN", help="Default: this machine's GPU, or sm_90.")] = None,
    as_json: Json = False,
) -> None:
    """Compile a candidate without a GPU, and show errors, registers, spills and shared memory."""
    from agent.cli.check import check

    raise typer.Exit(check(problem, file, arch, given, as_json))


@app.command()
@with_flags(flags.JUDGING, flags.PROMPTING, flags.TIDY)
def prompt(given: Given, problem: OneProblem, as_json: Json = False) -> None:
    """Print the next prompt, with feedback on the attempts so far."""
    from agent.cli.prompt import prompt

    raise typer.Exit(prompt(problem, given, as_json))


@app.command()
@with_flags(flags.AUTHOR, flags.JUDGING, flags.TIDY)
def submit(given: Given, problem: OneProblem, files: Files, as_json: Json = False) -> None:
    """Judge and record candidates, and store the best."""
    from agent.cli.submit import submit

    raise typer.Exit(submit(problem, files, given, as_json))


@app.command()
@with_flags(flags.JUDGING)
def leaderboard(
    given: Given,
    problem: Annotated[str | None, typer.Argument(metavar="[PROBLEM]", help=_PROBLEM_HELP)] = None,
    style: Annotated[
        str, typer.Option("--format", metavar="table|markdown|csv|json", help="How to print it.")
    ] = "table",
    as_json: Json = False,
) -> None:
    """List each problem's best solution, or all of one's."""
    from agent.cli.leaderboard import leaderboard

    raise typer.Exit(leaderboard(problem, given, "json" if as_json else style))


@app.command()
@with_flags(flags.GATE, flags.JUDGING)
def replay(
    given: Given,
    problems: Problems = None,
    update: Annotated[bool, typer.Option("--update", help="Store the new measurements.")] = False,
    as_json: Json = False,
) -> None:
    """Judge stored solutions again. Exits 1 on a regression."""
    from agent.cli.replay import replay

    raise typer.Exit(replay(problems or [], given, update, as_json))


@app.command()
@with_flags(flags.JUDGING)
def show(
    given: Given,
    name: Annotated[str, typer.Argument(metavar="NAME", help="A problem, a solution's path or a run.")],
    source: Annotated[bool, typer.Option("--source", help="Print only the kernel's source.")] = False,
    as_json: Json = False,
) -> None:
    """Print a solution with its evidence, or a run's attempts."""
    from agent.cli.show import show

    raise typer.Exit(show(name, given, source, as_json))


@app.command()
@with_flags(flags.JUDGING, flags.FROZEN)
def export(
    given: Given,
    problem: Annotated[str, typer.Argument(metavar="PROBLEM", help="A built-in name, a file, or a solution's path.")],
    output: Output,
    shape: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE,...", help="Verify and add a shape. May be repeated.")
    ] = None,
    style: Annotated[
        str,
        typer.Option(
            "--format",
            metavar="patch|solution|kernels",
            help="A file that patches your module; a solution of flashinfer-bench and SOL-ExecBench; or a folder for "
            "Hugging Face's kernels library. Default: patch.",
            show_default=False,
        ),
    ] = "patch",
    as_json: Json = False,
) -> None:
    """Write a stored kernel as one file that patches your module."""
    if style not in ("patch", "solution", "kernels"):
        raise UsageError(f"--format {style}: it must be patch, solution or kernels.")
    if style == "solution":
        from agent.cli.export_solution import export_solution

        raise typer.Exit(export_solution(problem, output, shape or [], given, as_json))
    from agent.cli.export import export

    raise typer.Exit(export(problem, output, shape or [], given, as_json, as_repository=style == "kernels"))


@app.command()
@with_flags(flags.JUDGING)
def report(given: Given, output: Output, as_json: Json = False) -> None:
    """Write the leaderboard and its evidence as one HTML page."""
    from agent.cli.report import report

    raise typer.Exit(report(output, given, as_json))


@app.command()
@with_flags(flags.JOBS, flags.JUDGING)
def audit(
    given: Given,
    run_folder: Annotated[
        Path | None, typer.Argument(metavar="RUN_FOLDER", help="A KernelBench run's kernels.")
    ] = None,
    problem_folder: Annotated[
        Path | None, typer.Argument(metavar="PROBLEMS", help="The folder of their problems.")
    ] = None,
    resume: Annotated[str | None, typer.Option(metavar="AUDIT", help="Carry on an audit that was stopped.")] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Where to write our eval_results.json.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Judge a KernelBench run folder, under that benchmark's protocol and ours."""
    from agent.cli.audit import audit

    folders = [folder for folder in (run_folder, problem_folder) if folder]
    raise typer.Exit(audit(folders, output, resume, given, as_json))


@app.command("import")
def import_definition(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A definition's JSON.")],
    output: Output,
    workloads: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Its workloads, which give the sizes and their ranges.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Write a problem from a definition of flashinfer-bench or SOL-ExecBench."""
    from agent.cli.import_ import import_definition

    raise typer.Exit(import_definition(file, output, workloads, as_json))


@app.command()
def cache(
    clear: Annotated[bool, typer.Option("--clear", help="Remove all that is not in use.")] = False,
    as_json: Json = False,
) -> None:
    """Say how large the build cache is, or clear it."""
    from agent.cli.cache import cache

    raise typer.Exit(cache(clear, as_json))


@app.command()
@with_flags(flags.WORKSPACE)
def problems(given: Given, as_json: Json = False) -> None:
    """List the built-in problems, and the workspace's regions."""
    from agent.cli.show import problems

    raise typer.Exit(problems(as_json, given))


@app.command()
@with_flags(flags.JUDGING)
def doctor(given: Given, as_json: Json = False) -> None:
    """Say what this machine can do, and what it lacks."""
    from agent.cli.doctor import doctor

    raise typer.Exit(doctor(given, as_json))


@app.command()
@with_flags(flags.AUTHOR, flags.JUDGING, flags.PROMPTING)
def mcp(given: Given) -> None:
    """Serve coding agents over the Model Context Protocol."""
    from agent.options import load_options

    if importlib.util.find_spec("mcp") is None:
        raise MachineError("This command needs the `mcp` package. Run `pip install mcp`.")
    from agent.mcp.server import serve

    serve(load_options(given))


def main() -> None:
    logger = logging.getLogger("fusewright")
    logger.addHandler(Remarks())
    logger.setLevel(logging.INFO)
    logger.propagate = False  # the MCP library gives the root logger a handler
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(prog_name="fusewright")
    except FusewrightError as error:
        tell(f"Error: {error}")
        sys.exit(error.exit_code)
