"""The modules that a problem imports from its own folder.

Loading a problem embeds them in its text, in a preamble that makes them importable. So the digest covers them, and
they go wherever the text goes: into prompts, fused kernels, the store, exported files and a cluster.
"""

import ast
import logging
import re
import site
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path, PurePosixPath

from evaluator.errors import UsageError
from evaluator.limits import NEIGHBOUR_BYTES, SOURCE_BYTES
from evaluator.source.static import parse
from evaluator.text import read_text

logger = logging.getLogger("fusewright")

_START = "# The problem's own modules. A kernel may import them as the problem does, without this preamble.\n"
_END = "# End of the problem's own modules.\n"
_LOADER = """def _make_importable(files):
    import importlib.util, linecache, os, sys

    folder = os.path.dirname(globals().get("__file__", ""))

    class Loader:
        def find_spec(self, name, path=None, target=None):
            for file in (name.replace(".", "/") + "/__init__.py", name.replace(".", "/") + ".py"):
                if file in files:
                    inside = [os.path.join(folder, os.path.dirname(file))] if file.endswith("/__init__.py") else None
                    spec = importlib.util.spec_from_file_location(
                        name, os.path.join(folder, file), loader=self, submodule_search_locations=inside
                    )
                    spec.loader_state = files[file]
                    return spec

        def create_module(self, spec):
            return None

        def exec_module(self, module):
            text, file = module.__spec__.loader_state, module.__file__.encode(errors="replace").decode()
            linecache.cache[file] = (len(text), None, text.splitlines(True), file)
            exec(compile(text, file, "exec", dont_inherit=True), vars(module))

    # The judge uses these copies. In your own program, your own files come first.
    sys.meta_path.insert(0 if "FUSEWRIGHT_WORKER" in os.environ else len(sys.meta_path), Loader())
"""


def embed_neighbours(text: str, path: Path) -> str:
    """The text of the problem at `path`, with the modules that it imports from its folder."""
    if preamble_of(text) or not (files := _collect(text, path)):
        return text
    if sum(len(source.encode()) for source in files.values()) > NEIGHBOUR_BYTES:
        logger.warning(
            "%s imports more than %d KiB of code from its folder, which is too much to go into prompts and kernels. "
            "Install that code as a package, or import less of it.",
            path,
            NEIGHBOUR_BYTES >> 10,
        )
        return text
    entries = "".join(f"    {name!r}: {_quoted(source)},\n" for name, source in sorted(files.items()))
    return _with_preamble(text, f"{_START}{_LOADER}\n\n_make_importable({{\n{entries}}})\n{_END}")


def preamble_of(text: str) -> str:
    start, end = text.find(_START + "def _make_importable("), text.rfind(f"\n}})\n{_END}")
    return text[start : end + len(f"\n}})\n{_END}")] if 0 <= start < end else ""


def standalone(kernel: str, problem: str) -> str:
    """The kernel's source, with the problem's modules if it imports any of them."""
    preamble = preamble_of(problem)
    if not preamble or preamble_of(kernel):
        return kernel
    wanted = {str(file) for file in imported_files(kernel, PurePosixPath())}
    return _with_preamble(kernel, preamble) if wanted & embedded_files(problem).keys() else kernel


def embedded_files(text: str) -> dict[str, str]:
    """Their sources, by their paths from the problem's folder."""
    _, _, literal = preamble_of(text).partition("\n_make_importable")
    return ast.literal_eval(literal) if literal else {}


def without_helpers(paths: list[Path]) -> list[Path]:
    """Of the Python files in one folder, all but those that are only imported by the others."""
    texts = {}
    for path in paths:
        with suppress(UsageError):  # loading it as a problem will say why
            texts[path] = read_text(path, SOURCE_BYTES)
    helpers = {path for path, text in texts.items() if "get_inputs" not in text}
    imported = (
        {str(file) for text in texts.values() for file in imported_files(text, PurePosixPath())} if helpers else set()
    )
    return [path for path in paths if not (path in helpers and path.name in imported)]


def line_in_file(text: str, line: int) -> int:
    """The number that a line of the text has in the file that the user wrote."""
    preamble = preamble_of(text)
    return line - preamble.count("\n") if line > text.count("\n", 0, text.index(preamble) + len(preamble)) else line


def imported_files(code: str, package: PurePosixPath) -> Iterator[PurePosixPath]:
    """Every file that the code's import statements could stand for. Code that is not valid has none."""
    with suppress(SyntaxError):
        for node in ast.walk(parse(code)):
            if isinstance(node, ast.Import):
                for alias in node.names:
                    yield from _files_along(PurePosixPath(), alias.name)
            elif isinstance(node, ast.ImportFrom) and node.level <= len(package.parts):
                start = PurePosixPath(*package.parts[: len(package.parts) + 1 - node.level] if node.level else ())
                for alias in node.names:
                    yield from _files_along(start, f"{node.module or ''}.{alias.name}")


def _files_along(package: PurePosixPath, dotted: str) -> Iterator[PurePosixPath]:
    for name in filter(None, dotted.split(".")):
        yield from (package / f"{name}.py", package / name / "__init__.py")
        package /= name


def _collect(text: str, path: Path) -> dict[str, str]:
    files: dict[str, str] = {}
    folder, wanted, size = path.parent, list(imported_files(text, PurePosixPath())), 0
    while wanted and size <= NEIGHBOUR_BYTES:
        file = wanted.pop()
        if str(file) in files or folder / file == path or not (folder / file).is_file():
            continue
        if not _is_installed(file.parts[0].removesuffix(".py")):
            source = files[str(file)] = read_text(folder / file, SOURCE_BYTES).rstrip() + "\n"
            wanted += imported_files(source, file.parent)
            size += len(source)
    packages = {package for name in files for package in PurePosixPath(name).parents if package.name}
    return {f"{package}/__init__.py": "\n" for package in packages} | files  # namespace packages have no such file


def _is_installed(name: str) -> bool:
    """An installed package wins, so that a problem named softmax.py or triton.py hides nothing."""
    if name in (*sys.stdlib_module_names, "agent", "evaluator"):
        return True
    spec = PathFinder.find_spec(name, [*site.getsitepackages(), site.getusersitepackages()])
    return spec is not None and spec.origin is not None


def _with_preamble(text: str, preamble: str) -> str:
    """The docstring and any `from __future__` import must stay first."""
    tree, line = parse(text), 0
    for index, statement in enumerate(tree.body):
        is_docstring = index == 0 and ast.get_docstring(tree) is not None
        if not (is_docstring or (isinstance(statement, ast.ImportFrom) and statement.module == "__future__")):
            break
        line = statement.end_lineno or line
    lines = text.split("\n")
    return "".join(f"{head}\n" for head in lines[:line]) + preamble + "\n".join(lines[line:])


def _quoted(source: str) -> str:
    """As it is, for whoever reads the prompt, where some kind of quotes can hold it."""
    readable = re.sub(r"[\n\t]", "", source).isprintable() and not source.endswith("\\\n")
    return next((f"r{q}{source}{q}" for q in ("'''", '"""') if readable and q not in source), repr(source))
