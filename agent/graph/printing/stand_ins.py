"""Code that draws random tensors like a region's real inputs: the same layout and kind, and none of the values."""

from dataclasses import dataclass

import torch
from torch import fx

from agent.graph.observation import Step, public_name
from agent.graph.printing.sizes import Sizes
from agent.graph.regions import Place
from agent.graph.regions_flow import mask_form

RANDOM_MASK = '''def random_mask(*shape, causal=False, empty_rows=False):
    """True where a position counts. Most sequences are padded at one end, and some have holes anywhere."""
    length, sequences = shape[-1], (*shape[:-1][:1], *[1] * len(shape[1:]))
    position, kept = torch.arange(length), torch.randint((length + 1) // 2, length + 1, sequences)
    mask = torch.where(torch.rand(sequences) < 0.5, position < kept, position >= length - kept)
    if causal:
        mask = mask & (position <= torch.arange(length - shape[-2], length)[:, None])
    mask = torch.where(torch.rand(sequences) < 0.3, torch.rand(shape) < 0.5, mask)
    return mask if empty_rows else mask | ~mask.any(-1, keepdim=True)'''

_NEED_POSITIVE = ("log", "log2", "log10", "sqrt", "rsqrt", "reciprocal", "pow", "div", "truediv")
_RESHAPES = ("getitem", "expand", "reshape", "view", "transpose", "repeat_interleave")
_POSITIONS = 2048  # the range for integers that index nothing
_CHANNELS_LAST = {(0, 2, 3, 1): "torch.channels_last", (0, 2, 3, 4, 1): "torch.channels_last_3d"}


@dataclass(frozen=True)
class Draw:
    """`template` is code with `{shape}` in it. `name` suits a forward() argument of this kind."""

    template: str = "torch.randn({shape})"
    name: str = "x"


def operator_name(node: fx.Node) -> str:
    parts = (public_name(node) or "").removeprefix("torch.ops.").split(".")
    return (parts[1] if parts[0] == "aten" else parts[-1]).strip("_")


def draw_for(place: Place, node: fx.Node, value: torch.Tensor | None, sizes: Sizes) -> Draw:
    """Without the real `value`, only the type and the uses decide."""
    flow, step = place.flow, place.flow.steps[node]
    users = [user for user in flow.users[node] if user in place.nodes]
    if step.is_float:
        return _floats(place, node, users, value)
    if step.dtype == torch.bool:
        if not step.shape:
            return Draw("(torch.rand(()) < 0.5)", "flag")
        hides = any(operator_name(user) == "masked_fill" for user in users)
        kept = value if value is None or not hides else ~value
        return Draw(f"(~{_mask(kept)})" if hides else _mask(kept), "mask")

    typed = "" if step.dtype == torch.int64 else f", dtype={step.dtype}"
    limits = [
        [size for user in users for index, size in call.steps[user].index_limits.items() if flow.resolve(index) is node]
        for call in flow.graph.calls
    ]
    if all(limits):
        return Draw(f"torch.randint({sizes.limit(tuple(map(min, limits)))}, ({{shape}},){typed})", "ids")
    assert step.dtype
    low, high = (int(value.min()), int(value.max())) if value is not None and value.numel() else (0, 2)
    if step.shape and low >= 0 and high == 1:
        return Draw(f"{_mask(value)}.to({step.dtype})", "mask")
    if step.dtype.itemsize > 2 and low >= 0 and high < 2**20:
        return Draw(f"torch.randint({_POSITIONS}, ({{shape}},){typed})", "positions")
    whole = torch.iinfo(step.dtype)
    return Draw(f"torch.randint({whole.min}, {min(whole.max + 1, 2**63 - 1)}, ({{shape}},){typed})", "packed")


