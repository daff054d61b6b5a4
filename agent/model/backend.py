"""`torch.compile(model, backend="fusewright")`: stored kernels where they fit, and Inductor for all the rest."""

import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx

from agent.export.runtime.launchers import warn_of_fallback
from agent.export.runtime.splicing import Decision, splice
from agent.model.library import kernels_for
from evaluator import UsageError

logger = logging.getLogger("fusewright")

_decisions: list[Decision] = []
_inductors: list[Any] = []
_warned: set[tuple[str, str]] = set()


def backend(
    graph: fx.GraphModule, inputs: Sequence[Any], mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """`options` takes `workspace`, `frozen`, `mode` (torch.compile refuses it beside options) and Inductor's own."""
    options = dict(options or {})
    workspace, frozen = _workspace(options.pop("workspace", None)), bool(options.pop("frozen", False))
    inductor = _inductor(options.pop("mode", mode), options)
    in_cuda_graph = inductor.config.get("triton.cudagraphs", torch._inductor.config.triton.cudagraphs)
    for decision in splice(graph, kernels_for(graph, workspace, frozen), frozen, any_stream=in_cuda_graph):
        _decisions.append(decision)
        logger.info("%s", decision)
        if decision.unexpected and (decision.kernel, decision.reason) not in _warned:
            warn_of_fallback(decision.region, decision.reason)
            _warned.add((decision.kernel, decision.reason))
    return inductor(graph, inputs)


def _reset() -> None:
    """`torch.compiler.reset()` calls this."""
    _decisions.clear()
    _warned.clear()
    while _inductors:
        _inductors.pop().reset()


vars(backend)["reset"] = _reset


def replacements() -> list[Decision]:
    """What the backend has replaced in this process, and why it left other places that resemble a stored kernel."""
    return list(_decisions)


def _inductor(mode: str | None, options: dict[str, Any]) -> Any:
    """The very object that torch.compile makes for its default backend."""
    _inductors.append(torch._TorchCompileInductorWrapper(mode, options, None))
    return _inductors[-1]


def _workspace(given: Any) -> Path | None:
    if given is None:
        return None
    if not (path := Path(given).expanduser()).is_dir():
        raise UsageError(f"The workspace {given} is not a folder. Name the one that holds solutions/.")
    return path
