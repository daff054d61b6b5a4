"""What a definition's integer inputs mean. Random integers would be invalid as offsets or indices.

The formats don't say it outright, so it is read from the constraints and from FlashInfer's naming conventions.
"""

import re

from agent.interop.definitions.schema import Definition

_INDICES = re.compile(r"(indices|_idx|_table|positions|position_ids|input_ids|token_ids)$")


def offset_totals(definition: Definition) -> dict[str, str]:
    """The inputs that hold each sequence's start, such as `kv_indptr`, with the axis that their last value equals."""
    totals = {}
    for constraint in definition.constraints or []:
        sides = sorted((side.replace(" ", "") for side in constraint.split("==")), key=lambda side: "[" in side)
        if len(sides) == 2 and (last := re.fullmatch(r"(\w+)\[-1\](\.item\(\))?", sides[1])):
            tensor = definition.inputs.get(last[1])
            if sides[0] in definition.axes and tensor and len(tensor.shape or []) == 1:
                totals[last[1]] = sides[0]
    return {name: totals[name] for name in definition.inputs if name in totals}


def indexed_axes(definition: Definition, name: str) -> list[str]:
    """For an input that holds indices, the axes that it may index: the leading ones of caches and tables."""
    own = definition.inputs[name].shape or []
    if not _INDICES.search(name):
        return []
    per_request = {*own, *(next(iter(definition.outputs.values())).shape or [])[:1]}
    tables = [tensor.shape for tensor in definition.inputs.values() if tensor.shape and len(tensor.shape) > 1]
    leading = [axis for axis in dict.fromkeys(shape[0] for shape in tables) if axis not in per_request]
    return [axis for axis in leading if axis in definition.variables] or leading


def writes_through(name: str) -> bool:
    """Whether these indices name places that are written, so that no two of them may be equal."""
    return "state" in name or "slot" in name
