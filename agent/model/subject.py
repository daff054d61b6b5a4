"""The model and its example calls. All trials run on copies, so the user's own model and inputs never change."""

import itertools
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn
from torch._inductor import config as inductor_config
from torch.utils._python_dispatch import _disable_current_modes

from agent.graph.observation import autocast_type, clone_with_strides
from agent.graph.regions_capture import temporary_compilation
from agent.model.state import Change, Function, Snapshot, duplicate, tensors_in, walk
from evaluator import Settings, UsageError
from evaluator.settings import Precision

Example = tuple[tuple[Any, ...], dict[str, Any]]
Model = Callable[..., Any]


class Subject:
    """What `optimize` was given, checked. `examples` begin with the one that is timed."""

    def __init__(
        self,
        model: Model,
        example_inputs: Any,
        keyword_inputs: Mapping[str, Any] | None = None,
        extra_examples: Sequence[Any] = (),
        backward: bool = False,
    ) -> None:
        """With `backward`, a call is a training step."""
        self.model, self.backward = _as_module(model), backward
        self.name = type(model).__name__ if model is self.model else getattr(model, "__name__", "function").strip("<>")
        if not isinstance(extra_examples, list | tuple):
            raise UsageError("extra_examples must be a list, each of whose items is like example_inputs.")
        self.examples = [_example(each, keyword_inputs or {}) for each in (example_inputs, *extra_examples)]
        for number, example in enumerate(self.examples):
            if not tensors_in(example):
                raise UsageError(f"{example_name(number)} holds no tensor. Give forward()'s arguments, as in `(x,)`.")
        held = tensors_in(self.model)
        if any(map(nn.parameter.is_lazy, held)):
            raise UsageError("The model has lazy layers that have no weights yet. Call it once first.")
        self._parameters = [tensor for tensor in held if isinstance(tensor, nn.Parameter)]
        self.device = _one_device([*tensors_in(self.examples[0]), *self._parameters])
        self.autocast = autocast_type(self.device)
        self._private: dict[int, nn.Parameter] = {}
        self._upstream: dict[Any, torch.Tensor] = {}

    def trained(self, model: nn.Module) -> dict[str, torch.Tensor]:
        """The parameters that need gradients, of the model or of a copy. Those in a function's closure are numbered."""
        names = {id(parameter): name for name, parameter in model.named_parameters()}
        found = {id(each): each for each in tensors_in(model) if isinstance(each, nn.Parameter) and each.requires_grad}
        return {names.get(key, f"parameter {number}"): each for number, (key, each) in enumerate(found.items())}

    def upstream(self, number: int, output: torch.Tensor) -> torch.Tensor:
        """A random gradient for an output, the same in every type."""
        if (key := (number, output.shape, output.dtype)) not in self._upstream:
            with _disable_current_modes():
                generator = torch.Generator(output.device).manual_seed(number)
                values = torch.randn(output.shape, generator=generator, device=output.device).bfloat16()
                self._upstream[key] = torch.empty_like(output).copy_(values if output.ndim else values.sign())
        return self._upstream[key]

    @property
    def is_training(self) -> bool:
        """Of the modules that `eval()` does not reach, such as a function's, only those with weights count."""
        others = (value for value in walk(self.model) if isinstance(value, nn.Module) and value._parameters)
        return any(module.training for module in (*self.model.modules(), *others))

    @property
    def fp32_settings(self) -> Settings:
        """The precision that this process's TF32 flags allow, or else the next stricter one."""
        backends: Any = torch.backends
        on_gpu = self.device.type == "cuda"
        flags = (
            (backends.cudnn.conv, backends.cuda.matmul) if on_gpu else (backends.mkldnn.conv, backends.mkldnn.matmul)
        )
        convolutions, matmuls = (flag.fp32_precision in ("tf32", "bf16") for flag in flags)
        precision: Precision = "tf32" if convolutions and matmuls else "default" if convolutions == on_gpu else "fp32"
        return Settings(device=str(self.device), precision=precision)

    def copy(self, change: Change | None = None) -> nn.Module:
        """One for trials. They share one spare set of parameters, since a forward() may write even to those."""

        def own(tensor: torch.Tensor) -> torch.Tensor:
            if not isinstance(tensor, nn.Parameter):
                return clone_with_strides(change(tensor) if change else tensor)
            if type(tensor) is not nn.Parameter:  # such as a quantised one, which is more than its data
                return tensor
            if change:
                return nn.Parameter(change(self._spare(tensor).detach()), self.backward and tensor.requires_grad)
            return self._spare(tensor)

        try:
            return duplicate(self.model, own)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise UsageError(f"The model can't be copied, and trials run on copies: {error}") from error

    def caller(self, model: nn.Module, example: int = 0, change: Change = torch.detach) -> "Caller":
        def own(tensor: torch.Tensor) -> torch.Tensor:
            return clone_with_strides(change(tensor)).requires_grad_(self.backward and tensor.requires_grad)

        inputs = duplicate(self.examples[example], own)
        # A function's closure can't be copied, so there the user's parameters are used, and the spares restore them.
        pairs = [(each, self._spare(each)) for each in self._parameters if type(each) is nn.Parameter]
        pristine = {id(used): kept for pair in pairs for used, kept in (pair, pair[::-1])}
        return Caller(self, model, inputs, Snapshot((model, inputs), pristine))

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    @contextmanager
    def at_work(self) -> Iterator[None]:
        """No gradients, autocast only around the model, and no effect on the caller's random numbers or compiler."""
        gpus = [self.device] if self.device.type == "cuda" else []
        states = random.getstate(), np.random.get_state()
        try:
            with (
                torch.inference_mode(False),
                torch.no_grad(),
                torch.autocast(self.device.type, enabled=False),
                torch.random.fork_rng(devices=gpus),
                torch.cuda.device(self.device if gpus else -1),
                temporary_compilation(),
                # Else compiled dropout draws other masks, and no gradient could be compared.
                inductor_config.patch({"fallback_random": True} if self.backward else {}),
            ):
                yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])
            self._private.clear()
            self._upstream.clear()

    @property
    def generator(self) -> torch.Generator:
        on_gpu = self.device.type == "cuda"
        return torch.cuda.default_generators[self.device.index] if on_gpu else torch.default_generator

    def seed(self) -> None:
        self.generator.manual_seed(0)
        random.seed(0)
        np.random.seed(0)

    def _spare(self, parameter: nn.Parameter) -> nn.Parameter:
        if id(parameter) not in self._private:
            self._private[id(parameter)] = nn.Parameter(clone_with_strides(parameter), parameter.requires_grad)
        return self._private[id(parameter)]


