"""Takes the values of weights and inputs out of a verdict's reason, which a later prompt will show to a model."""

import re

from evaluator.verdict import Verdict

_EXAMPLE = re.compile(r" At \[[\d, ]*\] it is .*")
_KEPT = r"(relative error \S+ in norm \(limit [^)\s]+\)|\b[lL]ine \d+\b(?!\.\d))"
_FRACTION = r"\d*\.\d+(?:e[-+]?\d+)?|\d+e[-+]?\d+"


def without_values(verdict: Verdict) -> Verdict:
    """What a crashed candidate printed or raised could hold any tensor, so there whole numbers go too."""
    numbers = rf"{_FRACTION}|(?<![A-Za-z_\d])\d+" if verdict.status == "crashed" else _FRACTION
    reason = re.sub(f"{_KEPT}|{numbers}", lambda found: found[1] or "#", _EXAMPLE.sub("", verdict.reason))
    return verdict.model_copy(update={"reason": reason})
