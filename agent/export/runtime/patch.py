"""Gives a module a forward() that uses the kernels. Its class, parameters and state_dict stay as they are.

Called eagerly, the new forward() has Dynamo capture the original, splices the kernels in and runs the graph as it is.
Dynamo's guards then notice any later change of the module's layers, settings or inputs. Under the user's own
torch.compile the original is traced as usual, and the kernels are spliced in just before the user's backend runs.
"""

import contextvars
import sys
import threading
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

import torch
from torch import fx, nn
from torch._dynamo.symbolic_convert import InstructionTranslator

from agent.export.runtime.kernels import Kernel
from agent.export.runtime.launchers import launcher_of, warn_of_fallback
from agent.export.runtime.splicing import Decision, restore_checkpoints, splice
from agent.export.runtime.step_matching import has_gradients

_DYNAMO_SETTINGS = {"recompile_limit": 64, "skip_nnmodule_hook_guards": False, "suppress_errors": True}
_NOT_FOUND = "it does not compute what any of the kernels was verified against"
_NOT_EXPORTED = "torch.export can't carry the kernels, so the program holds PyTorch's own operators"
_STEPS_ASIDE = "torch.compile is faster without the kernel"
_PATCHES: list["_Patch"] = []
_running = threading.local()  # `decisions` holds those of the graphs that this thread's call has run


def patch(model: nn.Module, kernels: Sequence[Kernel], frozen: bool = False) -> nn.Module:
    """With `frozen`, what the kernels derive from the weights is kept, so the weights must not change any more."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"patch() takes a torch.nn.Module, not a {type(model).__name__}")
    if getattr(sys.modules.get(__name__), "__dict__", None) is not globals():
        globals().pop("__name__", None)  # this file was loaded by its path, so torch.compile must not import it by name
    if not kernels:
        return model
    root, warned = getattr(model, "_orig_mod", model), set[str]()  # inside torch.compile's wrapper
    # A module that may be a whole block is patched too, for when it is called directly or after a graph break.
    blocks = {_weight_sizes(launcher_of(kernel, torch.device("cpu")).block.model) for kernel in kernels} - {()}
    for module in root.modules():
        if module is root or (not isinstance(module, torch.jit.ScriptModule) and _weight_sizes(module) in blocks):
            _patch_forward(module, kernels, frozen, warned)
    return model


def _weight_sizes(module: nn.Module) -> tuple[int, ...]:
    return tuple(sorted(weight.numel() for weight in module.parameters() if not nn.parameter.is_lazy(weight)))


def _patch_forward(owner: nn.Module, kernels: Sequence[Kernel], frozen: bool, warned: set[str]) -> None:
    earlier = getattr(owner.forward, "__func__", None)
    if earlier is None or owner.forward.__self__ is not owner:  # type: ignore[attr-defined]
        replaced = owner.forward
        earlier = lambda _, *args, **kwargs: replaced(*args, **kwargs)  # noqa: E731
    original = getattr(earlier, "unpatched", earlier)
    # An earlier patch may come from another file, whose classes are copies of these.
    all_kernels = [*kernels, *(kernel for kernel in getattr(earlier, "kernels", ()) if kernel not in kernels)]
    shared = (each for each in _PATCHES if (each.original, each.kernels, each.frozen) == (original, all_kernels, False))
    if frozen or not (patched := next(shared, None)):  # graphs take weights as inputs, so equal modules share them
        patched = _Patch(original, all_kernels, frozen)
    number = str(_PATCHES.index(patched))  # with dynamic=True, Dynamo would make a symbol of an int
    decisions = list[Decision]()

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            _splice_before_backend(number)
            return original(self, *args, **kwargs)
        return patched.call(self, args, kwargs, warned, decisions)

    forward.__code__ = forward.__code__.replace()  # torch.compile keeps only a few graphs for one code object
    vars(forward).update(__wrapped__=original, unpatched=original, kernels=all_kernels, decisions=decisions)
    owner.forward = MethodType(forward, owner)


def decisions_of(model: nn.Module) -> list[Decision]:
    """What became of each place that has a kernel's operators, in a patched module's latest eager call."""
    return list(getattr(model.forward, "decisions", ()))


class _Patch:
    """One forward() with one set of kernels."""

    def __init__(self, original: Callable[..., Any], kernels: list[Kernel], frozen: bool) -> None:
        self.original, self.kernels, self.frozen = original, kernels, frozen
        self.warned_when_compiled: set[str] = set()

        def captured(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            return original(module, *args, **kwargs)

        captured.__code__ = captured.__code__.replace()
        self._captured = torch.compile(captured, backend=self._backend)
        _PATCHES.append(self)

    def call(self, module: nn.Module, args: Any, kwargs: Any, warned: set[str], latest: list[Decision]) -> Any:
        if reason := _objection_to_capture(module, [*args, *kwargs.values()], self.kernels):
            latest.clear()
            _warn_once([(type(module).__name__, reason)], warned)
            return self.original(module, *args, **kwargs)
        outer, _running.decisions = getattr(_running, "decisions", None), []
        try:
            result = _dynamo_settings.apply_to(lambda: self._captured(module, *args, **kwargs))
        finally:
            decisions, _running.decisions = _running.decisions, outer
        latest[:] = decisions
        _warn_once(_fallbacks(decisions, module.training, self.kernels, type(module).__name__), warned)
        return result

    def _backend(self, graph: fx.GraphModule, _: Any) -> Callable[..., Any]:
        decisions = splice(graph, [(kernel, "") for kernel in self.kernels], self.frozen)
        restore_checkpoints(graph)

        def run(*inputs: Any) -> Any:
            if getattr(_running, "decisions", None) is not None:
                _running.decisions += decisions
            return graph.forward(*inputs)

        return run


class _DynamoSettings:
    """Dynamo's settings are global in torch 2.11, so the last thread to leave restores them. In later versions they
    are context variables, which end with the call's own context."""

    def __init__(self) -> None:
        self._lock, self._inside = threading.Lock(), 0
        self._before: dict[str, Any] = {}

    def apply_to(self, call: Callable[[], Any]) -> Any:
        return contextvars.copy_context().run(self._run, call)

    def _run(self, call: Callable[[], Any]) -> Any:
        with self._lock:
            if not self._inside:
                self._before = {name: getattr(torch._dynamo.config, name) for name in _DYNAMO_SETTINGS}
            self._inside += 1
            self._set(_DYNAMO_SETTINGS)
        try:
            return call()
        finally:
            with self._lock:
                self._inside -= 1
                self._set({} if self._inside else self._before)

    def _set(self, settings: dict[str, Any]) -> None:
        for name, value in settings.items():
            setattr(torch._dynamo.config, name, value)


