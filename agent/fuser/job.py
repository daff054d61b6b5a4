"""The fuser as a job for a worker: a problem in, sources out."""

from typing import Any

from torch import nn

from agent.fuser.compiler import Program, compile_model
from agent.fuser.ir.graph import Declined
from agent.fuser.tune import Tuned, peak_memory, tune
from evaluator import Problem, Settings
from evaluator.device.base import Device
from evaluator.device.policy import apply_policy
from evaluator.device.selection import open_device
from evaluator.judge.reference import Reference


def fuse(problem: Problem, settings: Settings, language: str) -> dict[str, Any]:
    """`programs` in the order in which to try them, and `notes` on what was left out."""
    device = open_device(settings.device)
    apply_policy(settings)
    reference = Reference(problem, settings, device)
    inputs = reference.draw(0)
    try:
        programs = compile_model(reference.model, problem.source, reference.init_arguments, inputs, settings, language)
    except Declined as reason:
        return {"programs": [], "notes": [f"The fuser declined: {reason}."]}
    if not settings.on_gpu:
        return {"programs": [_entry(program, None) for program in programs], "notes": []}
    return _tune_all(programs, reference.model, inputs, device)


def _tune_all(programs: list[Program], model: nn.Module, inputs: list[Any], device: Device) -> dict[str, Any]:
    def twin(kind: type) -> nn.Module:
        new: nn.Module = object.__new__(kind)
        vars(new).update(vars(model), _as_traced=True)
        return new

    tuned, notes = [], []
    for program in programs:
        try:
            tuned.append((program, tune(program.source(), program.schedule.kernels, twin, inputs, device)))
        except Exception as error:
            notes.append(f"The fuser's '{program.approach}' does not run: {type(error).__name__}: {str(error)[-300:]}")
    with device.hold("shared"):
        budget = peak_memory(lambda: model(*inputs), device) * 1.01 + 2**20
    lean = [entry for entry in tuned if entry[1].peak_memory_bytes <= budget] or tuned
    notes += [
        f"The fuser's '{entry[0].approach}' needs more memory than eager mode." for entry in tuned if entry not in lean
    ]
    return {
        "programs": [_entry(*entry) for entry in sorted(lean, key=lambda entry: entry[1].milliseconds)],
        "notes": notes,
    }


def _entry(program: Program, tuned: Tuned | None) -> dict[str, Any]:
    return {
        "source": program.source(tuned.tiles if tuned else None),
        "approach": program.approach,
        "rewrites": program.rewrites,
        "tuned_ms": tuned.milliseconds if tuned else None,
    }
