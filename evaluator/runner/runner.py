"""Runs models on the judge's orders. Candidates and baselines share this code, so that they are timed alike."""

import base64
import os
import pickle
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch._dynamo import callback_handler
from torch.utils._pytree import tree_map_only

from evaluator.build.fast import hook
from evaluator.device import policy
from evaluator.device.selection import load_libraries, open_device
from evaluator.device.shared_memory import SharedMemory, Slot
from evaluator.errors import Failure
from evaluator.facts import Cost, TensorInfo
from evaluator.numerics import layout
from evaluator.numerics.tensors import flatten, info
from evaluator.problem import Problem
from evaluator.process.service import report_compiling
from evaluator.runner import diagnosis, guards, profiling
from evaluator.runner.compile_watch import CompileWatch
from evaluator.runner.loading import load_problem, names_of, run_module
from evaluator.runner.messages import Contract, WeightInfo, describe_weights, named_weights
from evaluator.runner.resources import with_resources
from evaluator.runner.step import Forward, Leaf, call_once
from evaluator.runner.training import Trainer
from evaluator.settings import Baseline, Settings
from evaluator.source.static import languages_of
from evaluator.verdict import KernelTime

# Bound before a candidate can patch them, so that no work can be put off until its outputs are copied.
_copy = torch._C.TensorBase.copy_
_WITHOUT_FUNCTION_MODES, _WITHOUT_DISPATCH_MODES = torch._C.DisableTorchFunction, torch._C._DisableTorchDispatch


