"""Divides a model into parts, from the top down: blocks that are small enough, and the chains between them."""

import re
from collections import Counter, defaultdict
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from agent.export.describing import Unsuitable, fixed_digests, outlines_of
from agent.export.runtime.chains import Forward
from agent.export.runtime.layouts import layouts_in
from agent.export.runtime.patching import has_foreign_forward
from agent.export.runtime.swaps import Outline
from agent.model.results import PartResult
from agent.model.splitting import Chain, chains_in, is_heavy, is_leaf, taken_apart
from agent.model.subject import Subject
from agent.model.tracing import Traced, trace
from agent.model.watching import Call, profile, watch
from evaluator import Problem, UsageError
from evaluator.device.policy import HALF_TYPES
from evaluator.settings import Precision
from evaluator.text import digest

LEAST_SHARE = 0.01
_MOST_HEAVY_LAYERS = 6


@dataclass(frozen=True)
class Place:
    path: str
    chain: Chain
    label: str
    call: Call
    outlines: dict[str, Outline]
    weights: tuple[str, ...]


@dataclass
class Part:
    """One problem, and all the places where the model computes it."""

    name: str
    traced: Traced
    precision: Precision
    training: bool
    places: list[Place] = field(default_factory=list)

    @property
    def share(self) -> float:
        return sum(place.call.share for place in self.places)


