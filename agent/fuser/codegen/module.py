"""From a plan to the source of a standalone module."""

import ast
import re
from dataclasses import dataclass
from typing import Any

import torch

from agent.fuser.codegen.kernel import Buffer, Config, Kernel
from agent.fuser.codegen.render import render
from agent.fuser.ir.graph import Graph
from agent.fuser.passes.planner import Call, Plan, Step


@dataclass(frozen=True)
class Case:
    """What the kernels are written for. On anything else the module runs the original forward."""

    source: str
    arguments: list[Any]
    inputs: list[Any]
    training: bool | None  # None if the model is the same in both modes


def assemble(case: Case, graph: Graph, plan: Plan, tiles: dict[str, Config] | None = None) -> str:
    steps = _needed(plan.steps, plan.outputs)
    kernels = [step for step in steps if isinstance(step, Kernel)]
    cpp = any(kernel.language == "cpp" for kernel in kernels)
    used = {buffer for step in steps for buffer in _reads(step)}
    derived = [buffer for step in plan.derive for buffer in _writes(step) if buffer in used]
    derive = _needed(plan.derive, derived)
    forward = [
        *_unpacking(case, graph),
        *_forward(steps, plan.outputs),
        f"return {graph.returns.format(*_names(plan.outputs))}",
    ]
    derive_lines = _forward(derive, derived)
    code = "\n".join([*forward, *derive_lines, *(["_build"] if cpp else [kernel.source() for kernel in kernels])])
    arguments = describe(case.arguments, anywhere=True)
    first = next(
        (name for name, leaf in zip(graph.inputs, _leaves(case.inputs), strict=True) if torch.is_tensor(leaf)), None
    )
    return (
        render(
            "module.py.jinja",
            problem=_model_source(case.source),
            cpp=cpp,
            helpers=_helpers(code),
            cpp_helpers=render("helpers.cpp.jinja"),
            kernels=kernels,
            tiles={kernel.name: kernel.configs[0] for kernel in kernels} | (tiles or {}),
            arguments=repr(arguments) if arguments and _is_literal(arguments) else "",
            mode_test={None: "", True: "self.training and ", False: "not self.training and "}[case.training],
            signature=repr(describe(case.inputs)),
            inputs=graph.inputs if _is_flat(case) else ["*inputs"],
            device=f"{first}.device"
            if first and _is_flat(case)
            else "torch.utils._pytree.tree_leaves(inputs)[0].device",
            weights=[buffer.name for buffer in plan.weights if any(buffer in _reads(step) for step in derive)],
            derived=_names(derived),
            derive=derive_lines,
            forward=forward,
        )
        + "\n"
    )


def describe(value: Any, anywhere: bool = False) -> Any:
    """The same as the generated module's `_describe`."""
    if isinstance(value, list | tuple):
        return [describe(item, anywhere) for item in value]
    if not torch.is_tensor(value):
        return value
    return f"{'any' if anywhere else value.device.type} {value.dtype} {list(value.shape)}"


def _is_literal(value: Any) -> bool:
    try:
        return ast.literal_eval(repr(value)) == value
    except (ValueError, SyntaxError):
        return False


def _leaves(inputs: list[Any]) -> list[Any]:
    return torch.utils._pytree.tree_leaves(inputs)


def _is_flat(case: Case) -> bool:
    return not any(isinstance(value, list | tuple | dict) for value in case.inputs)


def _unpacking(case: Case, graph: Graph) -> list[str]:
    return [] if _is_flat(case) else [f"[{', '.join(graph.inputs)}] = torch.utils._pytree.tree_leaves(inputs)"]


def _model_source(source: str) -> str:
    """The problem's own text, less the parts that only an evaluator needs."""
    lines = source.split("\n")
    for statement in reversed(ast.parse(source).body):
        if isinstance(statement, ast.FunctionDef) and re.fullmatch(r"get_(init_)?input(s|_variants)", statement.name):
            del lines[statement.lineno - 1 : statement.end_lineno]
    return "\n".join(lines).strip()


def _helpers(code: str) -> list[str]:
    """The helpers that the code uses, and those that they use."""
    helpers = render("helpers.py.jinja").split("\n\n\n")
    wanted: list[str] = []
    for helper in reversed(helpers):
        name = re.findall(r"def (\w+)", helper)[0]
        if re.search(rf"\b{name}\b", "\n".join([code, *wanted])):
            wanted.insert(0, helper)
    return wanted


def _reads(step: Step) -> list[Buffer]:
    return list(step.reads)


def _writes(step: Step) -> list[Buffer]:
    return list(step.writes) if isinstance(step, Kernel) else [step.result] if step.result else []


def _names(buffers: list[Buffer]) -> list[str]:
    return [buffer.name for buffer in buffers]


def _needed(steps: list[Step], results: list[Buffer]) -> list[Step]:
    wanted, kept = set(results), []
    for step in reversed(steps):
        if wanted.intersection(_writes(step)) or (isinstance(step, Call) and step.always):
            wanted.update(_reads(step))
            kept.append(step)
    return kept[::-1]


def _forward(steps: list[Step], outputs: list[Buffer]) -> list[str]:
    """Each buffer is released after its last use, or overwritten by the kernel that reads it last."""
    last_use = {buffer: step for step in steps for buffer in (*_writes(step), *_reads(step))}
    last_use_of_memory = {buffer.root: step for step in steps for buffer in (*_writes(step), *_reads(step))}
    returned = {buffer.root for buffer in outputs}
    made = {buffer for step in steps for buffer in _writes(step)}
    lines = []
    for step in steps:
        reused: dict[Buffer, Buffer] = {}
        if isinstance(step, Kernel):
            roots = [buffer.root for buffer in step.reads]
            dying = [
                b
                for b in step.reads
                if b.root.scratch and last_use_of_memory[b.root] is step and b.root not in returned
            ]
            fitting = (
                (new, old) for new in step.writes for old in dying if (old.shape, old.dtype) == (new.shape, new.dtype)
            )
            reused = {new: old for new, old in fitting if roots.count(old.root) == 1 and step.may_overwrite(old, new)}
        lines += _lines(step, reused)
        done = [
            buffer for buffer, last in last_use.items() if last is step and buffer in made and buffer not in outputs
        ]
        if done and step is not steps[-1]:
            lines.append(f"del {', '.join(_names(done))}")
    return lines


def _lines(step: Step, reused: dict[Buffer, Buffer] | None = None) -> list[str]:
    if isinstance(step, Call):
        code = step.code.format(*_names(step.reads))
        return [f"{step.result.name} = {code}" if step.result else code]
    lines = [
        f"{new.name} = {reused[new].name}  # overwritten in place"
        if reused and new in reused
        else f"{new.name} = torch.empty({list(new.shape)}, dtype={new.dtype}, device=device)"
        for new in step.writes
    ]
    arguments = ", ".join(_names(step.buffers))
    if step.language == "cpp":
        return [*lines, f"_kernels.{step.name}(*_pointers({arguments}))"]
    constants = ("".join(f"{name}={value}, " for name, value in launch.items()) for launch in step.launches)
    start = f"_launch(\n    {step.name}, lambda tiles: {step.grid},\n    {arguments}"
    return lines + [
        line for named in constants for line in f'{start},\n    {named}**_TILES["{step.name}"],\n)'.split("\n")
    ]