_dynamo_settings = _DynamoSettings()


def _objection_to_capture(module: nn.Module, arguments: list[Any], kernels: list[Kernel]) -> str:
    if torch.compiler.is_exporting():
        return _NOT_EXPORTED
    traced = torch.jit.is_tracing() or torch._C._len_torch_dispatch_stack() or fx.Proxy in map(type, arguments)
    if traced or torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
        return "it is being traced or transformed"
    trains = torch.is_grad_enabled() and module.training and any(each.requires_grad for each in module.parameters())
    if trains and not any(kernel.backward for kernel in kernels):
        return "gradients are needed (call the model in eval mode, under torch.no_grad())"
    return ""


def _fallbacks(decisions: list[Decision], training: bool, kernels: list[Kernel], name: str) -> list[tuple[str, str]]:
    if decisions:
        in_use = {each.kernel for each in decisions if each.replaced}  # what only resembles these is no news
        missed = [each for each in decisions if each.unexpected or each.kernel not in in_use]
        return [(each.region, each.reason) for each in missed if each.reason != _STEPS_ASIDE]
    if not torch.is_grad_enabled() and all(kernel.backward for kernel in kernels):  # as in validation
        return []
    if torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu"):
        return [(name, f"under autocast {_NOT_FOUND}")]
    in_other_mode = training and not any(kernel.signature.training for kernel in kernels)
    return [(name, "the kernels were verified in eval mode" if in_other_mode else _NOT_FOUND)]


def _warn_once(fallbacks: list[tuple[str, str]], warned: set[str]) -> None:
    for region, reason in fallbacks:
        if reason not in warned:
            warn_of_fallback(region, reason)
            warned.add(reason)


@torch.compiler.assume_constant_result
def _splice_before_backend(number: str) -> bool:
    """Runs while Dynamo traces."""
    output, patched = InstructionTranslator.current_tx().output, _PATCHES[int(number)]
    backend: Any = output.compiler_fn
    spliced = getattr(backend, "spliced", [])
    if output.export or torch.compiler.is_exporting():
        _warn_once([("the model", _NOT_EXPORTED)], patched.warned_when_compiled)
    elif getattr(_running, "decisions", None) is None and patched.kernels not in spliced:  # else another patch does it

        def splicing(graph: fx.GraphModule, inputs: Any) -> Any:
            kernels = [(kernel, "" if kernel.when_compiled else _STEPS_ASIDE) for kernel in patched.kernels]
            decisions = splice(graph, kernels, patched.frozen)
            if decisions or has_gradients(graph) or not all(kernel.backward for kernel in patched.kernels):
                _warn_once(_fallbacks(decisions, False, patched.kernels, "the model"), patched.warned_when_compiled)
            return backend(graph, inputs)

        vars(splicing)["spliced"] = [*spliced, patched.kernels]
        output.compiler_fn = splicing
    return True
