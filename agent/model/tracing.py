"""Turns a part of a model into the text of an ordinary problem, which holds no value of any weight or input."""

import math
import operator
import re
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn
from torch.export.graph_signature import InputKind

from agent.export.describing import Unsuitable, dense, layout_of
from agent.export.runtime.chains import Forward, Unpatched
from agent.export.runtime.layouts import Layout, fill, gather, layouts_in
from agent.fuser.trace import has_attribute, literal
from agent.model.watching import Call
from evaluator.judge.weights import is_statistic

_LARGEST_LITERAL = 16
_PROBLEM = '''from pathlib import Path

import torch
from torch import nn

aten = torch.ops.aten
TENSORS = Path(__file__).with_suffix(".pt")  # the model's own values; without it, random ones stand in


class Model(nn.Module):
    """Traced from a model: {summary}."""

    def __init__({arguments}):
        super().__init__(){holding}

    def forward({inputs}):
{body}


def get_inputs():
    if TENSORS.exists():
        inputs = torch.load(TENSORS, mmap=True)["inputs"]{varying}
        return inputs
    return [{input_stand_ins}]


def get_init_inputs():
    if TENSORS.exists():
        return torch.load(TENSORS, mmap=True)["weights"]
    return [{weight_stand_ins}]
'''
# The judge varies only floats, and a kernel must not get away with a guess at a mask or at positions.
_VARYING = """
        for x in inputs:
            noise = torch.rand(x.shape, device=x.device)
            if x.is_floating_point():
                x *= 1 - noise / 10
            else:
                x.copy_(x.flatten()[noise.flatten().argsort()].view(x.shape))
                x.masked_fill_(torch.rand_like(noise) < 0.1, 0)"""


@dataclass(frozen=True)
class Traced:
    text: str
    operators: list[str]
    paths: tuple[str, ...]  # of the weights, in their module
    weights: dict[str, torch.Tensor]  # by the problem's names
    parameters: list[str]
    updated: list[str]


