"""The stages in order. One model gives several programs, which differ in how much they fuse."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from agent.fuser.codegen.module import Example, write_module
from agent.fuser.ir.graph import Declined, Graph
from agent.fuser.ir.schedule import Config, Schedule
from agent.fuser.passes import rewrite
from agent.fuser.passes.importing import import_model
from agent.fuser.passes.planner import Strategy, plan
from evaluator import Settings
from evaluator.device.policy import HALF_TYPES
from evaluator.limits import SOURCE_BYTES

_TYPES = {"triton": (torch.float32, torch.float16, torch.bfloat16), "cpp": (torch.float32,)}


@dataclass(frozen=True)
class Program:
    """One way to compute a model. `approach` and `rewrites` are stored in the record of its kernel."""

    approach: str
    rewrites: list[str]
    example: Example
    graph: Graph
    schedule: Schedule

    def source(self, tiles: dict[str, Config] | None = None) -> str:
        return write_module(self.example, self.graph, self.schedule, tiles)


def compile_model(
    model: nn.Module, source: str, arguments: list[Any], inputs: list[Any], settings: Settings, language: str
) -> list[Program]:
    """The distinct programs, the most fused first. The last, with the library's convolutions, is the safest."""
    if language == "cpp" and settings.precision in HALF_TYPES:
        raise Declined("its C++ kernels are for fp32 only")
    graph = import_model(model, inputs, _TYPES[language])
    modes = (
        [module.training for module in model.modules()] if _depends_on_mode(model, inputs, graph, language) else None
    )
    example = Example(source, type(model), arguments, inputs, modes)
    programs: dict[str, Program] = {}
    for approach, rules, strategy in _approaches(settings, language):
        rewritten, used = rewrite.rewrite(graph, rules)
        program = Program(approach, used, example, rewritten, plan(rewritten, strategy))
        if program.schedule.kernels:
            programs[program.source()] = program
    if not programs:
        halves = language == "cpp" and any(node.dtype in HALF_TYPES.values() for node in graph.nodes)
        hint = " in fp32, the only type of its C++ kernels" if halves else ""
        raise Declined(f"the model has no operator that it can fuse{hint}")
    fitting = [program for text, program in programs.items() if len(text.encode()) <= SOURCE_BYTES]
    if not fitting:
        raise Declined("the model is too large for one kernel file. Use `optimize`, which works on its regions")
    return fitting


def _approaches(settings: Settings, language: str) -> Iterator[tuple[str, dict[str, rewrite.Rule], Strategy]]:
    """Where two give the same program, the later name stands."""
    exact = rewrite.EXACT_RULES
    if language == "triton":
        # An implicit GEMM has 16-bit operands, which fp32 may become only where TF32 is allowed.
        types = (*HALF_TYPES.values(), torch.float32) if settings.tf32_convolutions else (*HALF_TYPES.values(),)
        if settings.tf32_products:
            yield "fp16 products", exact | rewrite.TF32_RULES, Strategy(language, types)
        elif settings.precision not in HALF_TYPES:
            yield "split products", exact | rewrite.FP32_RULES, Strategy(language, types)
        yield "whole chain, recomputed", exact, Strategy(language, types, recompute=True)
        yield "whole chain", exact, Strategy(language, types)
    yield "fused tail", exact, Strategy(language)


def _depends_on_mode(model: nn.Module, inputs: list[Any], graph: Graph, language: str) -> bool:
    modes = {module: module.training for module in model.modules()}
    try:
        for module, training in modes.items():
            module.training = not training
        return import_model(model, inputs, _TYPES[language]) != graph
    except Declined:
        return True
    finally:
        for module, training in modes.items():
            module.training = training
