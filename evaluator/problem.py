"""A problem is a Python file that defines `Model`, `get_inputs()` and `get_init_inputs()`."""

import ast
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from evaluator.errors import ProblemError
from evaluator.limits import SOURCE_BYTES
from evaluator.source.overrides import apply_overrides
from evaluator.source.static import parse
from evaluator.text import digest, normalise, read_text


class Problem(BaseModel):
    model_config = ConfigDict(frozen=True)

    name: str
    text: str
    overrides: dict[str, Any] = {}
    folder: Path | None = None  # where its own imports and data are found

    @classmethod
    def load(cls, path: Path | str, overrides: dict[str, Any] | None = None) -> "Problem":
        path = Path(path)
        return cls.of_text(read_text(path, SOURCE_BYTES), path).with_overrides(overrides or {})

    @classmethod
    def of_text(cls, text: str, path: Path | None = None) -> "Problem":
        text = normalise(text).rstrip() + "\n"
        try:
            parse(text)
        except SyntaxError as error:
            where = f" (line {error.lineno})" if error.lineno else ""
            raise ProblemError(f"{path or 'The problem'} is not valid Python{where}: {error.msg}.") from None
        return cls(name=path.stem, text=text, folder=path.resolve().parent) if path else cls(name="problem", text=text)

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