def trace(owner: nn.Module, forward: Forward, call: Call, device: torch.device, updated: set[int]) -> Traced:
    """`updated` holds the ids of the buffers that a call of the model changes."""

    def flat(module: nn.Module, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        args, kwargs = fill(call.takes, iter(tensors))
        return tuple(gather(forward(module, *args, **kwargs), call.returns))

    layouts = [dense(layout) for layout in layouts_in(call.takes)]
    if any(layout.device != device.type for layout in layouts):
        raise Unsuitable("takes tensors from another device")
    try:
        inputs = tuple(layout.empty(device) for layout in layouts)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # advice on exporting, which the user has not asked for
            program = torch.export.export(Unpatched(owner, flat), inputs, strict=False)
    except Exception as error:
        first_line = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise Unsuitable(f"can't be traced by torch.export: {first_line[:200]}") from None
    return _Printer(owner, program, device).traced(layouts, updated)


class _Printer:
    def __init__(self, owner: nn.Module, program: torch.export.ExportedProgram, device: torch.device) -> None:
        self._owner, self._program, self._device = owner, program, device
        self._names: dict[fx.Node, str] = {}
        self._paths: dict[str, str] = {}
        self._operators: list[str] = []
        specs, nodes = program.graph_signature.input_specs, list(program.graph.nodes)
        self._specs = dict(zip(nodes, specs, strict=False))
        self._inputs = [node for node, spec in self._specs.items() if spec.kind == InputKind.USER_INPUT]
        self._names |= {node: f"x{n}" if len(self._inputs) > 1 else "x" for n, node in enumerate(self._inputs)}
        self._lines = [line for node in nodes[len(specs) : -1] if (line := self._line(node))]
        self._lines.append(f"return {', '.join(self._code(value, 'output') for value in nodes[-1].args[0])}")

    def traced(self, layouts: list[Layout], updated_ids: set[int]) -> Traced:
        weights = {name: operator.attrgetter(path)(self._owner) for name, path in self._paths.items()}
        if any(
            weight.device != self._device or dense(layout_of(weight)) != layout_of(weight)
            for weight in weights.values()
        ):
            raise Unsuitable("has a weight that lies on another device, or has gaps")
        updated = [name for name, weight in weights.items() if id(weight) in updated_ids]
        # The judge varies parameters, so a kernel can't rely on the values of a buffer that is declared as one.
        parameters = [
            n for n, w in weights.items() if w.is_floating_point() and not is_statistic(n) and n not in updated
        ]
        holding = [
            f"self.{name} = nn.Parameter({name})" if name in parameters else f'self.register_buffer("{name}", {name})'
            for name in weights
        ]
        inputs = [self._names[node] for node in self._inputs]
        lines = [f"device = {inputs[0]}.device"] * any(
            re.search(r"\bdevice\b", line) for line in self._lines
        ) + self._lines
        text = _PROBLEM.format(
            summary=", ".join(dict.fromkeys(self._operators)),
            arguments=", ".join(["self", *weights]),
            holding="".join(f"\n        {line}" for line in holding),
            inputs=", ".join(["self", *inputs]),
            body="\n".join(f"        {line}" for line in lines),
            varying=_VARYING * any(not layout.dtype.is_floating_point for layout in layouts),
            input_stand_ins=_listed([_stand_in(layout, "normal_()") for layout in layouts]),
            weight_stand_ins=_listed([_weight_stand_in(name, layout_of(w)) for name, w in weights.items()]),
        )
        return Traced(text, self._operators, tuple(self._paths.values()), weights, parameters, updated)

    def _line(self, node: fx.Node) -> str:
        target: Any = node.target
        self._names[node] = node.name
        if target is operator.getitem:
            return f"{node.name} = {self._code(node.args[0], node.name)}[{node.args[1]}]"
        if not isinstance(target, torch._ops.OpOverload) or target.namespace != "aten":
            raise Unsuitable(f"uses {getattr(target, '__name__', target)}, which is no ordinary operator")
        if target is torch.ops.aten.view.default:  # in another arithmetic, the operator before may give other strides
            target = torch.ops.aten.reshape.default
        name = target.overloadpacket.__name__
        if "assert" in name or "sym_constrain" in name:
            return ""
        if not all(type(size) is int for value in _results(node) for size in getattr(value, "shape", [None])):
            raise Unsuitable("has a shape or a number that depends on the values of its inputs")
        if torch.Tag.nondeterministic_seeded in target.tags:
            named = {argument.name: value for argument, value in zip(target._schema.arguments, node.args, strict=False)}
            named |= node.kwargs
            if named.get("train") is not False and named.get("p", named.get("dropout_p", "attention" not in name)):
                raise Unsuitable("draws random numbers, as dropout does in training mode")
            if "dropout" in name and len(_results(node)) == 1:
                self._names[node] = self._code(node.args[0], node.name)
                return ""
        self._operators.append(name.strip("_"))
        arguments = [self._code(value, node.name) for value in node.args]
        arguments += [f"{key}={self._code(value, node.name)}" for key, value in node.kwargs.items()]
        return f"{node.name} = aten.{target.__name__.removesuffix('.default')}({', '.join(arguments)})"

    def _code(self, value: Any, user: str) -> str:
        if isinstance(value, fx.Node):
            if value not in self._names:
                self._names[value] = self._weight(value, user)
            return self._names[value]
        if isinstance(value, list | tuple):
            return f"[{', '.join(self._code(item, user) for item in value)}]"
        if isinstance(value, torch.device):
            return "device" if value.type == self._device.type else repr(str(value))
        return literal(value)

    def _weight(self, node: fx.Node, user: str) -> str:
        """Named after its first use, so that equal parts give equal text wherever they lie."""
        target = self._specs[node].target or ""
        if target.startswith("owner.") and has_attribute(self._owner, path := target.removeprefix("owner.")):
            name = f"{user.rstrip('_')}_{re.sub(r'[^A-Za-z0-9_]', '_', path.rpartition('.')[2])}"
            while name in self._paths:
                name = f"other_{name}"
            self._paths[name] = path
            return f"self.{name}"
        constant = self._program.constants.get(target)
        written_out = user.startswith("lift_fresh")  # by `torch.tensor` in forward(), so it is code and no weight
        if not isinstance(constant, torch.Tensor) or constant.numel() > _LARGEST_LITERAL or not written_out:
            raise Unsuitable("uses a tensor that is neither an input nor an attribute of a module")
        where = self._code(constant.device, user)
        return f"torch.tensor({self._code(constant.tolist(), user)}, dtype={constant.dtype}, device={where})"


def _results(node: fx.Node) -> list[Any]:
    value = node.meta.get("val")
    return [item for item in (value if isinstance(value, tuple | list) else [value]) if item is not None]


def _weight_stand_in(name: str, layout: Layout) -> str:
    spread = math.prod(layout.shape[1:]) ** -0.5
    return _stand_in(layout, "uniform_(0.5, 1.5)" if name.endswith("var") else f"normal_(0, {spread:.2g})")


def _stand_in(layout: Layout, draw: str) -> str:
    draw = draw if layout.dtype.is_floating_point else f"fill_({int(layout.dtype == torch.bool)})"
    return f"torch.empty_strided({layout.shape}, {layout.stride}, dtype={layout.dtype}).{draw}"


def _listed(items: list[str]) -> str:
    return "".join(f"\n        {item}," for item in items) + "\n    " * bool(items)
