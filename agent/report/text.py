"""Names and model output as a reader must see them."""

import re

_BEYOND_ASCII = re.compile(r"[^\t\n -~]")


def visible(text: str) -> str:
    """Spell out the characters that hide or reorder text. Markup is escaped later, by the templates."""
    return _BEYOND_ASCII.sub(lambda found: found[0] if found[0].isprintable() else ascii(found[0])[1:-1], text)


def figure(value: float) -> str:
    """Four digits, as the command line gives a time, but without an exponent for a slow one."""
    return f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"


def size(count: int) -> str:
    return f"{count / 2**20:,.1f} MiB"