class Finder:
    def __init__(self, subject: Subject) -> None:
        self._subject, self._model = subject, subject.copy()
        self._parts: dict[str, Part] = {}
        self._declined: dict[tuple[type, str], list[tuple[str, float]]] = defaultdict(list)  # by kind and reason
        self._seen: set[nn.Module] = set()
        try:
            subject.caller(self._model)()
        except Exception as error:
            raise UsageError(f"The model fails on example_inputs: {type(error).__name__}: {error}") from error
        watchable = [module for module in self._model.modules() if not isinstance(module, torch.jit.ScriptModule)]
        self._stateful, self._updated = self._effects_of_a_call(watchable)
        self._calls = profile(subject, self._model, watchable)
        self._shares_by_kind: Counter[type] = Counter()
        for module, calls in self._calls.items():
            self._shares_by_kind[type(module)] += sum(call.share for call in calls)  # type: ignore[assignment]

    def find(self) -> tuple[list[Part], list[PartResult]]:
        """The parts, costliest first, and what stays as it is."""
        self._visit("", self._model)
        parts = sorted(self._parts.values(), key=lambda part: -part.share)
        declined = [
            PartResult([label for label, _ in places], sum(share for _, share in places), reason=reason)
            for (_, reason), places in self._declined.items()
        ]
        return [part for part in parts if part.share >= LEAST_SHARE], [d for d in declined if d.share >= LEAST_SHARE]

    def problem(self, part: Part, folder: Path) -> Problem:
        """With its tensor file: the weights and inputs at its first place."""
        place = part.places[0]
        owner = self._model.get_submodule(place.path)
        with taken_apart(owner, [place.chain]) if place.chain else nullcontext([owner]) as (module,):
            calls = watch(self._subject, self._model, [module], keep_values=True)[module]
        inputs = next((call.values for call in calls if call.takes == place.call.takes), None)
        if inputs is not None:  # else the shapes differ from call to call, and random values stand in
            weights = [weight.detach().clone().cpu() for weight in part.traced.weights.values()]
            torch.save({"inputs": inputs, "weights": weights}, folder / f"{part.name}.pt")
        return Problem(name=part.name, text=part.traced.text, folder=folder)

    def _visit(self, path: str, module: nn.Module) -> None:
        calls = self._calls[module]
        if module in self._seen or (calls and self._shares_by_kind[type(module)] < LEAST_SHARE):
            return
        self._seen.add(module)
        if calls and _is_small(module):
            label = f"{path or 'the model'} ({type(module).__name__})"
            if all([self._add(path, (), label, type(module).forward, call, None) for call in calls]):  # noqa: C419
                return
            self._forget(path)
        in_chains = self._visit_chains(path, module) if not is_leaf(module) else set()
        self._seen |= in_chains
        for name, child in module.named_children():
            self._visit(f"{path}.{name}".lstrip("."), child)

    def _forget(self, path: str) -> None:
        """A module is patched either as a whole or inside."""
        for key, part in list(self._parts.items()):
            part.places = [place for place in part.places if place.path != path]
            if not part.places:
                del self._parts[key]

    def _visit_chains(self, path: str, owner: nn.Module) -> set[nn.Module]:
        """Returns the layers that they take in."""
        if owner in self._stateful or not (chains := chains_in(owner, self._calls[owner])):
            return set()
        try:
            with taken_apart(owner, list(chains)) as pieces:
                calls = profile(self._subject, self._model, pieces)
        except Exception:  # the trace was not faithful after all
            return set()
        taken: set[nn.Module] = set()
        for (chain, layers), piece in zip(chains.items(), pieces, strict=True):
            label = " > ".join(f"{path}.{layer}".lstrip(".") for layer in layers)
            for call in calls[piece]:
                if self._add(path, chain, label, piece.function, call, layers):
                    taken |= set(map(owner.get_submodule, layers))
        return taken

    def _add(self, path: str, chain: Chain, label: str, forward: Forward, call: Call, layers: list[str] | None) -> bool:
        owner = self._model.get_submodule(path)
        try:
            outlines = outlines_of(owner, layers)
            self._check_members(owner, outlines, call)
            traced = trace(owner, forward, call, self._subject.device, self._updated)
            precision = self._precision(traced, call)
        except Unsuitable as reason:
            self._declined[type(owner), f"it {reason}"].append((label, call.share))
            return False
        training = any(outline.training for outline in outlines.values())
        fixed = list(fixed_digests(traced.weights, [*traced.parameters, *traced.updated]).values())
        key = digest(repr((traced.text, training, fixed, layouts_in(call.returns))))
        named = not chain and not isinstance(owner, nn.Sequential)
        stem = _snake(type(owner).__name__) if named else "_".join(list(dict.fromkeys(traced.operators))[:4])
        part = self._parts.setdefault(key, Part(f"{stem}_{key[:6]}", traced, precision, training))
        part.places.append(Place(path, chain, label, call, outlines, traced.paths))
        return True

    def _check_members(self, owner: nn.Module, outlines: dict[str, Outline], call: Call) -> None:
        if call.objection:
            raise Unsuitable(call.objection)
        for path in outlines:
            member = owner.get_submodule(path)
            if member in self._stateful:
                raise Unsuitable(f"keeps state between calls, in {self._stateful[member]}")
            if has_foreign_forward(member) or (path and (member._forward_hooks or member._forward_pre_hooks)):
                raise Unsuitable("has a hook, or a forward() that was replaced")

    def _precision(self, traced: Traced, call: Call) -> Precision:
        values: list[Any] = [*layouts_in(call.takes), *traced.weights.values()]
        types = {value.dtype for value in values if value.dtype.is_floating_point}
        if types <= {torch.float32}:
            return self._subject.fp32_settings.precision
        for name, half in HALF_TYPES.items():
            if types == {half}:
                return name  # type: ignore[return-value]
        raise Unsuitable(f"works in {' and '.join(sorted(map(str, types)))}, and not in one of fp32, fp16 and bf16")

    def _effects_of_a_call(self, modules: list[nn.Module]) -> tuple[dict[nn.Module, str], set[int]]:
        """The modules that keep something in an attribute, with its name, and the ids of the buffers that change."""

        def marks(module: nn.Module) -> dict[str, tuple[Any, int]]:
            held = vars(module) | module._buffers
            return {name: (value, len(value) if isinstance(value, list | dict) else 0) for name, value in held.items()}

        before = {module: marks(module) for module in modules}
        values = [(buffer, buffer.clone()) for buffer in self._model.buffers()]
        self._subject.caller(self._model)()
        stateful = {
            module: name
            for module, old in before.items()
            for name, (value, size) in marks(module).items()
            if name not in old or old[name][0] is not value or old[name][1] != size
        }
        return stateful, {id(now) for now, then in values if not torch.allclose(now, then, 0, 0, equal_nan=True)}


def _is_small(module: nn.Module) -> bool:
    """A module that repeats a block is split, so that the block is searched once."""
    inner = list(module.modules())[1:]
    blocks = Counter(type(block) for block in inner if not is_leaf(block) and not isinstance(block, nn.Sequential))
    return sum(map(is_heavy, module.modules())) <= _MOST_HEAVY_LAYERS and max(blocks.values(), default=0) < 2


def _snake(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=.)(?=[A-Z][a-z])", "_", name).lower().strip("_")
