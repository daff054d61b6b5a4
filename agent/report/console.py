"""Everything that the command line prints goes through here, so that no text can act as markup or a control code."""

import csv
import json
import logging
import re
import shutil
import sys
from typing import Any

from agent.report.formatting import printable

# Where a spreadsheet would start a formula. Many split a line at semicolons, whatever is quoted.
_FORMULA = re.compile(r'(?:^|(?<=;))(?=[ "]*[-=+@])')
# Markdown's own marks, and those with which GitHub makes a formula, an emoji or a link of bare text.
_MARKDOWN = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.")


def say(text: str = "") -> None:
    print(printable(text), flush=True)


def tell(text: str) -> None:
    """A remark, which must not mix with results."""
    print(printable(text), file=sys.stderr, flush=True)


def say_json(value: dict[str, Any]) -> None:
    print(json.dumps(value), flush=True)


class Remarks(logging.Handler):
    """Prints log messages on standard error."""

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        tell(f"Warning: {message}" if record.levelno >= logging.WARNING else message)


def say_table(header: list[str], rows: list[list[str]], style: str = "table") -> None:
    cells = [[" ".join(printable(cell).split()) for cell in row] for row in (header, *rows)]
    if style == "csv":
        csv.writer(sys.stdout, lineterminator="\n").writerows([_FORMULA.sub("'", c) for c in row] for row in cells)
    elif style == "markdown":
        escaped = [[_MARKDOWN.sub(r"\\\g<0>", cell) for cell in row] for row in cells]
        say("\n".join(f"| {' | '.join(row)} |" for row in (escaped[0], ["---"] * len(header), *escaped[1:])))
    else:
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        if sys.stdout.isatty() and sum(widths) + 2 * len(widths) > shutil.get_terminal_size().columns:
            _say_folded(cells)
        else:
            say("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells))


def _say_folded(cells: list[list[str]]) -> None:
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    table = Table(*(Column(name, overflow="fold") for name in cells[0]), box=None, pad_edge=False)
    for row in cells[1:]:
        table.add_row(*map(Text, row))
    Console().print(table)
