"""A region's weights as the attributes of a module: torch's own layers where they fit, and else `nn.Parameter`s."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from agent.graph.printing.sizes import Sizes
from agent.graph.printing.stand_ins import Draw, laid_out, operator_name
from agent.graph.regions import Place

_CONVOLUTION = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1}
_TRANSPOSED = {"stride": 1, "padding": 0, "output_padding": 0, "groups": 1, "dilation": 1}
_AFFINE = {"weight": None, "bias": None}
# Each function's arguments after the input, with their defaults.
_SIGNATURES: dict[str, dict[str, Any]] = {
    "linear": _AFFINE,
    **{f"conv{n}d": _AFFINE | _CONVOLUTION for n in (1, 2, 3)},
    **{f"conv_transpose{n}d": _AFFINE | _TRANSPOSED for n in (1, 2, 3)},
    "batch_norm": {"running_mean": None, "running_var": None, **_AFFINE, "training": False, "momentum": 0, "eps": 1e-5},
    "layer_norm": {"normalized_shape": None, **_AFFINE, "eps": 1e-5},
    "group_norm": {"num_groups": None, **_AFFINE, "eps": 1e-5},
    "embedding": {"weight": None, "padding_idx": None, "max_norm": None},
}
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


@dataclass
class _Attribute:
    name: str
    code: str
    tensors: dict[str, fx.Node]  # by their names inside it. A parameter has the empty name


class Weights:
    """`typed` says that each weight needs its own type, since the judge will cast nothing."""

    def __init__(self, place: Place, sizes: Sizes, draw: Callable[[fx.Node], Draw], typed: bool) -> None:
        self._place, self._flow, self._sizes, self._typed = place, place.flow, sizes, typed
        self._uses = Counter(operand for node in place.nodes for operand in place.flow.operands(node))
        self._attributes: dict[fx.Node, _Attribute] = {}  # by a layer's call, or by a parameter's placeholder
        for node in place.nodes:
            if layer := self._layer(node):
                self._attributes[node] = layer
                continue
            for operand in self._flow.operands(node):
                if self._flow.is_weight(operand) and operand not in self._attributes:
                    self._attributes[operand] = self._parameter(operand, node, draw(operand))
        totals, seen = Counter(each.name for each in self._attributes.values()), Counter[str]()
        for attribute in self._attributes.values():
            seen[attribute.name] += 1
            if totals[attribute.name] > 1:
                attribute.name += str(seen[attribute.name])

    @property
    def lines(self) -> list[str]:
        return [f"self.{attribute.name} = {attribute.code}" for attribute in self._attributes.values()]

    @property
    def by_path(self) -> dict[str, fx.Node]:
        """The graph's weights, by their keys in the module's `state_dict`."""
        return {
            f"{attribute.name}.{inner}".rstrip("."): node
            for attribute in self._attributes.values()
            for inner, node in attribute.tensors.items()
        }

    def name_of(self, node: fx.Node) -> str | None:
        return f"self.{self._attributes[node].name}" if node in self._attributes else None

    def _parameter(self, node: fx.Node, user: fx.Node, draw: Draw) -> _Attribute:
        step = self._flow.steps[node]
        shape = [self._sizes.width(size, "hidden") for size in step.shape]
        if sum(size > 1 for size in step.shape) > 1 and self._flow.steps[user].heavy:
            name, draw = "weight", Draw(f"(torch.randn({{shape}}) / {max(step.shape[1:])}**0.5)")
        else:
            name = "bias" if operator_name(user) in ("add", "iadd", "sub", "addmm", "linear") else "weight"
        dtype = step.dtype if self._typed and step.dtype != torch.float32 else None
        return _Attribute(name, f"nn.Parameter({laid_out(draw, shape, step, dtype)})", {"": node})

    def _layer(self, node: fx.Node) -> _Attribute | None:
        kind = operator_name(node)
        if kind not in _SIGNATURES or not node.args or getattr(torch.nn.functional, kind) is not node.target:
            return None
        given = _SIGNATURES[kind] | dict(zip(_SIGNATURES[kind], node.args[1:], strict=False)) | dict(node.kwargs)
        tensors = {name: self._flow.resolve(value) for name, value in given.items() if isinstance(value, fx.Node)}
        steps = [self._flow.steps[tensor] for tensor in tensors.values()]
        settings: list[fx.Node] = []
        fx.node.map_arg([value for name, value in given.items() if name not in tensors], settings.append)  # type: ignore[arg-type]
        own = all(self._flow.is_weight(tensor) and self._uses[tensor] == 1 for tensor in tensors.values())
        if "weight" not in tensors or not own or settings or len({step.dtype for step in steps}) > 1:
            return None
        weight = self._flow.steps[tensors["weight"]]
        layout = torch.empty_strided(weight.shape, weight.stride, device="meta")
        memory_format = _CHANNELS_LAST.get(layout.ndim, torch.contiguous_format)
        is_dense = layout.is_contiguous() or layout.is_contiguous(memory_format=memory_format)
        if not is_dense or not (made := self._constructor(kind, given, weight.shape, node)):
            return None
        name, layer, arguments = made
        if self._typed and weight.dtype != torch.float32:
            arguments.append(f"dtype={weight.dtype}")
        moved = "" if layout.is_contiguous() else f".to(memory_format={memory_format})"
        return _Attribute(name, f"nn.{layer}({', '.join(arguments)}){moved}", tensors)

    def _constructor(
        self, kind: str, given: dict[str, Any], shape: tuple[int, ...], node: fx.Node
    ) -> tuple[str, str, list[str]] | None:
        """The attribute's name, the layer's class and its arguments. None where the layer can't make this call."""
        width, rank = self._sizes.width, len(self._flow.steps[node].shape)
        no_bias = [] if given.get("bias") is not None else ["bias=False"]
        eps = [] if given.get("eps") == 1e-5 else [f"eps={given.get('eps')!r}"]
        if kind == "linear" and len(shape) == 2:
            return "linear", "Linear", [width(shape[1], "hidden"), width(shape[0], "hidden"), *no_bias]
        if kind == "embedding" and given["max_norm"] is None:
            return "embedding", "Embedding", [width(shape[0], "entries"), width(shape[1], "features")]
        if kind == "layer_norm":
            sizes = ", ".join(width(size, "hidden") for size in shape)
            return "norm", "LayerNorm", [sizes if len(shape) == 1 else f"({sizes})", *eps, *no_bias]
        if kind == "group_norm" and not no_bias:
            return "norm", "GroupNorm", [str(given["num_groups"]), width(shape[0], "channels"), *eps]
        if kind == "batch_norm" and not no_bias and not given["training"] and rank <= 5:
            return "norm", f"BatchNorm{max(1, rank - 2)}d", [width(shape[0], "channels"), *eps]
        if not kind.startswith("conv"):
            return None
        transposed, groups = "transpose" in kind, given["groups"]
        channels = [width(size, "channels") for size in (shape[1] * groups, shape[0])]
        arguments = [*(channels[::-1] if transposed else channels), repr(_short(shape[2:]))]
        for name, default in (_TRANSPOSED if transposed else _CONVOLUTION).items():
            if (value := _short(given[name])) != default:
                is_depthwise = name == "groups" and shape[1] == 1
                arguments.append(f"{name}={width(value, 'channels') if is_depthwise else repr(value)}")
        return "conv", f"{'ConvTranspose' if transposed else 'Conv'}{len(shape) - 2}d", [*arguments, *no_bias]


def _short(setting: Any) -> Any:
    """3 for (3, 3)."""
    if isinstance(setting, tuple | list):
        return setting[0] if len(set(setting)) == 1 else tuple(setting)
    return setting
