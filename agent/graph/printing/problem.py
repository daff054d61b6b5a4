"""Puts the pieces of a printed region together into the text of a problem file."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import fx

from agent.graph.printing.forward import Forward
from agent.graph.printing.sizes import Sample, Sizes, Unprintable, unused_name
from agent.graph.printing.stand_ins import RANDOM_MASK, Draw, draw_for, laid_out, operator_name
from agent.graph.printing.weights import Weights
from agent.graph.regions import Place
from evaluator.settings import Precision
from evaluator.text import digest

_HALF_PRECISIONS: dict[torch.dtype | None, Precision] = {torch.bfloat16: "bf16", torch.float16: "fp16"}
_PLUMBING = ("to", "float", "type_as", "contiguous", "getitem", "setitem", "reshape", "clone", "getattr", "expand")
_ARITHMETIC = ("add", "sub", "mul", "truediv", "div", "neg", "pow", "cat", "mean")
_SHORT_NAMES = {"scaled_dot_product_attention": "attention", "iadd": "add", "imul": "mul", "isub": "sub"}
_OPERATORS_IN_A_NAME = 4
_TEXT = '''"""A region of a network: {summary}."""

{imports}


class Model(nn.Module):
{constructor}    def forward({arguments}):
{body}


{constants}
{judged_with}
{helpers}

def get_inputs():
    return [{inputs}]


def get_init_inputs():
    return [{widths}]
'''


@dataclass(frozen=True)
class Printed:
    """A region as a problem, and which of the graph's nodes its inputs and weights stand for."""

    name: str
    text: str
    precision: Precision
    inputs: list[fx.Node]
    weights: dict[str, fx.Node]  # by their keys in the problem's `state_dict`


def inputs_of(place: Place) -> list[fx.Node]:
    """The activations come before masks and indices."""
    inputs = [node for node in place.sources if not place.flow.is_weight(node)]
    return sorted(inputs, key=lambda node: not place.flow.steps[node].is_float)


def samples_of(place: Place) -> list[Sample]:
    inputs = inputs_of(place)
    return [tuple(call.steps[node].shape for node in inputs) for call in place.flow.graph.calls]


def print_problem(
    place: Place,
    samples: Sequence[Sample],
    fp32: Precision,
    values: Mapping[fx.Node, torch.Tensor] | None = None,
) -> Printed:
    """`samples` are the inputs' shapes, the stated ones first. `fp32` is the precision for a region in that type.

    The real `values` only tell masks and positive tensors from ordinary ones. Raises Unprintable.
    """
    flow, inputs, outputs = place.flow, inputs_of(place), place.outputs
    if len({flow.base[node] for node in outputs}) < len(outputs):
        raise Unprintable("it returns tensors that share memory with each other")
    if not inputs or any(flow.steps[node].dtype is None for node in (*inputs, *outputs)):
        raise Unprintable("it works on weights alone" if not inputs else "it takes or returns a tuple")
    precision, autocast = _precision(place, fp32), flow.steps[place.nodes[0]].autocast
    sizes = Sizes(place, inputs, [samples[0], *sorted(set(samples) - {samples[0]})])

    def draw(node: fx.Node) -> Draw:
        return draw_for(place, node, (values or {}).get(node), sizes)

    weights = Weights(place, sizes, draw, typed=precision == "native")
    names: dict[fx.Node, str] = {}
    drawn = []
    for node in inputs:
        # A layout is clearest in the largest call, since a dimension of size 1 has no place in memory.
        step = max((call.steps[node] for call in flow.graph.calls), key=lambda step: step.nbytes)
        needs_type = precision == "native" and step.is_float and step.dtype != torch.float32
        names[node] = unused_name((own := draw(node)).name, names.values())
        drawn.append(laid_out(own, sizes.shape_of(node), step, step.dtype if needs_type else None))

    forward = Forward(place, names, sizes, weights)
    body = forward.lines()
    if autocast:
        body = [f"with torch.autocast({forward.device}.type, {autocast}):", *(f"    {line}" for line in body)]
    widths = [name for name in sizes.constants if re.search(rf"\b{name}\b", " ".join(weights.lines))]
    constructor = [f"def __init__({', '.join(['self', *widths])}):", "    super().__init__()"]
    constructor += [f"    {line}" for line in weights.lines]
    constants = [f"{name} = {value}" for name, value in sizes.constants.items()]
    if sizes.axes:
        ranges = (f'"{name}": {sizes.axes[name]}' for name in sizes.constants if name in sizes.axes)
        constants.append(f"AXES = {{{', '.join(ranges)}}}")

    operators = _operators(place)
    text = _TEXT.format(
        summary=", ".join(operators),
        imports=_imports(" ".join([*body, *drawn])),
        constructor=_indented(constructor, 1) + "\n\n" if weights.lines else "",
        arguments=", ".join(["self", *names.values()]),
        body=_indented(body, 2),
        constants="\n".join(constants),
        judged_with=judged_with(precision),
        helpers=f"\n\n{RANDOM_MASK}\n" if any("random_mask" in code for code in drawn) else "",
        inputs=drawn[0] if len(drawn) == 1 else f"\n{_indented([f'{code},' for code in drawn], 2)}\n    ",
        widths=", ".join(widths),
    )
    notable = [name for name in operators if name not in _ARITHMETIC] or operators
    name = problem_name("_".join(notable[:_OPERATORS_IN_A_NAME]), text)
    return Printed(name, text, precision, inputs, weights.by_path)


def problem_name(stem: str, text: str) -> str:
    return f"{stem}_{digest(text)[:6]}"


def judged_with(precision: Precision) -> str:
    """The line that gives a region's precision and mode to the commands that judge it."""
    return f'JUDGED_WITH = {{"precision": "{precision}", "mode": "eval"}}'


def _precision(place: Place, fp32: Precision) -> Precision:
    steps = place.flow.steps
    types = {steps[node].dtype for node in place.sources if steps[node].is_float} or {torch.float32}
    if steps[place.nodes[0]].autocast or len(types) > 1:
        return "native"
    return fp32 if types == {torch.float32} else _HALF_PRECISIONS.get(types.pop(), "native")


def _operators(place: Place) -> list[str]:
    names = [operator_name(node) for node in place.nodes if not place.flow.is_view(node)]
    telling = [_SHORT_NAMES.get(name, name) for name in names if name not in _PLUMBING]
    return list(dict.fromkeys(telling or names))


def _imports(code: str) -> str:
    standard = [f"import {name}" for name in ("math", "operator") if re.search(rf"\b{name}\.", code)]
    functional = ["import torch.nn.functional as F"] if re.search(r"\bF\.", code) else []
    return "\n".join([*standard, *([""] if standard else []), "import torch", *functional, "from torch import nn"])


def _indented(lines: list[str], depth: int) -> str:
    return "\n".join("    " * depth + line for line in lines)
