"""Writes the problem: the definition's reference as it is, its axes as constants, and a model that calls it."""

import ast
import builtins
import keyword
import re
import symtable
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass

from agent.interop.definitions import inputs
from agent.interop.definitions.expressions import spelled
from agent.interop.definitions.schema import Definition, UnsupportedError, Workload
from agent.interop.definitions.sizes import Sizes, choose_sizes
from agent.interop.definitions.structure import offset_totals
from evaluator import UsageError
from evaluator.source.axes import Axes
from evaluator.source.constants import constants
from evaluator.source.static import parse
from evaluator.text import normalise

_OWN_NAMES = ("Model", "ModelNew", "get_inputs", "get_init_inputs", "get_input_variants", "AXES", "DEFINITION")
_RANDOM = re.compile(r"multinomial|bernoulli_?|rand(n|int|perm)?(_like)?|(uniform|normal|exponential)_|gumbel_softmax")
_TYPES = (*inputs.FLOATS, *inputs.FLOAT8S, *inputs.INTEGERS, "bool")


@dataclass(frozen=True)
class Converted:
    text: str
    axes: Axes
    notes: list[str]  # where the problem differs from the workloads, or rests on a guess


def convert(definition: Definition, workloads: list[Workload]) -> Converted:
    try:
        reference = _reference(definition)
        _check_supported(definition, parse(reference))
        return _Writer(definition, reference, choose_sizes(definition, workloads)).write()
    except UnsupportedError as error:
        raise UnsupportedError(f"{definition.name} is not supported: {error}.") from None


def _reference(definition: Definition) -> str:
    """Its code, with any name that a problem needs for itself changed. SOL-ExecBench's often has a `get_inputs`."""
    source = normalise(definition.reference).strip()
    try:
        tree = parse(source)
    except SyntaxError as error:
        raise UsageError(
            f"The reference of {definition.name} is not valid Python (line {error.lineno}: {error.msg})."
        ) from None
    functions = {node.name for node in tree.body if isinstance(node, ast.FunctionDef)}
    for needed in filter(None, ["run", definition.custom_inputs_entrypoint]):
        if needed not in functions:
            raise UsageError(f"The reference of {definition.name} does not define `{needed}`.")
    return _renamed(source)


def _renamed(code: str) -> str:
    return re.sub(rf"(?<![\w.\"'])({'|'.join(_OWN_NAMES)})\b", r"reference_\1", code)


def _check_supported(definition: Definition, reference: ast.Module) -> None:
    for name, tensor in (definition.inputs | definition.outputs).items():
        if tensor.dtype not in _TYPES:
            raise UnsupportedError(f"`{name}` has the type {tensor.dtype}, which the judge can't vary or compare")
    if not any(tensor.shape is not None for tensor in definition.outputs.values()):
        raise UnsupportedError("it returns no tensor")
    functions = {node.name: node for node in reference.body if isinstance(node, ast.FunctionDef)}
    waiting = [functions.pop("run")]
    while waiting:
        for node in ast.walk(waiting.pop()):
            if isinstance(node, ast.Name) and node.id in functions:
                waiting.append(functions.pop(node.id))
            elif isinstance(node, ast.Attribute) and _RANDOM.fullmatch(node.attr):
                raise UnsupportedError(
                    f"it is a sampling operation (it calls `{node.attr}`), whose result no kernel could repeat"
                )


