"""The parts of those projects' JSON that an import reads. Other fields are ignored."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, NonNegativeInt, ValidationError

from evaluator import UsageError
from evaluator.limits import MIB
from evaluator.text import read_text

_MOST_BYTES = 256 * MIB
_Model = TypeVar("_Model", bound=BaseModel)


class UnsupportedError(UsageError):
    """The definition is valid, but no problem can stand for it. The message names the feature."""


class Axis(BaseModel):
    type: Literal["const", "var", "expr"] = "const"
    value: NonNegativeInt | None = None
    expression: str | None = None


class Tensor(BaseModel):
    shape: list[str] | None  # a Python scalar has none
    dtype: str
    description: str | None = None


class Definition(BaseModel):
    name: str
    axes: dict[str, Axis]
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    reference: str  # Python that defines run()
    description: str | None = None
    constraints: list[str] | None = None
    custom_inputs_entrypoint: str | None = None

    @property
    def variables(self) -> list[str]:
        return [name for name, axis in self.axes.items() if axis.type == "var"]


class Input(BaseModel):
    type: Literal["random", "scalar", "safetensors", "custom"] = "random"
    value: bool | int | float | None = None


class Workload(BaseModel):
    axes: dict[str, NonNegativeInt]
    inputs: dict[str, Input] = {}


def read_definition(path: Path) -> Definition:
    values = list(_json_values(path))
    if len(values) != 1:
        raise UsageError(
            f"{path} holds {len(values)} JSON values, and a definition is one. Workloads go to --workloads."
        )
    definition = _validated(Definition, values[0], f"{path} is not a definition of flashinfer-bench or SOL-ExecBench")
    for name, axis in definition.axes.items():
        if (axis.type == "const" and axis.value is None) or (axis.type == "expr" and not axis.expression):
            raise UsageError(f"{path}: the {axis.type} axis `{name}` has no value.")
    for name, tensor in (definition.inputs | definition.outputs).items():
        if unknown := [axis for axis in tensor.shape or [] if axis not in definition.axes and not axis.isdecimal()]:
            raise UsageError(f"{path}: `{name}` has the axis `{unknown[0]}`, which is not defined.")
    return definition


def read_workloads(path: Path, definition: Definition) -> list[Workload]:
    """SOL-ExecBench has one a line. flashinfer-bench wraps each in a trace, which names its definition."""
    workloads, others = [], set()
    for number, value in enumerate(_json_values(path), 1):
        if isinstance(value, dict) and "workload" in value:
            if (owner := value.get("definition", definition.name)) != definition.name:
                others.add(str(owner))
                continue
            value = value["workload"]
        workload = _validated(Workload, value, f"{path}: entry {number} is not a workload")
        if missing := [name for name in definition.variables if name not in workload.axes]:
            raise UsageError(f"{path}: workload {number} gives no value for the axis `{missing[0]}`.")
        workloads.append(workload)
    if not workloads:
        hint = f" It has workloads of {min(others)}." if others else ""
        raise UsageError(f"{path} has no workload of {definition.name}.{hint}")
    return workloads


def _json_values(path: Path) -> Iterator[Any]:
    """Of a file with one value, with one on each line, or with a list of them."""
    text, decoder, position = read_text(path, _MOST_BYTES), json.JSONDecoder(), 0
    if text.startswith("version https://git-lfs"):
        raise UsageError(f"{path} is only a Git LFS pointer. Fetch its content with `git lfs pull`.")
    while True:
        while text[position : position + 1].isspace():
            position += 1
        if position == len(text):
            return
        try:
            value, position = decoder.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{path} is not valid JSON ({error}).") from None
        yield from value if isinstance(value, list) else [value]


def _validated(model: type[_Model], value: Any, complaint: str) -> _Model:
    try:
        return model.model_validate(value)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "at the top"
        raise UsageError(f"{complaint} ({where}: {first['msg']}).") from None
