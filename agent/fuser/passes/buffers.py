"""Finishes a schedule: drops the steps that nothing needs, and frees or reuses each buffer after its last use."""

from agent.fuser.ir.graph import EFFECTS, call
from agent.fuser.ir.loops import Buffer
from agent.fuser.ir.schedule import Kernel, LibraryCall, Schedule, Step


def finish(
    language: str, forward: list[Step], derive: list[Step], outputs: list[Buffer], weights: list[Buffer]
) -> Schedule:
    forward = _needed(forward, outputs)
    derive = _needed(derive, [*outputs, *(buffer for step in forward for buffer in step.reads)])
    read = {buffer for step in derive for buffer in step.reads}
    watched = [weight for weight in weights if weight in read]

    # Taking a weight's address counts as a write to it (see `_stamp`), so kernels get copies of the watched ones.
    copies = [step for step in forward if _is_contiguous_copy(step) and step.reads[0] in watched]
    for step in copies:
        assert isinstance(step, LibraryCall)
        step.node = call("{0}.clone(memory_format=torch.contiguous_format)", step.node.args[0])
    forward, derive = [step for step in forward if step not in copies], [*derive, *copies]

    used = {*outputs, *(buffer for step in forward for buffer in step.reads)}
    derived = [buffer for step in derive for buffer in step.writes if buffer in used]
    _free_and_reuse(forward, outputs)
    _free_and_reuse(derive, derived)
    return Schedule(language, forward, outputs, derive, derived, watched)


def _is_contiguous_copy(step: Step) -> bool:
    return isinstance(step, LibraryCall) and step.node.detail == "{0}.contiguous()"


def _needed(steps: list[Step], results: list[Buffer]) -> list[Step]:
    wanted, kept = set(results), []
    for step in reversed(steps):
        if wanted.intersection(step.writes) or (isinstance(step, LibraryCall) and step.node.op in EFFECTS):
            wanted.update(step.reads)
            kept.append(step)
    return kept[::-1]


def _free_and_reuse(steps: list[Step], results: list[Buffer]) -> None:
    last_use = {buffer: step for step in steps for buffer in (*step.writes, *step.reads)}
    made = {buffer for step in steps for buffer in step.writes}
    for buffer, step in last_use.items():
        if buffer in made and buffer not in results and step is not steps[-1]:
            step.frees.append(buffer)

    last_use_of_memory = {buffer.root: step for step in steps for buffer in (*step.writes, *step.reads)}
    returned = {buffer.root for buffer in results}
    for kernel in steps:
        if not isinstance(kernel, Kernel):
            continue
        roots = [buffer.root for buffer in kernel.reads]
        for new, candidates in kernel.may_overwrite.items():
            for old in candidates:
                ours = old.root.scratch and old.root.writable and old.root not in returned
                dies = ours and last_use_of_memory[old.root] is kernel
                if dies and roots.count(old.root) == 1 and (old.shape, old.dtype) == (new.shape, new.dtype):
                    kernel.overwrites[new] = old