class _Writer:
    def __init__(self, definition: Definition, reference: str, sizes: Sizes) -> None:
        self._definition, self._reference, self._sizes = definition, reference, sizes
        self._given = sizes.workload.inputs if sizes.workload else {}
        self._taken = {*_OWN_NAMES, *inputs.HELPERS, *vars(builtins), *_globals_of(reference), "torch", "self", "drawn"}
        self._constants = {name: self._identifier(name) for name in definition.axes}
        # Where an axis is raised to a floor, shapes use the raised value.
        self._axes = self._constants | {name: self._identifier(f"used_{name}") for name in sizes.floors}
        self._inputs = {name: self._identifier(name) for name in definition.inputs}
        self._notes: list[str] = []
        custom = not self._given or any(given.type == "custom" for given in self._given.values())
        self._entry = _renamed(definition.custom_inputs_entrypoint or "") if custom else ""

    def write(self) -> Converted:
        arguments, body = ", ".join(self._inputs.values()), "\n    ".join(self._input_lines())
        code = [
            f"class Model(torch.nn.Module):\n    def forward(self, {arguments}):\n        return run({self._call()})",
            *(helper for name, helper in inputs.HELPERS.items() if f"{name}(" in body),
            f"def get_inputs():\n    {body}",
            "def get_init_inputs():\n    return []",
        ]
        settings = "\n".join(self._constant_lines())
        read = constants("\n".join([settings, *code]))
        ranges = {self._constants[name]: ends for name, ends in self._sizes.ranges.items()}
        axes = {name: (low, high) for name, (low, high) in ranges.items() if low < high and name in read}
        if axes:
            settings += "\nAXES = {" + ", ".join(f'"{name}": {ends}' for name, ends in axes.items()) + "}"
        has_torch = re.search(r"^import torch$", self._reference, re.MULTILINE)
        head = f"{self._docstring()}\n\n{self._reference}" + ("" if has_torch else "\n\n\nimport torch")
        return Converted("\n\n\n".join([head, settings, *code]) + "\n", axes, self._notes)

    def _call(self) -> str:
        """In run()'s own order where the names show it, since a tool may have sorted the definition's keys."""
        [*_, run] = (n for n in parse(self._reference).body if isinstance(n, ast.FunctionDef) and n.name == "run")
        parameters = [argument.arg for argument in (*run.args.posonlyargs, *run.args.args)]
        order = parameters if set(parameters) == set(self._inputs) else list(self._inputs)
        return ", ".join(self._inputs[name] for name in order)

    def _docstring(self) -> str:
        definition = self._definition
        described = [
            f"{name}: {t.description}" for name, t in (definition.inputs | definition.outputs).items() if t.description
        ]
        constraints = [f"Always true: {constraint}" for constraint in definition.constraints or []]
        lines = [definition.description or definition.name, "", *described, *constraints]
        text = "\n".join(textwrap.fill(line, 116, subsequent_indent="    ") for line in lines).strip()
        printable = "".join(c if c.isprintable() or c == "\n" else " " for c in text)
        return '"""' + printable.replace("\\", "\\\\").replace('"', '\\"') + '\n"""'

    def _constant_lines(self) -> Iterable[str]:
        sizes, values = self._sizes, self._sizes.at(self._sizes.stated)
        yield f"DEFINITION = {self._definition.name!r}"
        yield from (f"{self._constants[name]} = {value}" for name, value in (sizes.constants | sizes.stated).items())
        for name in sizes.order:
            if name in sizes.derived:
                yield f"{self._axes[name]} = {spelled(sizes.derived[name], self._axes)}"
            else:
                floors = ", ".join(spelled(floor, self._axes) for floor in sizes.floors[name])
                yield f"{self._axes[name]} = max({self._constants[name]}, {floors})"
        for name, tensor in self._definition.inputs.items():
            if tensor.shape is None and not self._entry:
                value = inputs.scalar_value(self._definition, name, self._given.get(name), values)
                if name not in self._given or self._given[name].value is None:
                    self._notes.append(f"No workload gives a value for `{name}`, so it is {value:g}.")
                yield f"{self._inputs[name]} = {value!r}".replace("= inf", "= 1e999").replace("= -inf", "= -1e999")

    def _input_lines(self) -> list[str]:
        definition = self._definition
        if self._entry:
            sizes = ", ".join(f"{name!r}: {constant}" for name, constant in self._axes.items())
            return [
                f"drawn = {self._entry}({{{sizes}}}, torch.get_default_device())",
                f"return [drawn[name] for name in {list(definition.inputs)}]",
            ]
        offsets, items = offset_totals(definition), []
        for name, tensor in definition.inputs.items():
            if tensor.shape is None:
                items.append(self._inputs[name])
            elif name in offsets:
                items.append(f"{self._inputs[name]}.to(torch.{tensor.dtype})")
            else:
                items.append(inputs.tensor_code(definition, name, self._given.get(name), self._axes))
        if recorded := [name for name, given in self._given.items() if given.type == "safetensors"]:
            self._notes.append(f"These are drawn at random, not read from the workloads' files: {', '.join(recorded)}.")
        lines = inputs.offset_lines(definition, self._axes, self._inputs)
        return [*lines, "return [", *(f"    {item}," for item in items), "]"]

    def _identifier(self, name: str) -> str:
        name = re.sub(r"^(?=\d|$)|\W", "_", name, flags=re.ASCII)
        while name in self._taken or keyword.iskeyword(name):
            name += "_"
        self._taken.add(name)
        return name


def _globals_of(code: str) -> set[str]:
    symbols = symtable.symtable(code, "reference", "exec").get_symbols()
    return {symbol.get_name() for symbol in symbols}