class Runner:
    """Holds one model in a worker, and calls it on the inputs that the judge has put into shared memory."""

    _factory: Callable[..., Any]

    def __init__(self, settings: Settings) -> None:
        policy.apply_policy(settings)
        self._settings = settings
        self._variants: dict[str, Callable[..., Any]] = {}
        self._kept: list[torch.Tensor] = []
        self._trainer: Trainer | None = None

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        yield

    def attach(self, descriptor: int, contract: Contract, arguments: list[Any], seed: int) -> list[WeightInfo]:
        """Map the arena and build the model."""
        self._device = open_device(self._settings.device)
        self._arena = SharedMemory(self._device, descriptor, contract.arena_bytes)
        self.expect(contract)
        with self._blamed():
            self._model = policy.construct(self._factory, arguments, seed, self._settings)
            self._weight_bytes = sum(weight.nbytes for weight in named_weights(self._model).values())
            return self.weights()

    def expect(self, contract: Contract) -> None:
        """Say what the next calls must return. It changes with the size of the inputs."""
        self._contract = contract
        self._places = [self._arena.view(slot) for slot in contract.output_slots]
        if self._trainer:
            self._trainer.contract = contract

    def start_training(self, pairs: dict[str, str]) -> None:
        """From now on a call is a training step. `pairs` has the model's own names for the reference's weights."""
        with self._blamed():
            self._trainer = Trainer(self._model, self._contract, pairs, self._settings.device)

    def weights(self) -> list[WeightInfo]:
        return describe_weights(self._model)

    def write_weight(self, name: str, slot: Slot) -> None:
        with self._blamed():
            weight = named_weights(self._model)[name]
            weight.copy_(self._arena.view(slot).reshape(weight.shape))
            if self._trainer:
                self._trainer.note_written(name)
            self._device.synchronize()

    def set_training(self, training: bool) -> None:
        with self._blamed():
            self._model.train(training)

    def call(
        self,
        inputs: list[Any],
        seed: int,
        variant: str = "",
        keep: bool = False,
        unfrozen: bool = False,
        lead_ins: int = 1,
        frozen: Collection[Leaf] = (),
    ) -> dict[str, Any]:
        """One timed call, whose outputs are left in the arena."""
        kept = self._device.memory_in_use() - self._weight_bytes  # caches and workspaces count too
        with self._blamed():
            forward = self._prepare(inputs, seed, variant, unfrozen, frozen)
            for _ in range(lead_ins):
                self._device.lead_in()
            outputs, milliseconds, memory = self._device.measure(forward)
            self._export(outputs)
        if keep:
            self._kept = outputs
        return {"milliseconds": milliseconds, "memory": None if memory is None else memory + kept}

    def launch_time(self, inputs: list[Any], variant: str = "", unfrozen: bool = False) -> float:
        with self._blamed():
            return self._device.launch_time(self._prepare(inputs, 0, variant, unfrozen))

    def saved_bytes(self, inputs: list[Any], variant: str = "") -> int:
        assert self._trainer
        with self._blamed():
            saved = self._trainer.saved_bytes(self._forward(variant), self._arguments(inputs))
            self._device.synchronize()
            return saved

    def start_profiler(self) -> None:
        """Its first use takes seconds and next to nothing of the GPU. It slows launches, so it comes after timing."""
        if self._settings.on_gpu:
            with self._blamed():
                profiling.profile(lambda: torch.ones(1, device=self._settings.device), self._device, None)

    def export_kept(self) -> None:
        with self._blamed():
            self._export(self._kept)
        self._kept = []

    def release_memory(self) -> None:
        with self._blamed():
            self._device.release_memory()

    def _prepare(
        self, inputs: list[Any], seed: int, variant: str = "", unfrozen: bool = False, frozen: Collection[Leaf] = ()
    ) -> Callable[[], list[torch.Tensor]]:
        """With `unfrozen`, every weight seems to have changed before each call. `frozen` leaves get no gradient."""
        arguments, forward = self._arguments(inputs), self._forward(variant)
        policy.seed_everything(seed)
        if self._trainer:
            step = self._trainer.prepare(forward, arguments, seed, frozen)
            return lambda: self._conform_step(step())
        if not unfrozen:
            return lambda: forward(*arguments)
        weights = [weight for weight in named_weights(self._model).values() if not weight.is_inference()]

        def after_change() -> list[torch.Tensor]:
            torch.autograd.graph.increment_version(weights)
            return forward(*arguments)

        return after_change

    def _arguments(self, inputs: list[Any]) -> list[Any]:
        return tree_map_only(Slot, self._arena.view, inputs)

    def _forward(self, variant: str = "") -> Forward:
        model = self._variants.get(variant, self._model)
        return lambda *arguments: self._conform(model(*arguments))

    def _conform(self, output: Any) -> list[torch.Tensor]:
        tensors, structure = flatten(output)
        if structure != self._contract.structure:
            raise Failure("incorrect", f"The output is {structure}, but the reference's is {self._contract.structure}.")
        pairs = zip(tensors, self._contract.outputs[: len(tensors)], strict=True)
        return [self._conform_tensor(f"Output {index}", *pair) for index, pair in enumerate(pairs)]

    def _conform_step(self, results: list[torch.Tensor]) -> list[torch.Tensor]:
        assert self._contract.step
        names, first = self._contract.step.names, len(self._contract.step.outputs)
        return results[:first] + list(map(self._conform_tensor, names, results[first:], self._contract.outputs[first:]))

    def _conform_tensor(self, name: str, tensor: torch.Tensor, wanted: TensorInfo) -> torch.Tensor:
        if type(tensor) not in (torch.Tensor, nn.Parameter) or tensor.layout != torch.strided:
            raise Failure("rejected", f"{name} is a {type(tensor).__name__} ({tensor.layout}), not a plain tensor.")
        if list(tensor.shape) != wanted.shape or tensor.dtype != getattr(torch, wanted.dtype):
            raise Failure("incorrect", f"{name} is {info(tensor)}, but the reference's is {wanted}.")
        if str(tensor.device) != self._settings.device and tensor.ndim:
            raise Failure("incorrect", f"{name} is on {tensor.device}, not on {self._settings.device}.")
        strides = zip(wanted.shape, wanted.stride, tensor.stride(), strict=True)
        if any(size > 1 and ours != theirs for size, ours, theirs in strides):
            return tensor.new_empty_strided(wanted.shape, wanted.stride).copy_(tensor)
        return tensor.resolve_neg().resolve_conj()

    def _export(self, outputs: list[torch.Tensor]) -> None:
        with _WITHOUT_FUNCTION_MODES(), _WITHOUT_DISPATCH_MODES():
            for place, tensor in zip(self._places, outputs, strict=True):
                _copy(place, tensor)
        self._device.synchronize()


class BaselineRunner(Runner):
    """Runs the problem's own model, in eager mode and compiled."""

    def __init__(self, settings: Settings, problem: Problem) -> None:
        super().__init__(settings)
        self._factory = load_problem(problem).Model

    def load_libraries(self, cost: Cost) -> None:
        load_libraries(self._device, cost)

    def add_compiled(self, name: Baseline, inputs: list[Any]) -> None:
        """Compiling needs no GPU, but autotuning needs it undisturbed, or the baseline would be slower than it is."""
        # CUDA graphs would add a copy of each input to the call, and launching is already overlapped.
        mode = "max-autotune-no-cudagraphs" if name == "max-autotune" else None
        self._variants[name] = torch.compile(self._model, mode=mode, dynamic=False)
        callback_handler.clear()
        if name == "compile":  # it tunes only when its kernels first run
            callback_handler.register_start_callback(lambda _: self._device.claim("none"))
            callback_handler.register_end_callback(lambda _: self._device.claim("exclusive"))
        with self._device.hold("exclusive" if name == "max-autotune" else "none"):
            self._prepare(inputs, 0, name)()
        self._device.release_memory()

    def profile(self, inputs: list[Any], seed: int, variant: str) -> list[KernelTime]:
        return profiling.profile(self._prepare(inputs, seed, variant), self._device, None)


