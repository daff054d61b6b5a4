"""Keeps keys out of whatever is printed or saved."""

import os
import re

MARK = "[redacted]"

_SECRET_NAME = re.compile(r"(KEY|TOKEN|SECRET|PASSWORD)(_|$)", re.IGNORECASE)
_SECRET_TEXT = re.compile(
    r"((?:\bBearer\s+|(?:key|token|secret|password)[\"']?\s*[=:]\s*|--(?:api[-_]?)?(?:key|token)\s+)[\"']?)[\w.~+/-]{8,}"
    r"|(://)[^/\s@]+(?=@)|()\bsk-[\w-]{8,}",
    re.IGNORECASE,
)


def redact(text: str) -> str:
    """For messages and settings: hides the environment's keys, and whatever looks like one."""
    return _SECRET_TEXT.sub(lambda found: (found[1] or found[2] or "") + MARK, without_keys(text, shortest=8))


def without_keys(text: str, shortest: int = 16) -> str:
    """For code, which patterns would damage, as would a local server's stand-in key such as "placeholder"."""
    for name, value in os.environ.items():
        if _SECRET_NAME.search(name) and len(value.strip()) >= shortest:
            text = text.replace(value.strip(), MARK)
    return text
