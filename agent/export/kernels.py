"""From a stored solution to the data that the runtime needs."""

import statistics

import torch

from agent.export.runtime.kernels import Kernel
from agent.graph.signatures import signature_of
from agent.store.solutions import Solution
from evaluator import Problem, Settings, Verdict
from evaluator.device.policy import HALF_TYPES
from evaluator.facts import Machine
from evaluator.source.axes import axes_of

_FIRST_USE_SLACK = 4  # the kernel and the problem may each be at the judge's limit, in opposite directions


def kernel_of(solution: Solution) -> Kernel:
    record = solution.record
    judged_with = record.contest.model_dump(include={"precision", "mode", "backward"})
    conditions = Settings(device=record.machine.device, **judged_with)
    origin = f"By {record.origin.author}. Verified on {record.date:%Y-%m-%d}"
    return describe_kernel(solution.problem(), solution.source(), record.verdict, conditions, record.machine, origin)


def describe_kernel(
    problem: Problem, source: str, verdict: Verdict, settings: Settings, machine: Machine, origin: str
) -> Kernel:
    """A kernel that fell back at any size that the judge tried serves only the stated size."""
    covers_the_range = bool(verdict.sizes) and (verdict.backend == "torch" or not verdict.fallbacks)
    axes = axes_of(problem.source) if covers_the_range else {}
    speedups = ", ".join(f"{speedup:.2f}x {name}" for name, speedup in verdict.speedups.items())
    limits = [trial.error_limit for trial in verdict.trials if trial.error_limit]
    dtype = HALF_TYPES.get(settings.precision)
    return Kernel(
        signature=signature_of(problem, axes, dtype, training=settings.mode != "eval"),
        source=source,
        evidence=f"{origin}, on {machine.name} with torch {machine.versions['torch']}: "
        f"{verdict.time_ms:.4g} ms, {speedups}.",
        architecture=machine.architecture,
        tf32={"conv": settings.tf32_convolutions, "matmul": settings.tf32_products},
        renamed=verdict.renamed,
        tolerance=_FIRST_USE_SLACK * statistics.median(limits or [torch.finfo(dtype or torch.float32).eps]),
        backward=settings.backward,
    )