class CandidateRunner(Runner):
    """Runs a candidate inside the sandbox. Any exception becomes the candidate's failure."""

    def __init__(self, settings: Settings, build: Path, headers: Path | None) -> None:
        super().__init__(settings)
        if settings.on_gpu and settings.device != "cuda:0":
            torch.cuda.set_device(settings.device)  # for a plain "cuda" at import
        if headers:
            hook.install(headers)
        self._build = build
        self._source = ""
        self._aside: list[Any] = []
        self._flags = policy.global_flags()
        self._watch = CompileWatch(report_compiling)

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except Failure:
            raise
        except BaseException as error:
            raise diagnosis.diagnose(error, self._source) from None

    def load(self, source: str, problem: str = "") -> None:
        self._source = source
        path = self._build / diagnosis.FILENAME
        with self._blamed():
            for language in languages_of(source):
                os.environ.update({name: str(self._build / folder) for name, folder in language.caches.items()})
                self._watch.add(language)
            path.write_text(source, encoding="utf-8")
            module = run_module("candidate", source, str(path), names_of(problem) if problem else None)
        if not callable(getattr(module, "ModelNew", None)):
            raise Failure("no_code", "The source does not define `ModelNew`.")
        self._factory = module.ModelNew

    def precompile(self, script: str) -> None:
        """A call on made-up inputs at each of the script's sizes, for what it compiles."""

        def made_up(wanted: TensorInfo) -> torch.Tensor:
            dtype = getattr(torch, wanted.dtype)
            values = torch.zeros(layout.reach(wanted.shape, wanted.stride), dtype=dtype, device=self._settings.device)
            if values.is_floating_point():
                values.uniform_()
            return values.as_strided(wanted.shape, wanted.stride)

        arguments, examples = pickle.loads(base64.b64decode(script))
        with self._blamed():
            device = open_device(self._settings.device)
            model = policy.construct(self._factory, arguments, 0, self._settings)
            for inputs in examples:
                call_once(model, tree_map_only(TensorInfo, made_up, inputs), self._settings.backward)
            device.synchronize()

    def changed_flags(self) -> dict[str, str]:
        return {name: value for name, value in policy.global_flags().items() if value != self._flags[name]}

    def profile(self, inputs: list[Any], seed: int) -> list[KernelTime]:
        with self._blamed():
            return profiling.profile(self._prepare(inputs, seed), self._device, self._build)

    def add_resources(self, kernels: list[KernelTime]) -> list[KernelTime]:
        return with_resources(kernels, self._build) if self._settings.on_gpu else kernels

    def call_for_profiler(self, inputs: list[Any], seed: int) -> None:
        with self._blamed(), torch.cuda.profiler.profile():
            self._prepare(inputs, seed)()
            self._device.synchronize()

    def aliases(self, inputs: list[Any], seed: int) -> list[tuple[int, str]]:
        """Of the outputs as the model returns them, since converting their layout would copy them."""
        given = self._arguments(inputs)
        policy.seed_everything(seed)
        with self._blamed():
            earlier, later = (flatten(self._model(*given))[0] for _ in range(2))
            found = layout.aliases(later, earlier, given, named_weights(self._model))
            self._device.synchronize()
            return found

    def set_aside(self, inputs: list[Any]) -> None:
        """Copy inputs out of the arena, as the other ones for `accumulate`."""
        self._aside = layout.map_keeping_layout(torch.clone, self._arguments(inputs))
        self._device.synchronize()

    def accumulate(self, inputs: list[Any], seed: int, other_first: bool) -> None:
        assert self._trainer
        other, self._aside = self._aside, []
        with self._blamed():
            results = self._trainer.accumulate(self._forward(), self._arguments(inputs), seed, other, other_first)
            self._export(self._conform_step(results))

    def overwrites_upstream(self, inputs: list[Any]) -> bool:
        assert self._trainer
        with self._blamed():
            return self._trainer.overwrites_upstream(self._forward(), self._arguments(inputs))

    def check_bounds(self, inputs: list[Any], seed: int) -> None:
        guards.check_bounds(self._prepare(inputs, seed), self._device)
