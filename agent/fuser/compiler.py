"""The stages in order. One model gives several programs, which differ in how much they fuse."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from agent.fuser.codegen.kernel import Config
from agent.fuser.codegen.module import Case, assemble
from agent.fuser.ir.graph import Declined, Graph
from agent.fuser.passes import rewrite
from agent.fuser.passes.planner import Plan, Planner, Strategy
from agent.fuser.trace import export, trace
from evaluator import Settings
from evaluator.device.policy import HALF_TYPES


@dataclass(frozen=True)
class Program:
    approach: str
    rewrites: list[str]
    case: Case
    graph: Graph
    plan: Plan

    def source(self, tiles: dict[str, Config] | None = None) -> str:
        return assemble(self.case, self.graph, self.plan, tiles)


def compile_model(
    model: nn.Module, source: str, arguments: list[Any], inputs: list[Any], settings: Settings, language: str
) -> list[Program]:
    """The distinct programs, the most fused first. The last, with the library's convolutions, is the safest."""
    half = HALF_TYPES.get(settings.precision)
    if half and language == "cpp":
        raise Declined("its C++ kernels are for fp32 only")
    exported = export(model, inputs)
    graph = trace(exported, model, {torch.float32, half or torch.float32})
    case = Case(source, arguments, inputs, model.training if _depends_on_mode(model, inputs, exported) else None)
    programs: dict[str, Program] = {}
    for approach, rules, strategy in _approaches(settings, language, half is not None):
        rewritten, used = rewrite.rewrite(graph, rules)
        program = Program(approach, used, case, rewritten, Planner(rewritten, strategy).plan())
        if program.plan.kernels:
            programs[program.source()] = program
    if not programs:
        raise Declined("the model has no operator that it can fuse")
    return list(programs.values())


def _approaches(
    settings: Settings, language: str, half: bool
) -> Iterator[tuple[str, dict[str, rewrite.Rule], Strategy]]:
    """Where two give the same program, the later name stands."""
    exact = rewrite.EXACT_RULES
    if language == "triton" and settings.tf32_products:
        yield "fp16 products", exact | rewrite.TF32_RULES, Strategy(language, fuse_convolutions=True)
    elif language == "triton" and not half:
        fused = Strategy(language, fuse_convolutions=settings.tf32_convolutions)
        yield "split products", exact | rewrite.FP32_RULES, fused
    if language == "triton" and (settings.tf32_convolutions or half):
        yield "whole chain, recomputed", exact, Strategy(language, fuse_convolutions=True, recompute=True)
        yield "whole chain", exact, Strategy(language, fuse_convolutions=True)
    yield "fused tail", exact, Strategy(language)


def _depends_on_mode(model: nn.Module, inputs: list[Any], exported: torch.export.ExportedProgram) -> bool:
    modes = {module: module.training for module in model.modules()}
    try:
        return export(model.train(not model.training), inputs).graph_module.code != exported.graph_module.code
    except Declined:
        return True
    finally:
        for module, training in modes.items():
            module.training = training
