"""From a schedule to the source of a standalone module."""

import ast
import inspect
import re
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from agent.fuser.codegen import embedded
from agent.fuser.codegen.cpp import CppPrinter
from agent.fuser.codegen.implicit_gemm import ConvPrinter, PackPrinter
from agent.fuser.codegen.library import to_torch
from agent.fuser.codegen.render import render
from agent.fuser.codegen.triton import RowPrinter
from agent.fuser.ir.graph import Graph
from agent.fuser.ir.loops import Buffer
from agent.fuser.ir.schedule import Config, ConvKernel, Kernel, LibraryCall, PackKernel, RowKernel, Schedule, Step
from agent.fuser.passes.source import literal

_TRITON_PRINTERS: dict[type, Any] = {RowKernel: RowPrinter, ConvKernel: ConvPrinter, PackKernel: PackPrinter}


@dataclass(frozen=True)
class Example:
    """The model and the call that the kernels are written for. On any other, the module runs the original forward."""

    source: str
    kind: type[torch.nn.Module]
    arguments: list[Any]
    inputs: list[Any]
    modes: list[bool] | None  # each submodule's `training`, or None if the graph is the same in both modes


def write_module(example: Example, graph: Graph, schedule: Schedule, tiles: dict[str, Config] | None = None) -> str:
    cpp = schedule.language == "cpp"
    leaves = zip(graph.inputs, tree_leaves(example.inputs), strict=True)
    tensors = [name for name, leaf in leaves if torch.is_tensor(leaf)] + list(graph.weights)
    nested = any(isinstance(value, list | tuple | dict) for value in example.inputs)
    devices = {
        tensor.device.type
        for tensor in (*tree_leaves(example.inputs), *graph.weights.values())
        if torch.is_tensor(tensor)
    }
    functions, sources = _functions(schedule.kernels, cpp)
    forward = [line for step in schedule.forward for line in _lines(step, functions, cpp)]
    tiles = {kernel.name: kernel.configs[0] for kernel in schedule.kernels} | (tiles or {})
    code = render(
        "module.py.jinja",
        cpp_helpers=render("helpers.cpp.jinja") if cpp else "",
        kernels=sources.values(),
        tiles={name: tiles[name] for name in sources},
        arguments=literal(embedded._describe_arguments(example.kind, *example.arguments)),
        modes=example.modes,
        signature=literal(embedded._describe(example.inputs)),
        layouts=embedded._layouts(example.inputs) if graph.layout_matters else None,
        weights=list(graph.weights),
        weight_signature=literal(embedded._describe(list(graph.weights.values()))),
        device_type="cuda" if "cuda" in devices else "cpu",
        inputs=graph.inputs,
        nested=nested,
        first_tensor=tensors[0],
        watched=_names(schedule.watched),
        derived=_names(schedule.derived),
        derive=[line for step in schedule.derive for line in _lines(step, functions, cpp)],
        forward=[*forward, f"return {graph.returns.format(*_names(schedule.outputs))}"],
    )
    problem = _model_source(example.source)
    generated = _apart_from(problem, "\n\n\n".join([*_helpers(code), code]))
    return render("file.py.jinja", problem=problem, cpp=cpp, generated=generated) + "\n"


def _printer(kernel: Any, cpp: bool) -> Any:
    return CppPrinter(kernel) if cpp else _TRITON_PRINTERS[type(kernel)](kernel)


def _functions(kernels: list[Kernel], cpp: bool) -> tuple[dict[Kernel, str], dict[str, str]]:
    """Each kernel's function, and each function's source. Equal kernels, as in a stack of layers, share the first's."""
    first: dict[tuple[Any, ...], str] = {}
    functions: dict[Kernel, str] = {}
    sources: dict[str, str] = {}
    for kernel in kernels:
        source = _printer(kernel, cpp).source()
        places = {name: f"<{place}>" for place, name in enumerate([kernel.name, *_names(kernel.buffers)])}
        words = [places.get(word, word) for word in re.split(r"(\w+)", source)]
        key = ("".join(words), str(kernel.configs), *((buffer.shape, buffer.dtype) for buffer in kernel.buffers))
        functions[kernel] = first.setdefault(key, kernel.name)
        sources.setdefault(functions[kernel], source)
    return functions, sources


def _lines(step: Step, functions: dict[Kernel, str], cpp: bool) -> list[str]:
    if isinstance(step, LibraryCall):
        call = to_torch(step.node).format(*_names(step.reads))
        lines = [f"{step.writes[0].name} = {call}" if step.writes else call]
    else:
        assert isinstance(step, Kernel)
        lines = [*_allocations(step), *_launches(step, functions[step], cpp)]
    return [*lines, f"del {', '.join(_names(step.frees))}"] if step.frees else lines


def _allocations(kernel: Kernel) -> list[str]:
    return [
        f"{new.name} = {kernel.overwrites[new].name}  # overwritten in place"
        if new in kernel.overwrites
        else f"{new.name} = torch.empty({list(new.shape)}, dtype={new.dtype}, device=device)"
        for new in kernel.writes
    ]


def _launches(kernel: Kernel, function: str, cpp: bool) -> list[str]:
    arguments = ", ".join(_names(kernel.buffers))
    if cpp:
        return [f"_kernels.{function}(*_pointers({arguments}))"]
    lines = []
    for launch in kernel.launches:
        constants = "".join(f"{name}={value}, " for name, value in launch.items())
        lines += ["_launch(", f"    {function}, lambda tiles: {_printer(kernel, cpp).grid()},", f"    {arguments},"]
        lines += [f'    {constants}**_TILES["{function}"],', ")"]
    return lines


def _names(buffers: list[Buffer]) -> list[str]:
    return [buffer.name for buffer in buffers]


def _model_source(source: str) -> str:
    """The problem's own text, less the functions that only an evaluator calls."""
    lines = source.split("\n")
    for statement in reversed(ast.parse(source).body):
        if isinstance(statement, ast.FunctionDef) and re.fullmatch(r"get_(init_)?input(s|_variants)", statement.name):
            first = min([statement.lineno, *(decorator.lineno for decorator in statement.decorator_list)])
            rest = lines[: first - 1] + lines[statement.end_lineno :]
            if not re.search(rf"\b{statement.name}\b", "\n".join(rest)):
                lines = rest
    return "\n".join(lines).strip()


def _apart_from(problem: str, generated: str) -> str:
    """Renames the generated functions whose names the problem uses too, such as a `_gelu` of its own."""
    taken = set(re.findall(r"\w+", problem))
    for name in taken.intersection(re.findall(r"^(?:def )?(\w+)(?:\(| = )", generated, re.MULTILINE)):
        new = name
        while new in taken:
            new += "_"
        generated = re.sub(rf"(?<![\w.']){name}\b", new, generated)
    return generated


def _helpers(code: str) -> list[str]:
    """The helpers that the code uses, and those that they use. A helper stands after all that it uses."""
    python = re.sub(r'_build\(r""".*?"""\)', "_build()", code, flags=re.DOTALL)  # C++ has helpers of its own
    used, wanted = set(re.findall(r"(?<![\w.'])\w+", python)), []
    for helper in reversed(_all_helpers()):
        if re.findall(r"def (\w+)", helper)[0] in used:
            wanted.append(helper)
            used.update(re.findall(r"(?<![\w.`])\w+", helper))
    return wanted[::-1]


@cache
def _all_helpers() -> list[str]:
    shared = (embedded._describe, embedded._describe_arguments, embedded._layouts)
    return [*render("helpers.py.jinja").split("\n\n\n"), *(inspect.getsource(function).strip() for function in shared)]
