"""A job for a worker, since it runs the problem: vetted kernels in, an exported file's text out."""

from dataclasses import replace
from datetime import date

import torch

from agent.export.kernels import describe_kernel
from agent.export.runtime.kernels import Kernel
from agent.export.runtime.step_matching import StepBlock
from agent.export.vetting import Vetted
from agent.export.writing import file_text
from agent.graph.blocks import Block
from evaluator import Problem, ProblemError


def write(cases: list[tuple[Problem, Vetted]], frozen: bool) -> str:
    return file_text([_kernel(problem, vetted) for problem, vetted in cases], frozen)


def _kernel(problem: Problem, vetted: Vetted) -> Kernel:
    origin = f"By {vetted.solution.record.origin.author}. Verified on {date.today()}"
    try:
        kernel = describe_kernel(problem, vetted.source, vetted.verdict, vetted.settings, vetted.machine, origin)
        block = StepBlock if kernel.backward else Block
        outputs = block(kernel.signature, torch.device(vetted.machine.device)).pattern.outputs
    except Exception as error:
        cause = f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"
        raise ProblemError(f"Problem {problem.name} can't be exported: it can't be traced ({cause}).") from None
    if not kernel.signature.layouts:
        raise ProblemError(f"Problem {problem.name} can't be exported: it takes no tensor.")
    if not any(outputs):
        raise ProblemError(
            f"Problem {problem.name} can't be exported: it overwrites an input or a buffer in eval mode, "
            "or its outputs are random or its own inputs."
        )
    return replace(kernel, any_stream=vetted.any_stream)
