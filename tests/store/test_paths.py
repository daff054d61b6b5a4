"""Paths survive a stored file, whatever their bytes."""

import os
from pathlib import Path

import pytest
from pydantic import TypeAdapter

from agent.store.paths import StoredPath


@pytest.mark.parametrize("path", [Path("/home/café/100%25"), Path(os.fsdecode(b"/home/caf\xe9/100%25")), None])
def test_a_path_comes_back_from_json(path):
    adapter = TypeAdapter(StoredPath | None)
    assert adapter.validate_json(adapter.dump_json(adapter.validate_python(path))) == path