def laid_out(draw: Draw, shape: list[str], step: Step, dtype: torch.dtype | None) -> str:
    """The draw, with the step's order of dimensions in memory. It is dense, as the runtime makes a kernel's inputs."""
    rank = len(shape)
    real = [dim for dim in range(rank) if step.shape[dim] > 1 and step.stride[dim]]
    by_stride = sorted(real, key=lambda dim: -step.stride[dim])
    drawn = ", ".join(shape)
    code = draw.template.replace("({shape},)", f"({drawn},)" if rank == 1 else f"({drawn})")
    code = code.replace("{shape}", drawn or "()")
    if dtype:
        code += f".to({dtype})"
    usual = next((order for order in _CHANNELS_LAST if len(order) == rank), ())
    if by_stride != real and by_stride == [dim for dim in usual if dim in real]:
        code += f".contiguous(memory_format={_CHANNELS_LAST[usual]})"
    elif by_stride != real:
        moved = iter(by_stride)
        order = [next(moved) if dim in real else dim for dim in range(rank)]
        there, back = ", ".join(map(str, order)), ", ".join(str(order.index(dim)) for dim in range(rank))
        code += f".permute({there}).contiguous().permute({back})"
    return code[1:-1] if code.startswith("(") and code == draw.template.replace("{shape}", drawn or "()") else code


def _floats(place: Place, node: fx.Node, users: list[fx.Node], value: torch.Tensor | None) -> Draw:
    if value is None or not value.is_floating_point() or not value.numel():
        return Draw()
    if value.ndim and not isinstance(value, torch.nn.Parameter) and node is not place.sources[0]:
        other = mask_form(value)
        if other is None and any(_is_attention_mask(place, node, user) for user in users) and not value.any():
            other = float("-inf")
        if other == 1:
            return Draw(f"{_mask(value)}.float()", "mask")
        if other is not None:
            hidden = "-torch.inf" if other == float("-inf") else repr(other)
            return Draw(f"torch.where({_mask(value == 0)}, 0.0, {hidden})", "mask")
    if _must_be_positive(place, node) and bool((value > 0).all()):
        return Draw("(torch.rand({shape}) + 0.5)")
    return Draw(name=_role(place, node, users))


def _role(place: Place, node: fx.Node, users: list[fx.Node]) -> str:
    """Rotary tables, key-value caches and attention's operands are named as such."""
    flow, passed = place.flow, node
    while len(flow.users[passed]) == 1 and operator_name(flow.users[passed][0]) in _RESHAPES:
        passed = flow.users[passed][0]
    for user in flow.users[passed]:
        if "scaled_dot_product" in operator_name(user) and passed in user.args[:3] and len(users) == 1:
            return ("query", "key", "value")[user.args.index(passed)]
    if node.op == "placeholder" and node is not place.sources[0] and {*map(operator_name, users)} == {"cat"}:
        return "past"
    while operator_name(node) in ("to", "mul", "unsqueeze") and len(flow.operands(node)) == 1:
        node = flow.operands(node)[0]
    return operator_name(node) if operator_name(node) in ("cos", "sin") else "x"


def _mask(kept: torch.Tensor | None) -> str:
    if kept is None:
        return "random_mask({shape})"
    kept = kept != 0
    rows, length = (1, *kept.shape)[-2:]
    causal = 1 < rows <= length and not kept.triu(length - rows + 1).any()
    options = {"causal": causal, "empty_rows": kept.ndim > 2 and not kept.any(-1).all()}
    return f"random_mask({', '.join(['{shape}', *(f'{name}=True' for name, on in options.items() if on)])})"


def _is_attention_mask(place: Place, node: fx.Node, user: fx.Node) -> bool:
    mask = user.kwargs.get("attn_mask", user.args[3] if len(user.args) > 3 else None)
    return "attention" in operator_name(user) and isinstance(mask, fx.Node) and place.flow.resolve(mask) is node


def _must_be_positive(place: Place, node: fx.Node) -> bool:
    """It reaches a logarithm, a root or a divisor without meeting another tensor."""
    flow = place.flow
    for user in (user for user in flow.users[node] if user in place.nodes):
        name, last = operator_name(user), user.args[-1] if user.args else None
        if name in ("div", "truediv"):
            if isinstance(last, fx.Node) and flow.resolve(last) is node:
                return True
        elif name in _NEED_POSITIVE:
            if name != "pow" or not isinstance(last, int | float) or last % 1 or last < 0:
                return True
            continue
        if len(flow.operands(user)) == 1 and _must_be_positive(place, user):
            return True
    return False
