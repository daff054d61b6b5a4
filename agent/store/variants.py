"""Names and orders the variants of a problem: its contests that differ only in constants, ranges or text."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

ContestId = tuple[str, ...]  # problem, device, precision, mode, protocol, passes, and last the text's digest
Overrides = Mapping[str, Any]

_RANGE = "AXES."  # the PREFIX of evaluator.source.axes, which takes too long to import for a listing


def passes_of(backward: bool) -> str:
    """Forward contests sort first."""
    return "training" if backward else ""


def variant_order(contest: ContestId, overrides: Overrides) -> tuple[Any, ...]:
    """A problem's variants stay together: first the one without overrides, then the others by their values."""
    values = [
        (name, 0, value) if isinstance(value, int | float) else (name, 1, str(value))
        for name, value in sorted(overrides.items())
        if not name.startswith(_RANGE)
    ]
    return contest[:-1], values, contest[-1]


def variant_names(contests: Mapping[ContestId, Overrides]) -> dict[ContestId, str]:
    """Each contest's overridden constants. Its ranges, and then its digest, are added only to tell it from another."""
    names = {contest: _constants(overrides) for contest, overrides in contests.items()}
    for family in _groups(names, lambda contest: contest[:-1]):
        if any(names[contest] for contest in family):
            names |= {contest: "(no overrides)" for contest in family if not names[contest]}
        for alike in _groups(family, names.__getitem__):
            names |= {contest: f"{names[contest]} {_ranges(contests[contest])}".strip() for contest in alike}
        for alike in _groups(family, names.__getitem__):
            names |= {contest: f"{names[contest]} version {contest[-1][:8]}".strip() for contest in alike}
    return names


def _groups(contests: Iterable[ContestId], key: Callable[[ContestId], Any]) -> list[list[ContestId]]:
    """Those of more than one contest."""
    groups = defaultdict(list)
    for contest in contests:
        groups[key(contest)].append(contest)
    return [group for group in groups.values() if len(group) > 1]


def _constants(overrides: Overrides) -> str:
    return " ".join(f"{name}={value}" for name, value in overrides.items() if not name.startswith(_RANGE))


def _ranges(overrides: Overrides) -> str:
    ranges = {name.removeprefix(_RANGE): value for name, value in overrides.items() if name.startswith(_RANGE)}
    return " ".join(f"{name}={value}" for name, value in ranges.items())
