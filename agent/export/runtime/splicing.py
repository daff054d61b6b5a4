"""Chooses the kernels for a Dynamo graph, and splices them in. The backend and `patch` both come through here."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import checkpoint, noop_context_fn

from agent.export.runtime.custom_op import call_operator, operand_names
from agent.export.runtime.kernels import Kernel, architecture_of
from agent.export.runtime.launchers import Launcher, build_side_by_side, launcher_of
from agent.export.runtime.step_matching import has_gradients
from agent.export.runtime.step_splicing import StepSplicer
from agent.export.runtime.tied_tables import join_lookups
from agent.graph.capture import tensors_in
from agent.graph.dataflow import example_of
from agent.graph.matching import NEAR_MISS, OTHER_SIZES, Match, Matcher
from agent.graph.replacing import replace_matches
from agent.graph.terms import Term


@dataclass(frozen=True)
class Decision:
    """What became of one place in a graph that has a kernel's operators."""

    kernel: str  # the name of its problem
    place: str  # the module that holds it
    inputs: str
    reason: str = ""  # why it was not replaced
    unexpected: bool = False  # the kernel is for this very function, and yet can't run

    @property
    def replaced(self) -> bool:
        return not self.reason

    @property
    def region(self) -> str:
        return f"{self.place} ({self.kernel}) on {self.inputs}"

    def __str__(self) -> str:
        return f"{self.region}: {f'not replaced, because {self.reason}' if self.reason else 'replaced'}"


def devices_in(module: fx.GraphModule) -> set[torch.device]:
    return {
        tensor.device for node in module.graph.find_nodes(op="placeholder") for tensor in tensors_in(example_of(node))
    }


def graphs_in(module: fx.GraphModule) -> list[fx.GraphModule]:
    """The graph, and those of the functions that it calls with activation checkpointing."""
    bodies = dict.fromkeys(getattr(module, call.args[0].target) for call in _checkpoints_in(module))
    return [module, *(graph for body in bodies for graph in graphs_in(body))]


def restore_checkpoints(module: fx.GraphModule) -> None:
    """For a graph that will run as it is. Dynamo's operator only marks a checkpoint for a compiler: run directly, it
    keeps every activation in torch 2.11, and in later versions draws other dropout masks the second time."""
    for graph in graphs_in(module):
        for call in _checkpoints_in(graph):
            call.target = _checkpointed
        graph.recompile()


def _checkpoints_in(module: fx.GraphModule) -> list[Any]:
    return [node for node in module.graph.nodes if getattr(node.target, "__name__", "") == "tag_activation_checkpoint"]


def _checkpointed(body: fx.GraphModule, *args: Any, **options: Any) -> Any:
    options.update(use_reentrant=False, context_fn=body.meta.get("_checkpoint_context_fn", noop_context_fn))
    return checkpoint(body, *args, **options)


def splice(
    module: fx.GraphModule, kernels: Sequence[tuple[Kernel, str]], frozen: bool, any_stream: bool = False
) -> list[Decision]:
    """Each kernel comes with the caller's objection to it, if any. The larger region wins, then the earlier kernel."""
    steps, others = ([pair for pair in kernels if pair[0].backward == backward] for backward in (True, False))
    decisions = []
    for graph in graphs_in(module):
        if steps and has_gradients(graph):
            decisions += _splice_with(splicer := StepSplicer(graph), graph, steps, any_stream)
            join_lookups(graph, splicer.matcher.flow)
        if others:
            decisions += _splice_with(_ForwardSplicer(graph, frozen), graph, others, any_stream)
    return decisions


class _ForwardSplicer:
    launchers = Launcher

    def __init__(self, module: fx.GraphModule, frozen: bool) -> None:
        self.matcher, self._frozen = Matcher(module), frozen
        self._chosen: dict[int, Launcher] = {}

    def find(self, launcher: Launcher) -> list[Match]:
        return self.matcher.find(launcher.block)

    def prepare(self, launcher: Launcher, match: Match) -> str:
        self._chosen[id(match)] = launcher
        if self._frozen:
            _freeze(launcher, match)
        return ""

    def stand_in(self, match: Match, operands: dict[int | str, Any], shapes: list[list[Any]]) -> Any:
        return call_operator(self._chosen[id(match)], operands, shapes, self._frozen)


def _splice_with(
    splicer: Any, module: fx.GraphModule, kernels: Sequence[tuple[Kernel, str]], any_stream: bool
) -> list[Decision]:
    found, decisions = [], []
    for device, (kernel, objection) in itertools.product(devices_in(module), kernels):
        if (device.type == "cuda") == kernel.architecture.startswith("sm_"):
            launcher = launcher_of(kernel, device, splicer.launchers)
            try:
                found += [(launcher, _qualified(match, launcher, objection)) for match in splicer.find(launcher)]
            except Exception as error:  # one problem that can't be traced must not fail the user's compile
                reason = f"its problem can't be traced here ({type(error).__name__}: {str(error).strip()[:200]})"
                decisions.append((-1, Decision(kernel.name, "the model", str(kernel.signature), reason)))
    found.sort(key=lambda pair: (bool(pair[1].objection), pair[1].objection == NEAR_MISS, -len(pair[1].terms)))
    build_side_by_side({launcher for launcher, match in found if not match.objection})

    matches, taken, explained = [], set[Term](), set[Term]()
    for launcher, match in found:
        if not match.terms.isdisjoint(taken) or (match.objection and not match.terms.isdisjoint(explained)):
            continue
        fault = "" if match.objection else _fault(launcher, any_stream) or splicer.prepare(launcher, match)
        reason, unexpected = match.objection or fault, bool(fault) or match.objection.startswith(OTHER_SIZES)
        decisions.append(
            (match.position, Decision(launcher.kernel.name, match.place, match.shapes, reason, unexpected))
        )
        (explained if reason else taken).update(match.terms)
        if not reason:
            matches.append(match)
    if matches:
        replace_matches(module, splicer.matcher.flow, matches, splicer.stand_in)
    return [decision for _, decision in sorted(decisions, key=lambda pair: pair[0])]


def _fault(launcher: Launcher, any_stream: bool) -> str:
    if any_stream and not (launcher.fault or launcher.any_stream):
        return "the kernel can launch only on the default stream, and so not in a CUDA graph"
    return launcher.fault


def _qualified(match: Match, launcher: Launcher, objection: str) -> Match:
    kernel = launcher.kernel
    if match.objection == NEAR_MISS:
        return match
    if (architecture := architecture_of(launcher.device)) != kernel.architecture:
        objection = f"the kernel was verified on {kernel.architecture}, and this is {architecture}"
    objection = objection or launcher.precision_objection() or match.objection
    return replace(match, objection=f"{objection} ({kernel.signature})" if objection == OTHER_SIZES else objection)


def _freeze(launcher: Launcher, match: Match) -> None:
    """Only the model's own tensors stay the same from call to call."""
    operands = {name: match.operands[name] for name in operand_names(launcher.block) if isinstance(name, str)}
    arguments = {name: each.holder.node.meta.get("grapharg") for name, each in operands.items()}
    if operands and all(argument and _is_in_a_module(argument) for argument in arguments.values()):
        owners = {name: argument.example for name, argument in arguments.items()}  # type: ignore[union-attr]
        views = {name: owners[name].detach().permute(each.order).reshape(each.shape) for name, each in operands.items()}
        launcher.freeze(views, list(owners.values()))


def _is_in_a_module(argument: Any) -> bool:
    return isinstance(argument.example, torch.nn.Parameter) or "_buffers" in repr(argument.source)
