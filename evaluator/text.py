"""Text as people and models really save it."""

import codecs
import difflib
import hashlib
import re
from collections.abc import Iterable
from pathlib import Path

from evaluator.errors import UsageError
from evaluator.limits import MIB

# The UTF-32 marks come first because one of them starts with a UTF-16 mark.
_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]


def decode(data: bytes) -> str:
    """Decode UTF-8, UTF-16, UTF-32 or Windows-1252, with or without a byte order mark."""
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), None)
    head = data[:200]
    if encoding is None and head.count(0) > len(head) // 4:
        encoding = "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    if encoding:
        return normalise(data.decode(encoding, errors="replace"))
    try:
        return normalise(data.decode())
    except UnicodeDecodeError:
        return normalise(data.decode("cp1252", errors="replace"))


def normalise(text: str) -> str:
    """Unix line ends, no byte order mark, and no lone surrogates, which UTF-8 cannot hold."""
    text = re.sub(r"(?<!\r)\r+\n|\r", "\n", text.lstrip("\ufeff").rstrip("\x1a"))
    return text.encode(errors="replace").decode()


def read_text(path: Path, limit: int) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise UsageError(f"Can't read {path}: {error.strerror}.") from None
    if len(data) > limit:
        raise UsageError(f"{path} is larger than the limit of {limit // MIB} MiB.")
    return decode(data)


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def shorten(text: str, limit: int) -> str:
    """Cut the middle out: the start says what happened and the end says where."""
    if len(text) <= limit:
        return text
    return f"{text[: limit * 2 // 3]}\n[...]\n{text[-(limit // 3 - 7) :]}"


def suggestion(typed: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(typed, list(known), n=1)
    return f" Did you mean '{close[0]}'?" if close else ""
