"""A problem is a Python file that defines `Model`, `get_inputs()` and `get_init_inputs()`."""

import ast
import os
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from evaluator.errors import ProblemError, UsageError
from evaluator.limits import SOURCE_BYTES
from evaluator.source.foreign import foreign_file, foreign_text
from evaluator.source.neighbours import embed_neighbours
from evaluator.source.overrides import apply_overrides
from evaluator.source.static import parse
from evaluator.text import decode, digest, normalise, read_text


class Problem(BaseModel):
    """A problem's text, with the modules that it imports from its folder, and the constants that are replaced in it."""

    model_config = ConfigDict(frozen=True)

    name: str
    text: str
    overrides: dict[str, Any] = {}
    folder: Path | None = None  # where its data is found

    @classmethod
    def load(cls, path: Path | str, overrides: dict[str, Any] | None = None) -> "Problem":
        path = Path(path)
        try:
            text = read_text(path, SOURCE_BYTES)
        except UsageError:
            if path.is_file() and (kind := foreign_file(path)):  # a saved model is too large to read
                raise ProblemError(f"{path} is not a problem, but {kind}") from None
            raise
        return cls.of_text(text, path).with_overrides(overrides or {})

    @classmethod
    def of_text(cls, text: str, path: Path | None = None) -> "Problem":
        text = normalise(text).rstrip() + "\n"
        by_name = foreign_file(path) if path and "get_inputs" not in text else ""
        if kind := by_name or foreign_text(text, str(path or "FILE")):
            raise ProblemError(f"{path or 'The text'} is not a problem, but {kind}")
        try:
            parse(text)
        except SyntaxError as error:
            where = f" (line {error.lineno})" if error.lineno else ""
            raise ProblemError(f"{path or 'The problem'} is not valid Python{where}: {error.msg}.") from None
        if path is None:
            return cls(name="problem", text=text)
        name = decode(os.fsencode(path.stem))  # a file's name need not be UTF-8
        return cls(name=name, text=embed_neighbours(text, path.resolve()), folder=path.resolve().parent)

    def with_overrides(self, overrides: dict[str, Any]) -> "Problem":
        overrides = {**self.overrides, **overrides}
        apply_overrides(self.text, overrides)  # a bad name is reported now, not in a worker
        return Problem(name=self.name, text=self.text, overrides=overrides, folder=self.folder)

    @cached_property
    def source(self) -> str:
        """The text as it runs, with the overrides written in."""
        return apply_overrides(self.text, self.overrides)

    @property
    def digest(self) -> str:
        return digest(self.source)

    @property
    def summary(self) -> str:
        tree = ast.parse(self.text)
        documented: list[ast.Module | ast.ClassDef] = [
            tree,
            *(node for node in tree.body if isinstance(node, ast.ClassDef)),
        ]
        return next((text.splitlines()[0] for node in documented if (text := ast.get_docstring(node))), "")