class Caller:
    """Calls a copy of the model on inputs of its own. A call may advance a cache, and `reset` takes that back."""

    def __init__(self, subject: Subject, model: nn.Module, example: Example, snapshot: Snapshot) -> None:
        self.model, self.example = model, example
        self._subject, self._snapshot = subject, snapshot
        inputs = {f"input {number}": each for number, each in enumerate(tensors_in(example)) if each.requires_grad}
        self._leaves = inputs | subject.trained(model)

    def __call__(self, function: Model | None = None) -> Any:
        """`function` stands in for the model, as its compiled form does. A step gives the outputs and the gradients."""
        if not self._subject.backward:
            return self.forward(function)
        with torch.enable_grad():
            outputs = self.forward(function)
        roots = [output for output in tensors_in(outputs) if output.requires_grad]
        if not (roots and self._leaves):
            raise UsageError("No output of the model needs a gradient, so it has no training step. Leave out backward.")
        upstream = list(itertools.starmap(self._subject.upstream, enumerate(roots)))
        found = torch.autograd.grad(roots, list(self._leaves.values()), upstream, allow_unused=True)
        return outputs, {name: each for name, each in zip(self._leaves, found, strict=True) if each is not None}

    def forward(self, function: Model | None = None) -> Any:
        (args, kwargs), subject = self.example, self._subject
        function = self.model if function is None else function
        if subject.autocast is None:
            return function(*args, **kwargs)
        with torch.autocast(subject.device.type, subject.autocast):
            return function(*args, **kwargs)

    def reset(self) -> bool:
        """Returns whether the calls had changed anything."""
        return self._snapshot.restore()

    def once(self, function: Model | None = None, forward_only: bool = False) -> None:
        try:
            (self.forward if forward_only else self)(function)
        finally:
            self.reset()


def example_name(number: int) -> str:
    return f"extra_examples[{number - 1}]" if number else "example_inputs"


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"


def _as_module(model: Model) -> nn.Module:
    if not callable(model) or isinstance(model, type):
        raise UsageError(f"The model must be a torch.nn.Module or a function, not a {type(model).__name__}.")
    is_compiled = hasattr(model, "_torchdynamo_orig_callable") or hasattr(model, "_orig_mod")
    if is_compiled or isinstance(model, torch.jit.ScriptModule) or getattr(model, "_compiled_call_impl", None):
        raise UsageError("The model is compiled already. Give the module itself, and compile the result.")
    return model if isinstance(model, nn.Module) else Function(model)


def _example(inputs: Any, keywords: Mapping[str, Any]) -> Example:
    if isinstance(inputs, Mapping):
        return (), {**inputs, **keywords}
    return tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), dict(keywords)


def _one_device(tensors: list[torch.Tensor]) -> torch.device:
    devices = {tensor.device for tensor in tensors if tensor.ndim} or {tensors[0].device}
    if len(devices) > 1 or next(iter(devices)).type not in ("cpu", "cuda"):
        found = " and ".join(sorted(map(str, devices)))
        raise UsageError(f"The model and its inputs must be on one CPU or CUDA device, but are on {found}.")
    return devices.pop()
