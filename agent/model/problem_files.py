"""A problem file that holds a whole network, as the model and the examples for `optimize`."""

from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from agent.model.subject import Subject
from evaluator import Problem, Settings
from evaluator.device import policy
from evaluator.judge.reference import CONSTRUCTION_SEED
from evaluator.runner.loading import blame_problem, load_problem
from evaluator.source.axes import axes_of


def subject_of(problem: Problem, settings: Settings) -> Subject:
    """It runs the file in this process, and sets torch's TF32 flags. The ends of its axes are the extra examples."""
    torch.backends.cudnn.allow_tf32 = settings.tf32_convolutions
    torch.backends.cuda.matmul.allow_tf32 = settings.tf32_products
    axes = axes_of(problem.source)
    ends = [{name: both[end] for name, both in axes.items()} for end in (0, 1) if axes]
    first, *others = (_inputs(problem.with_overrides(sizes), settings) for sizes in ({}, *ends))
    module = load_problem(problem)
    with blame_problem(problem, "fails in get_init_inputs() or in Model's constructor"):
        policy.seed_everything(CONSTRUCTION_SEED)
        model = policy.construct(module.Model, list(module.get_init_inputs() or []), CONSTRUCTION_SEED, settings)
    if any(map(torch.nn.parameter.is_lazy, model.parameters())):
        with torch.no_grad(), blame_problem(problem, "fails in forward()"):
            model(*_inputs(problem, settings))
    subject = Subject(model, first, extra_examples=others)
    subject.name = problem.name
    return subject


def _inputs(problem: Problem, settings: Settings) -> tuple[Any, ...]:
    module = load_problem(problem)
    with blame_problem(problem, "fails in get_inputs()"):
        policy.seed_everything(0)
        return tuple(tree_map_only(torch.Tensor, lambda t: policy.cast(t, settings), list(module.get_inputs())))
