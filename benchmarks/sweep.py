"""Runs a measurement on many problems, several at a time, and resumes where it stopped."""

import argparse
import json
import re
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from agent.store import catalogue
from evaluator import Evaluator, FusewrightError

Row = dict[str, Any]


def parser(description: str | None) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("problems", nargs="*", help="names, files or folders; without any, the built-in problems")
    arguments.add_argument("--odd", action="store_true", help="only files whose names start with an odd number")
    arguments.add_argument("--jobs", type=int, default=1, help="problems at a time; timings on a GPU never overlap")
    arguments.add_argument(
        "--results", type=Path, required=True, help="a JSON lines file, whose problems are not run again"
    )
    return arguments


def sweep(arguments: argparse.Namespace, measure: Callable[[Evaluator, Path], Row]) -> list[Row]:
    paths = [path for name in arguments.problems for path in catalogue.find(name)] or list(
        catalogue.built_in().values()
    )
    paths = [path for path in paths if not arguments.odd or re.match(r"\d*[13579]_", path.name)]
    lines = arguments.results.read_text().splitlines() if arguments.results.exists() else []
    rows = {row["problem"]: row for row in map(json.loads, lines) if "error" not in row}
    waiting, lock = [path for path in reversed(paths) if path.stem not in rows], threading.Lock()

    def work(_: int) -> None:
        with Evaluator() as evaluator:
            while True:
                with lock:
                    if not waiting:
                        return
                    path = waiting.pop()
                try:
                    row = {"problem": path.stem, **measure(evaluator, path)}
                except FusewrightError as error:
                    row = {"problem": path.stem, "error": str(error)}
                with lock, arguments.results.open("a") as results:
                    rows[path.stem] = row
                    results.write(json.dumps(row) + "\n")

    with ThreadPoolExecutor(arguments.jobs) as pool:
        list(pool.map(work, range(arguments.jobs)))
    return [rows[path.stem] for path in paths]
