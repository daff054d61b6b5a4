"""Makes sure that a problem's axes change its inputs and nothing else, since one instance serves the whole range."""

import re
import symtable
from types import ModuleType
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from evaluator.device import policy
from evaluator.errors import ProblemError
from evaluator.judge.reference import CONSTRUCTION_SEED
from evaluator.numerics.tensors import info
from evaluator.problem import Problem
from evaluator.runner.loading import blame_problem, load_problem
from evaluator.source.axes import Values, axes_of
from evaluator.source.static import globals_read


def stated_size(problem: Problem) -> Values:
    """The values that the axes have as the problem is written. Raises if its model depends on one."""
    if not (axes := axes_of(problem.source)):
        return {}
    module = load_problem(problem)
    stated = {name: getattr(module, name, None) for name in axes}
    built_from = _built_from(problem, module)
    for name, value in stated.items():
        if type(value) is not int:
            raise ProblemError(f"Axis {name} of problem {problem.name} must be a whole number, and is {value!r}.")
        for end in set(axes[name]) - {value}:
            resized = problem.with_overrides({name: end})
            there = _built_from(resized, load_problem(resized))
            if changed := next((what for what in built_from if built_from[what] != there.get(what)), None):
                raise ProblemError(
                    f"In problem {problem.name}, {changed} depends on the axis {name}. One model serves the whole "
                    f"range, so only get_inputs() may depend on an axis. Take sizes from the inputs' shapes, or "
                    f"leave {name} out of the axes and change it with --set."
                )
    return {name: getattr(module, name) for name in axes}


def _built_from(problem: Problem, module: ModuleType) -> dict[str, str]:
    """The constructor's arguments, and the globals that the model's code reads."""
    with blame_problem(problem, "fails in get_init_inputs()"):
        policy.seed_everything(CONSTRUCTION_SEED)
        found = {"get_init_inputs()": _as_text(module.get_init_inputs())}
    definitions = symtable.symtable(problem.source, "problem", "exec").get_children()
    reached: set[str] = set()
    new = {"Model"}
    while new:
        reached |= new
        new = set().union(*(globals_read(table) for table in definitions if table.get_name() in new)) - reached
    return found | {f"`{name}`, which the model reads,": _as_text(vars(module).get(name)) for name in sorted(reached)}


def _as_text(value: Any) -> str:
    return re.sub(r" at 0x\w+", "", repr(tree_map_only(torch.Tensor, info, value)))
