"""Paths in stored JSON. A Linux path need not be UTF-8, and one that is not is stored as a `file:` URI."""

import os
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import unquote_to_bytes

from pydantic import BeforeValidator, PlainSerializer

_SCHEME = "file://"


def _to_json(path: str | Path) -> str:
    try:
        return str(path).encode().decode()
    except UnicodeEncodeError:
        return Path(path).absolute().as_uri()


def _from_json(value: Any) -> Any:
    is_uri = isinstance(value, str) and value.startswith(_SCHEME)
    return os.fsdecode(unquote_to_bytes(value.removeprefix(_SCHEME))) if is_uri else value


StoredPathText = Annotated[str, BeforeValidator(_from_json), PlainSerializer(_to_json)]
StoredPath = Annotated[
    Path,
    BeforeValidator(lambda value: Path(_from_json(value)) if isinstance(value, str) else value),
    PlainSerializer(_to_json),
]
