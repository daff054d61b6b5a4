"""Everything that the command line prints goes through here, so that no text can act as markup or a control code."""

import csv
import json
import logging
import re
import shutil
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from evaluator import Verdict

_BEYOND_ASCII = re.compile(r"[^\t\n -~]")
# Where a spreadsheet would start a formula. Many split a line at semicolons, whatever is quoted.
_FORMULA = re.compile(r'(?:^|(?<=;))(?=[ "]*[-=+@])')
# Markdown's own marks, and those with which GitHub makes a formula, an emoji or a link of bare text.
_MARKDOWN = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.")
_BASELINE_NAMES = {"eager": "eager", "compile": "torch.compile", "max-autotune": "max-autotune"}


def printable(text: str) -> str:
    """Spell out control codes, and the characters that hide or reorder text."""
    return _BEYOND_ASCII.sub(lambda found: found[0] if found[0].isprintable() else ascii(found[0])[1:-1], text)


def say(text: str = "") -> None:
    print(printable(text), flush=True)


def tell(text: str) -> None:
    """A remark, which must not mix with results."""
    print(printable(text), file=sys.stderr, flush=True)


def say_json(value: dict[str, Any]) -> None:
    print(json.dumps(value), flush=True)


class Remarks(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tell("Warning: " * (record.levelno >= logging.WARNING) + record.getMessage())


def describe(verdict: "Verdict") -> str:
    """A first line that gives the outcome, and indented lines that qualify it."""
    if not verdict.verified:
        return "\n    ".join([verdict.status, *verdict.reason.splitlines()])
    facts = [
        f"{verdict.time_ms:.4g} ms",
        *(f"{value:.2f}x {baseline_name(name)}" for name, value in verdict.speedups.items()),
    ]
    if verdict.own_kernel_share is not None:
        facts.append(f"{verdict.own_kernel_share:.0%} in its own kernels")
    remarks = [
        *verdict.labels.values(),
        *(f"the time of {baseline_name(name)} is that of launching it" for name in verdict.launch_bound),
        *(f"tuned: {name} = {value}" for name, value in verdict.tuned.items()),
        *(f"no {name} baseline: {why}" for name, why in verdict.left_out.items() if name in _BASELINE_NAMES),
    ]
    return "\n    ".join([f"verified  {', '.join(facts)}", *remarks])


def baseline_name(name: str) -> str:
    return _BASELINE_NAMES.get(name, f"the {name}")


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
