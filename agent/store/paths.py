"""Paths in stored JSON. A Linux path need not be UTF-8, and one that is not is stored as a `file:` URI."""

import os
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import unquote_to_bytes

from pydantic import PlainSerializer, PlainValidator

_SCHEME = "file://"


def _to_json(path: str | Path) -> str:
    try:
        return str(path).encode().decode()
    except UnicodeEncodeError:
        return Path(path).absolute().as_uri()


def _from_json(value: Any) -> str:
    if not isinstance(value, str | Path):
        raise ValueError("it must be a path")
    text = str(value)
    return os.fsdecode(unquote_to_bytes(text.removeprefix(_SCHEME))) if text.startswith(_SCHEME) else text


StoredPathText = Annotated[str, PlainValidator(_from_json), PlainSerializer(_to_json)]
StoredPath = Annotated[Path, PlainValidator(lambda value: Path(_from_json(value))), PlainSerializer(_to_json)]
