"""Keeps keys out of whatever is printed or saved."""

import os
import re

MARK = "[redacted]"

_SECRET_NAME = re.compile(r"KEY|TOKEN|SECRET|PASSWORD", re.IGNORECASE)
_SECRET_TEXT = re.compile(
    r"(\bBearer\s+|\b\w*(?:api[-_]?key|key|token|secret)\s*[=:]\s*|--(?:api[-_]?)?(?:key|token)\s+)[\w.~+/-]{8,}"
    r"|(://)[^/\s@]+(?=@)|()\bsk-[\w-]{8,}",
    re.IGNORECASE,
)


def redact(text: str) -> str:
    for name, value in os.environ.items():
        if _SECRET_NAME.search(name) and len(value) >= 8:
            text = text.replace(value, MARK)
    return _SECRET_TEXT.sub(lambda found: (found[1] or found[2] or "") + MARK, text)
