"""Recognises files that are passed as a problem but are something else, and says what to do with them."""

import ast
import json
import re
from contextlib import suppress
from pathlib import Path

from evaluator.source.static import parse

_OBJECT = re.compile(r'\s*\{\s*"')
_PROJECTS = "flashinfer-bench or SOL-ExecBench"
_WRITE_ONE = "Write a Python file that defines `Model`, `get_inputs()` and `get_init_inputs()`"
_IMPORT = "Convert it with `fusewright import {} -o problem.py`."
_SAVED_MODEL = f"{_WRITE_ONE}, or load the model in Python and pass it to `agent.optimize`."
_KERNEL_SOURCE = "Wrap it in a Python file that defines `ModelNew`, and judge it with `fusewright eval PROBLEM FILE`."
_BY_SUFFIX = {
    ".onnx": f"an ONNX model. {_WRITE_ONE}, with the same model in PyTorch.",
    ".parquet": "a Parquet table. Write the problem in one of its rows to a .py file, and pass that.",
    ".md": "a Markdown file. If it is a model's reply, judge it with `fusewright eval PROBLEM FILE`.",
    **dict.fromkeys([".yml", ".yaml"], f"a YAML file, such as a GPU MODE task. {_WRITE_ONE} from its reference."),
    **dict.fromkeys([".pt", ".pth", ".pt2", ".ckpt", ".safetensors", ".gguf"], f"a saved model. {_SAVED_MODEL}"),
    **dict.fromkeys([".cu", ".cuh", ".cpp", ".cc"], f"C++ or CUDA source. {_KERNEL_SOURCE}"),
}
_KERNELBOOK = (
    "It is in KernelBook's form, where get_init_inputs() returns [arguments, keywords]. Name the class `Model`, and "
    "return one list of positional arguments, with no keywords."
)


def foreign_file(path: Path) -> str:
    """What a file is and what to do with it, where its name shows that. Otherwise nothing."""
    return _BY_SUFFIX.get(path.suffix.lower(), "")


def foreign_text(text: str, name: str) -> str:
    """Likewise for JSON, much of which is also valid Python."""
    try:
        value, _ = json.JSONDecoder().raw_decode(text.lstrip())
    except (ValueError, RecursionError):
        return f"damaged JSON. If it is a definition, mend it. {_IMPORT.format(name)}" if _OBJECT.match(text) else ""
    if isinstance(value, list) and value:
        value = value[0]
    if not isinstance(value, dict):
        return ""
    if "cells" in value:
        return f"a Jupyter notebook. {_SAVED_MODEL}"
    if "sources" in value and "spec" in value:
        return f"a solution of {_PROJECTS}. Take its definition instead. {_IMPORT.format('DEFINITION')}"
    if "workload" in value or "uuid" in value:
        return f"a list of workloads of {_PROJECTS}. {_IMPORT.format(f'DEFINITION --workloads {name}')}"
    if "axes" in value or "reference" in value:
        return f"a definition of {_PROJECTS}. {_IMPORT.format(name)}"
    return f"JSON, in no format that fusewright knows. {_WRITE_ONE}."


def foreign_convention(source: str) -> str:
    """For a Python file that has failed as a problem: the other convention that it seems to follow, or nothing."""
    defined: dict[str, ast.stmt] = {}
    with suppress(SyntaxError):
        defined = {node.name: node for node in parse(source).body if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    if "get_init_inputs" in defined and _returns_arguments_and_keywords(defined["get_init_inputs"]):
        return _KERNELBOOK
    if "Model" in defined:
        return ""
    if "ModelNew" in defined:
        return "It defines `ModelNew`, so it is a candidate. Judge it with `fusewright eval PROBLEM FILE`."
    if "ref_kernel" in defined:
        return "It is a GPU MODE reference. Call `ref_kernel` in `Model.forward`, and `generate_input` in `get_inputs`."
    if "run" in defined:
        return f"If it is the reference of a flashinfer-bench definition, take that. {_IMPORT.format('DEFINITION')}"
    return ""


def _returns_arguments_and_keywords(function: ast.stmt) -> bool:
    for node in ast.walk(function):
        match node:
            case ast.Return(ast.List([ast.List(), ast.Dict()]) | ast.Tuple([ast.List(), ast.Dict()])):
                return True
    return False
