"""Names and numbers as the page shows them."""

from urllib.parse import quote

from markupsafe import Markup

from agent.report.formatting import baseline_name, printable


def breakable(name: str) -> Markup:
    """A long name wraps between its words, not inside one."""
    return Markup("_<wbr>").join(printable(name).split("_"))


def exact_text(source: str) -> str:
    """For the Copy button, where the page spells out some of a source's characters. Otherwise empty."""
    return quote(source) if printable(source) != source else ""


def figure(value: float) -> str:
    """Four digits, as the command line gives a time, but without an exponent for a slow one."""
    return f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"


def versus(baseline: str) -> str:
    return f"vs {baseline_name(baseline)}"


def size(count: int) -> str:
    return f"{count / 2**20:,.1f} MiB"
