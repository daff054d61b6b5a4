"""A stored kernel as a solution of flashinfer-bench and SOL-ExecBench.

Their schemas differ only in `language` and `languages`, and each ignores the other's field, so one file serves both.
"""

import ast
import json
import logging

from agent.report.formatting import describe
from agent.store.solutions import Solution
from evaluator import Problem, Settings, UsageError, Venue
from evaluator.source.axes import axes_of, describe_axes
from evaluator.source.static import parse

logger = logging.getLogger("fusewright")

# To those projects, a kernel that Python builds and launches is a Python solution, whatever it is written in.
_LANGUAGES = {"triton": ("triton", "triton"), "gluon": ("triton", "triton"), "cute": ("python", "cute_dsl")}
_ENTRY = """

# The entry point. It takes the definition's inputs in order, and returns its outputs.
import torch as _torch

_solution = None


def solve(*inputs):
    global _solution
    if _solution is None:
        _solution = ModelNew({arguments}){mode}
    with _torch.no_grad():
        return _solution(*inputs)
"""


def solution_json(solution: Solution, venue: Venue) -> str:
    problem, record, source = solution.problem(), solution.record, solution.source()
    if venue.estimate(problem, Settings(device="cpu")).cost.weight_bytes:
        raise UsageError(
            f"Problem {problem.name} has weights, and a solution is a function of its inputs alone. Make them inputs, "
            "or use another --format."
        )
    if "load_inline" in source:
        logger.warning("This kernel uses `load_inline`, which SOL-ExecBench refuses. flashinfer-bench takes it.")
    entry = _unused("solve", source)
    code = _ENTRY.replace("def solve(", f"def {entry}(").format(
        arguments=_arguments(problem, venue), mode=".eval()" if record.contest.mode == "eval" else ""
    )
    definition = _definition_of(problem)
    language, sol_language = _LANGUAGES.get(record.verdict.backend, ("python", "pytorch"))
    sizes = describe_axes(axes) if (axes := axes_of(problem.source)) else ", ".join(record.inputs)
    content = {
        "name": f"{definition}_fusewright_{record.source_sha256[:8]}",
        "definition": definition,
        "author": record.origin.author or "fusewright",
        "description": f"Verified by fusewright on {record.machine.name}, for {sizes}: "
        + describe(record.verdict).partition("\n")[0],
        "spec": {
            "language": language,
            "languages": [sol_language],
            "target_hardware": ["LOCAL"],  # SOL-ExecBench's word for whatever the machine has
            "entry_point": f"kernel.py::{entry}",
            "dependencies": [],
            "destination_passing_style": False,
        },
        "sources": [{"path": "kernel.py", "content": source + code}],
    }
    return json.dumps(content, indent=1) + "\n"


def _definition_of(problem: Problem) -> str:
    """`fusewright import` writes its name into the problem."""
    for statement in parse(problem.text).body:
        match statement:
            case ast.Assign([ast.Name("DEFINITION")], ast.Constant(str(name))):
                return name
    logger.warning("Problem %s was not imported, so the solution names a definition called that.", problem.name)
    return problem.name


def _arguments(problem: Problem, venue: Venue) -> str:
    if (arguments := venue.run_job(f"{__name__}:literal_arguments", problem=problem)) is None:
        raise UsageError(
            f"A solution can't hold the constructor's arguments of {problem.name}, which are not plain values."
        )
    return arguments


def literal_arguments(problem: Problem) -> str | None:
    """A job for a worker: the constructor's arguments as code, if they can be written so."""
    from evaluator.runner.loading import blame_problem, load_problem

    with blame_problem(problem, "fails in get_init_inputs()"):
        code = ", ".join(map(repr, load_problem(problem).get_init_inputs() or []))
    try:
        ast.literal_eval(f"[{code}]")
    except (ValueError, SyntaxError):
        return None
    return code


def _unused(name: str, source: str) -> str:
    while name in source:
        name += "_"
    return name
