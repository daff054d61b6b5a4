"""What can be told from a candidate's source without running it."""

import ast
import symtable
import warnings

from evaluator.errors import Failure
from evaluator.languages import NO_KERNEL, Language, Signs, languages_in
from evaluator.limits import MIB, SOURCE_BYTES
from evaluator.verdict import Backend


def parse(source: str) -> ast.Module:
    """Raises only SyntaxError, whatever the text."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # C code in strings is full of escapes that Python warns about
            return ast.parse(source, "candidate.py")
    except (ValueError, RecursionError, MemoryError) as error:
        raise SyntaxError(str(error) or "nested too deeply") from None


def globals_read(table: symtable.SymbolTable) -> set[str]:
    read = {symbol.get_name() for symbol in table.get_symbols() if symbol.is_referenced() and symbol.is_global()}
    return read.union(*map(globals_read, table.get_children()))


def check_source(source: str) -> None:
    if len(source.encode()) > SOURCE_BYTES:
        raise Failure("rejected", f"The source is larger than the limit of {SOURCE_BYTES // MIB} MiB.")
    try:
        tree = parse(source)
    except SyntaxError as error:
        where = f"line {error.lineno}: " if error.lineno else ""
        raise Failure("compile_error", f"{where}{error.msg}\n    {(error.text or '').strip()}".strip()) from None
    if ours := list(filter(Signs.of(tree).has_import, ("agent", "evaluator"))):
        raise Failure("rejected", f"A candidate must stand alone, but this one imports fusewright's `{min(ours)}`.")


def languages_of(source: str) -> list[Language]:
    try:
        return languages_in(Signs.of(parse(source)))
    except SyntaxError:
        return []


def backend_of(source: str) -> Backend:
    """A label for the leaderboard and for hints. No verdict depends on it."""
    return next((language.name for language in languages_of(source)), NO_KERNEL)
