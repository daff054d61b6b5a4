"""Pairs the candidate's weights with the reference's, and moves weights away from their initial values."""

import math
from collections.abc import Callable

import torch

from evaluator.errors import Failure
from evaluator.runner.messages import WeightInfo

Weights = dict[str, torch.Tensor]


def is_statistic(name: str) -> bool:
    return name.endswith(("running_mean", "running_var"))


def pair(reference: list[WeightInfo], candidate: list[WeightInfo]) -> dict[str, str]:
    """Reference name to candidate name: by name, then by unique initial value, then by order and shape."""
    unpaired = [weight for weight in reference if weight.is_parameter or is_statistic(weight.name)]
    free = list(candidate)
    pairs: dict[str, str] = {}

    def pair_by(matches: Callable[[WeightInfo, WeightInfo], bool], unique: bool = False) -> None:
        for ours in list(unpaired):
            found = [theirs for theirs in free if _same_shape(ours, theirs) and matches(ours, theirs)]
            if found and (not unique or len(found) == 1 == sum(_same_value(ours, other) for other in unpaired)):
                pairs[ours.name] = found[0].name
                unpaired.remove(ours)
                free.remove(found[0])

    pair_by(lambda ours, theirs: ours.name == theirs.name)
    pair_by(_same_value, unique=True)
    # Among weights of one shape, the order can differ where the values do not: a scale of 1, then a bias of 0.
    pair_by(lambda ours, theirs: _same_role(ours, theirs) and _same_value(ours, theirs))
    pair_by(_same_role)
    if missing := [f"{weight.name} {weight.shape}" for weight in unpaired if weight.is_parameter]:
        raise Failure(
            "rejected",
            f"No parameter of ModelNew matches the reference's {', '.join(missing[:8])}. "
            "Keep each parameter under its name and in its shape, and derive other layouts from it.",
        )
    return pairs


def _same_shape(ours: WeightInfo, theirs: WeightInfo) -> bool:
    return [size for size in ours.shape if size != 1] == [size for size in theirs.shape if size != 1]


def _same_role(ours: WeightInfo, theirs: WeightInfo) -> bool:
    return ours.is_parameter == theirs.is_parameter


def _same_value(ours: WeightInfo, theirs: WeightInfo) -> bool:
    values = zip(ours.fingerprint, theirs.fingerprint, strict=False)
    return _same_shape(ours, theirs) and all(math.isclose(a, b, rel_tol=0.01, abs_tol=1e-7) for a, b in values)


def change(weights: Weights, parameters: set[str], generator: torch.Generator, gently: bool) -> Weights:
    """New parameters and running statistics. `gently` keeps signs, for a model that needs positive parameters."""
    changed = dict(weights)
    for name, weight in weights.items():
        if not weight.is_floating_point() or not weight.numel() or not (name in parameters or is_statistic(name)):
            continue
        noise = torch.empty_like(weight).normal_(generator=generator)
        if gently or name.endswith("running_var"):
            changed[name] = torch.where(weight == 0, noise.abs() / 10, weight * (noise / 3).exp())
        elif weight.squeeze().ndim <= 1:  # scales and biases: far enough to change signs and reach every branch
            changed[name] = weight + noise
        else:  # matrices keep their magnitude, or a deep model's activations would explode
            spread = float(weight.norm(dtype=torch.float32)) / math.sqrt(weight.numel()) or weight[0].numel() ** -0.5
            changed[name] = noise.mul_(spread).add_(weight).mul_(math.sqrt(0.5))
    return changed


def jitter_matrices(weights: Weights, parameters: set[str], step: float, generator: torch.Generator) -> Weights:
    """Each entry of each matrix moved by about `step` of itself, as folding a scale into it and rounding would."""
    moved = dict(weights)
    for name, weight in weights.items():
        if name in parameters and weight.is_floating_point() and weight.squeeze().ndim > 1:
            noise = torch.empty_like(weight, dtype=torch.float32).normal_(generator=generator)
            moved[name] = noise.mul_(step).add_(1).mul_(weight).to(weight.dtype)
    return moved
