"""Describes a version's public surface as plain data. It uses only the command line and the exported names."""

import dataclasses
import inspect
import re
import shlex
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import get_args

from pydantic import BaseModel

FIXTURES = Path(__file__).with_name("fixtures")
RECORDED_FOLDER = "/home/user/project"  # stands for the workspace's absolute path in the stored files
_QUICK = "--device cpu --baselines eager"
_KEYED_BY_DATA = {"labels", "left_out", "versions", "flags", "tuned", "renamed", "baseline_kernels"}

# Each of these is run with --json in a copy of the stored workspace.
COMMANDS = {
    name: shlex.split(command)
    for name, command in {
        "problems": "problems",
        "cache": "cache",
        "leaderboard": "leaderboard scale",
        "show": "show scale",
        "report": "report -o report.html",
        "eval": f"eval scale.py reply.md {_QUICK}",
        "prompt": f"prompt scale.py {_QUICK}",
        "submit": f"submit shift.py reply.md {_QUICK}",
        "replay": "replay scale --device cpu --max-loss 1",
        "export": f"export scale -o exported.py {_QUICK}",
        "audit": f"audit samples level1 {_QUICK}",
        "doctor": "doctor --device cpu",
    }.items()
}


def exported_names():
    """Maps each exported name, method and field to what a caller can rely on."""
    surface = {}
    for package in map(import_module, ("agent", "evaluator")):
        for name in package.__all__:
            surface |= _describe(f"{package.__name__}.{name}", getattr(package, name))
    return surface


def flags_in(help_text):
    """Maps each flag in a command's help to whether it takes a value."""
    flags = {}
    for names, placeholder in re.findall(r"^  (-[\w-]+(?:(?:, | / )-[\w-]+)*)( \S+)?", help_text, re.MULTILINE):
        flags |= dict.fromkeys(re.findall(r"-[\w-]+", names), bool(placeholder))
    return flags


def fields_in(value, path=""):
    """Maps each field of a JSON value to its type. A null has none."""
    if isinstance(value, dict):
        fields = {path: "object"}
        if path.rpartition(".")[2] not in _KEYED_BY_DATA:
            for key, inner in value.items():
                fields |= fields_in(inner, f"{path}.{key}")
        return fields
    kinds = {bool: "boolean", int: "number", float: "number", str: "string", list: "array", type(None): None}
    return {path: kinds[type(value)]}


def _describe(name, thing):
    if not inspect.isclass(thing):
        return {name: {"parameters": _parameters(thing)}}
    if issubclass(thing, Exception):
        bases = [base.__name__ for base in thing.__mro__ if issubclass(base, Exception)]
        return {f"{name} is a {base}": {"exit_code": thing.exit_code} for base in bases}
    surface = {name: {"abstract": sorted(getattr(thing, "__abstractmethods__", ()))}}
    if issubclass(thing, BaseModel):
        surface |= _model_fields(name, thing)
    else:
        surface[name]["parameters"] = _parameters(thing.__init__) if "__init__" in vars(thing) else []
    if dataclasses.is_dataclass(thing):
        surface |= {f"{name}.{field.name}": {} for field in dataclasses.fields(thing) if field.name[0] != "_"}
    for member in sorted(set(dir(thing)) - set(dir(BaseModel))):
        if member.startswith("_") and member not in ("__enter__", "__exit__"):
            continue
        if isinstance(inspect.getattr_static(thing, member), property | cached_property):
            surface[f"{name}.{member}"] = {}
        elif inspect.isroutine(method := getattr(thing, member)):
            surface[f"{name}.{member}"] = {"parameters": _parameters(method)}
            for returned in _models_in(inspect.signature(method).return_annotation):
                if returned.__name__ not in import_module("evaluator").__all__:
                    surface |= {key: {} for key in _model_fields(f"{name}.{member}()", returned)}
    return surface


def _model_fields(name, model):
    surface = {}
    for key, field in model.model_fields.items():
        default = "required" if field.is_required() else repr(field.get_default(call_default_factory=True))
        surface[f"{name}.{key}"] = {"default": default}
        for inner in _models_in(field.annotation):
            surface |= _model_fields(f"{name}.{key}", inner)
    return surface


def _models_in(annotation):
    if arguments := get_args(annotation):
        return [model for argument in arguments for model in _models_in(argument)]
    return [annotation] if inspect.isclass(annotation) and issubclass(annotation, BaseModel) else []


def _parameters(function):
    parameters = inspect.signature(function).parameters.values()
    return [[p.name, p.kind.name, _default(p)] for p in parameters if not p.name.startswith("_")]


def _default(parameter):
    if parameter.default is parameter.empty:
        return "variadic" if parameter.kind.name.startswith("VAR_") else "required"
    return "a function" if callable(parameter.default) else repr(parameter.default)
