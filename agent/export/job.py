"""A job for a worker, since it runs the problem: vetted kernels in, an exported file's text out."""

from agent.export.describing import Unsuitable, kernel_of, outlines_of, template_of
from agent.export.runtime.layouts import layouts_in
from agent.export.runtime.swaps import Swap
from agent.export.vetting import Vetted
from agent.export.writing import file_text
from evaluator import Problem, ProblemError, Settings
from evaluator.device.policy import apply_policy
from evaluator.device.selection import open_device
from evaluator.judge.reference import Reference
from evaluator.runner.messages import tensor_attributes


def write(cases: list[tuple[Problem, Vetted]], settings: Settings) -> str:
    device, swaps = open_device(settings.device), []
    apply_policy(settings)
    for problem, vetted in cases:
        try:
            reference = Reference(problem, settings, device)
            with device.hold("shared"):
                swaps.append(_swap(reference, vetted))
        except Unsuitable as reason:
            raise ProblemError(f"Problem {problem.name} can't be exported: it {reason}.") from None
    return file_text(swaps)


def _swap(reference: Reference, vetted: Vetted) -> Swap:
    model, settings, inputs = reference.model, reference.settings, tuple(reference.draw(0))
    if reference.overwritten or reference.updated_buffers:
        raise Unsuitable("overwrites an input or a buffer in eval mode")
    takes, returns = template_of(inputs, "takes"), template_of(model(*inputs), "returns")
    if not layouts_in(takes):
        raise Unsuitable("takes no tensor")
    held = reference.initial | tensor_attributes(model)
    weights = {n: w for n, w in held.items() if not n.endswith("num_batches_tracked")}
    tf32 = {
        "conv": settings.tf32_convolutions and settings.on_gpu,
        "matmul": settings.tf32_products and settings.on_gpu,
    }
    kernel = kernel_of(vetted, reference.problem, weights, reference.parameters, (), returns, takes, tf32)
    return Swap(kernel, None, (), outlines_of(model), tuple(weights), (takes, {}), returns)
