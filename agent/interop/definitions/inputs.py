"""The code that draws each of a definition's inputs, at any size and in its declared type."""

import re
from collections.abc import Mapping

from agent.interop.definitions.schema import Definition, Input, UnsupportedError
from agent.interop.definitions.structure import indexed_axes, offset_totals

FLOATS = ("float64", "float32", "float16", "bfloat16")
FLOAT8S = ("float8_e4m3fn", "float8_e5m2")
INTEGERS = ("int64", "int32", "int16", "int8", "uint8")
_POSITIVE = re.compile(r"(^|_)(r?std|var|variance)\d*$")

HELPERS = {
    "_offsets": '''def _offsets(length, *totals):
    """For each total, where each of `length` - 1 sequences starts. A larger total has no shorter sequence."""
    covered = length - 1 if min(totals) >= length - 1 else 0
    offsets, found = torch.arange(length).clamp(max=covered), {}
    for total in sorted(set(totals)):
        cuts = torch.randint(total - covered + 1, (length,)).sort().values
        cuts[0], cuts[-1] = 0, total - covered
        offsets, covered = offsets + cuts, total
        found[total] = offsets
    return [found[total].clone() for total in totals]''',
    "_indices": '''def _indices(bound, shape):
    """Below the bound, and all different where there is room for that."""
    count = torch.Size(shape).numel()
    return torch.randperm(bound)[:count].reshape(shape) if count <= bound else torch.randint(bound, shape)''',
}


def offset_lines(definition: Definition, axes: Mapping[str, str], local: Mapping[str, str]) -> list[str]:
    """Offsets of one length are drawn together. `axes` and `local` have the problem's names for axes and inputs."""
    groups: dict[str, list[str]] = {}
    for name in (totals := offset_totals(definition)):
        groups.setdefault((definition.inputs[name].shape or [])[0], []).append(name)
    return [
        f"[{', '.join(local[name] for name in names)}] = "
        f"_offsets({axes.get(length, length)}, {', '.join(axes[totals[name]] for name in names)})"
        for length, names in groups.items()
    ]


def tensor_code(definition: Definition, name: str, given: Input | None, axes: Mapping[str, str]) -> str:
    """For any tensor but offsets. `given` is what the stated workload says of it."""
    tensor = definition.inputs[name]
    shape, dtype = f"[{', '.join(axes.get(axis, axis) for axis in tensor.shape or [])}]", f"torch.{tensor.dtype}"
    if tensor.dtype in FLOATS:
        return f"torch.randn({shape}, dtype={dtype})" + (".abs() + 0.1" if _POSITIVE.search(name) else "")
    if tensor.dtype in FLOAT8S:
        return f"torch.randn({shape}, dtype=torch.bfloat16).clamp_(-2, 2).to({dtype})"
    if tensor.dtype == "bool":
        return f"torch.rand({shape}) < 0.5"
    if indexed := [axes.get(axis, axis) for axis in indexed_axes(definition, name)]:
        bound = f"min({', '.join(indexed)})" if indexed[1:] else indexed[0]
        return f"_indices({bound}, {shape}).to({dtype})"
    low, high = _bounds(definition, name, given, axes)
    return f"torch.randint({low}, {high}, {shape}, dtype={dtype})"


def scalar_value(definition: Definition, name: str, given: Input | None, values: Mapping[str, int]) -> bool | float:
    """The workload's, or else the usual one for such a name."""
    dtype = definition.inputs[name].dtype
    kind = bool if dtype == "bool" else int if dtype in INTEGERS else float
    if given and given.value is not None:
        return kind(given.value)
    if kind is not float:
        return kind(0)
    query = next((tensor.shape for tensor in definition.inputs.values() if tensor.shape), [])
    if name in ("scale", "sm_scale", "softmax_scale") and query and values.get(query[-1]):
        return values[query[-1]] ** -0.5
    return 1e-6 if "eps" in name else 1.0


def _bounds(definition: Definition, name: str, given: Input | None, axes: Mapping[str, str]) -> tuple[int, int | str]:
    tensor = definition.inputs[name]
    table = next((t.shape for key, t in definition.inputs.items() if key.endswith("_table") and t.shape), None)
    if "page_size" in axes and name.endswith("last_page_len"):
        return 1, f"{axes['page_size']} + 1"
    if "page_size" in axes and name.endswith("_lens") and table:
        return 1, f"{axes.get(table[-1], table[-1])} * {axes['page_size']} + 1"
    if tensor.dtype in ("int8", "uint8"):
        return (-128, 128) if tensor.dtype == "int8" else (0, 256)
    if given and given.type == "random":
        return -1024, 1024  # as those projects draw them
    raise UnsupportedError(
        f"its integer input `{name}` has a meaning that the import does not know, so it can't draw valid values"
    )
