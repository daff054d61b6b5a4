"""Runs a model, and notes what some of its modules are given, what they return, and how long they take."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from agent.export.describing import Unsuitable, template_of
from agent.export.runtime.layouts import gather
from agent.model.subject import Subject, tensors_in

_RUNS = 5


@dataclass
class Call:
    takes: Any = None  # templates
    returns: Any = None
    objection: str = ""
    share: float = 0  # of the whole model's time
    values: list[torch.Tensor] = field(default_factory=list)


def profile(subject: Subject, model: nn.Module, modules: Iterable[nn.Module]) -> dict[nn.Module, list[Call]]:
    """Each module's different calls. Those that are alike count as one, with the sum of their shares."""
    modules = list(modules)
    calls = watch(subject, model, modules)
    runs = [_times(subject, model, modules) for _ in range(_RUNS)]
    distinct: dict[nn.Module, list[Call]] = defaultdict(list)
    for module, made in calls.items():
        for call, *times in zip(made, *(run[module] for run in runs), strict=False):
            alike = (other for other in distinct[module] if repr(other.takes) == repr(call.takes))
            if (first := next(alike, call)) is call:
                distinct[module].append(call)
            first.share += statistics.median(own / run[model][0] for own, run in zip(times, runs, strict=True))
            first.objection = first.objection or call.objection
    return distinct


def watch(
    subject: Subject, model: nn.Module, modules: list[nn.Module], keep_values: bool = False
) -> dict[nn.Module, list[Call]]:
    calls: dict[nn.Module, list[Call]] = defaultdict(list)
    running: list[tuple[Call, list[torch.Tensor], list[int]]] = []

    def before(module: nn.Module, args: Any, kwargs: Any) -> None:
        call, inputs = Call(), tensors_in((args, kwargs))
        try:
            call.takes = template_of((args, kwargs), "takes")
            call.values = [tensor.clone().cpu() for tensor in gather((args, kwargs), call.takes) if keep_values]
        except Unsuitable as reason:
            call.objection = str(reason)
        running.append((call, inputs, _versions(inputs)))

    def after(module: nn.Module, args: Any, output: Any) -> None:
        call, inputs, versions = running.pop()
        calls[module].append(call)
        if not call.objection:
            try:
                call.returns = template_of(output, "returns")
                _check_effects(inputs, versions, tensors_in(output))
            except Unsuitable as reason:
                call.objection = str(reason)

    _with_hooks(subject.caller(model), modules, before, after)
    return calls


def _check_effects(inputs: list[torch.Tensor], versions: list[int], outputs: list[torch.Tensor]) -> None:
    if not inputs or not outputs:
        raise Unsuitable(f"{'returns' if inputs else 'takes'} no tensor")
    if _versions(inputs) != versions:
        raise Unsuitable("overwrites its input")
    addresses = [tensor.untyped_storage().data_ptr() for tensor in outputs]
    if len(set(addresses) - {tensor.untyped_storage().data_ptr() for tensor in inputs}) < len(addresses):
        raise Unsuitable("returns tensors that share memory with its inputs or with each other")


def _versions(tensors: list[torch.Tensor]) -> list[int]:
    return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


def _times(subject: Subject, model: nn.Module, modules: list[nn.Module]) -> dict[nn.Module, list[float]]:
    on_gpu = subject.device.type == "cuda"
    starts: list[Any] = []
    spans: dict[nn.Module, list[tuple[Any, Any]]] = defaultdict(list)

    def now() -> Any:
        if not on_gpu:
            return time.perf_counter()
        return torch.cuda.current_stream(subject.device).record_event(torch.cuda.Event(enable_timing=True))

    _with_hooks(
        subject.caller(model),
        list(dict.fromkeys([model, *modules])),
        lambda *_: starts.append(now()),
        lambda module, *_: spans[module].append((starts.pop(), now())),
    )
    subject.synchronize()
    times = {module: [a.elapsed_time(b) if on_gpu else b - a for a, b in own] for module, own in spans.items()}
    return defaultdict(list, times)


def _with_hooks(run: Callable[[], Any], modules: list[nn.Module], before: Any, after: Any) -> None:
    """They lie inside any hooks of the user's, so they see what forward() sees."""
    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(after, prepend=True))
        run()
