"""What it takes to call a candidate without the reference: its constructor's arguments, and its inputs' shapes."""

import base64

import cloudpickle
import torch
from torch.utils._pytree import tree_map_only

from evaluator.device import policy
from evaluator.device.lazy_modules import with_lazy_inputs
from evaluator.numerics.tensors import info
from evaluator.problem import Problem
from evaluator.runner.loading import blame_problem, load_problem
from evaluator.settings import Settings


def outline(problem: Problem, settings: Settings) -> str:
    """As text that only a worker can read."""
    module = load_problem(problem)
    with blame_problem(problem, "fails in get_init_inputs() or get_inputs()"):
        arguments = with_lazy_inputs(list(module.get_init_inputs() or []), module, problem.source)
        try:
            with torch.device("meta"):
                inputs = module.get_inputs()
        except (RuntimeError, TypeError):  # they are made from values
            inputs = module.get_inputs()
        shapes = tree_map_only(torch.Tensor, lambda t: info(policy.cast(t, settings.on("meta"))), list(inputs))
    return base64.b64encode(cloudpickle.dumps((arguments, shapes))).decode()
