"""The fuser as a job for a worker: a problem in, sources out."""

from typing import Any

from agent.fuser.compiler import Program, compile_model
from agent.fuser.ir.graph import Declined
from agent.fuser.measuring import Measured, measure, memory_of
from evaluator import Problem, Settings
from evaluator.device.policy import apply_policy
from evaluator.device.selection import open_device
from evaluator.judge.reference import Reference
from evaluator.limits import GIB, MIB


def fuse(problem: Problem, settings: Settings, language: str, max_extra_memory: float | None) -> dict[str, Any]:
    """`programs` in the order in which to try them, and `notes` on what was left out."""
    device = open_device(settings.device)
    apply_policy(settings)
    reference = Reference(problem, settings, device)
    model, inputs = reference.model, reference.draw(0)
    try:
        programs = compile_model(model, problem.source, reference.init_arguments, inputs, settings, language)
    except Declined as reason:
        return {"programs": [], "notes": [f"The fuser declined: {reason}."]}
    if not settings.on_gpu:  # there is one program, and it has no tiles
        return {"programs": [_entry(program, None) for program in programs], "notes": []}

    measured, notes = [], []
    for program in programs:
        try:
            measured.append(measure(program, model, inputs, device))
        except Exception as error:
            notes.append(f"The fuser's '{program.approach}' does not run: {type(error).__name__}: {str(error)[-300:]}")
    with device.hold("shared"):
        eager_bytes = memory_of(lambda: model(*inputs), device)
    copied_bytes = reference.cost.weight_bytes + reference.cost.input_bytes
    chosen, dropped = choose(measured, eager_bytes, copied_bytes, max_extra_memory)
    return {"programs": [_entry(each.program, each) for each in chosen], "notes": notes + dropped}


def choose(
    measured: list[Measured], eager_bytes: int, copied_bytes: int, max_extra_memory: float | None
) -> tuple[list[Measured], list[str]]:
    """The programs that keep to the memory limit, fastest first, and a note on each of the others.

    `copied_bytes` is the size of the weights and inputs. The largest copy of either, split in fp16, is 1.5 times that.
    """
    allowed = 2 * copied_bytes if max_extra_memory is None else max_extra_memory * GIB
    over = [each for each in measured if each.memory_bytes > eager_bytes + allowed + MIB]
    if max_extra_memory is None and len(over) == len(measured):  # only a limit that the user set leaves nothing
        over = []
    notes = [
        f"The fuser's '{each.program.approach}' takes {each.milliseconds:.3g} ms, but needs "
        f"{(each.memory_bytes - eager_bytes) / GIB:.3g} GiB more than eager mode. Raise --max-extra-memory to allow it."
        for each in over
    ]
    return sorted((each for each in measured if each not in over), key=lambda each: each.milliseconds), notes


def _entry(program: Program, measured: Measured | None) -> dict[str, Any]:
    return {
        "source": program.source(measured.tiles if measured else None),
        "approach": program.approach,
        "rewrites": program.rewrites,
        "tuned_ms": measured.milliseconds if measured else None,
    }
