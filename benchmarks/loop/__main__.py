"""Three turns of the loop beside the best of three first replies, on problems that the prompts were not tuned on.

The model is whatever answers files. Each call judges the replies that have arrived in FOLDER/PROBLEM, and writes the
prompts that are due. Give each NAME.prompt.md to a fresh model, save its answer unedited as NAME.reply.md, and call
again. The loop's first turn is also one of the three first replies, so the two sides start from the same luck.
"""

import argparse
import json
import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from agent.options import Options
from agent.report.console import say_table, tell
from agent.search import manual
from agent.search.prompts import tokens_in
from agent.search.session import Session, candidate_in
from evaluator import Evaluator, Problem, Verdict
from evaluator.source import tunables

PROBLEMS = Path(__file__).parent / "problems"
SIDES = {"first replies": ("turn-1", "first-2", "first-3"), "loop": ("turn-1", "turn-2", "turn-3")}
_ALL = sorted({name for names in SIDES.values() for name in names})


class Trial:
    """One problem's prompts, replies and verdicts, as files in a folder."""

    def __init__(self, problem: Path, folder: Path, device: str) -> None:
        self.problem, self._folder, self._device = problem, folder / problem.stem, device
        self._folder.mkdir(parents=True, exist_ok=True)

    def advance(self) -> None:
        if self.result():
            return
        with self._session() as session:
            for name in SIDES["loop"]:
                if not self._has(name, "prompt.md"):
                    self._write(name, "prompt.md", manual.next_prompt(session))
                if self._is_due(name):
                    attempt = manual.submit(session, [self._read(name, "reply.md")], lambda *_: None).attempts[0]
                    assert attempt.verdict
                    self._keep(name, attempt.read() if attempt.verdict.verified else "", attempt.verdict)
                if not self._has(name, "verdict.json"):
                    break
            for name in SIDES["first replies"][1:]:  # outside the workspace, so that the loop never sees them
                self._write(name, "prompt.md", self._read("turn-1", "prompt.md"))
                if self._is_due(name):
                    candidate = candidate_in(self._read(name, "reply.md"))
                    self._keep(name, str(candidate), next(session.evaluate([candidate])))
            if all(self._has(name, "verdict.json") for name in _ALL):
                self._write("final", "json", json.dumps(self._final(session), indent=1))

    def result(self) -> dict[str, Any]:
        return json.loads(self._read("final", "json")) if self._has("final", "json") else {}

    def unanswered(self) -> list[Path]:
        waiting = [name for name in _ALL if self._has(name, "prompt.md") and not self._has(name, "reply.md")]
        return [self._path(name, "prompt.md") for name in waiting]

    def _final(self, session: Session) -> dict[str, Any]:
        """Each side's fastest is timed again, together. The turns may have been judged on different machines, where
        torch.compile's time varies more than a kernel's, so their speed-ups do not compare."""
        verdicts = {name: Verdict.model_validate_json(self._read(name, "verdict.json")) for name in _ALL}
        best = {side: min(names, key=lambda name: verdicts[name].time_ms or math.inf) for side, names in SIDES.items()}
        winners = sorted({name for name in best.values() if verdicts[name].verified})
        again = dict(zip(winners, session.evaluate([self._read(name, "py") for name in winners]), strict=True))
        return {
            side: {
                "best": best[side],
                "speedup": _speedup(again.get(best[side], verdicts[best[side]])),
                "times_ms": [verdicts[name].time_ms for name in names],
                "failures": [verdicts[name].status for name in names if not verdicts[name].verified],
                "prompt_tokens": sum(tokens_in(self._read(name, "prompt.md")) for name in names),
                "reply_tokens": sum(tokens_in(self._read(name, "reply.md")) for name in names),
            }
            for side, names in SIDES.items()
        }

    @contextmanager
    def _session(self) -> Iterator[Session]:
        options = Options(workspace=self._folder, device=self._device, precision="bf16", mode="eval", author="model")
        with Evaluator() as evaluator:
            yield Session(evaluator, Problem.load(self.problem), options)

    def _keep(self, name: str, source: str, verdict: Verdict) -> None:
        if verdict.verified:
            self._write(name, "py", tunables.fixed(source, verdict.tuned))
        self._write(name, "verdict.json", verdict.model_dump_json())
        tell(f"{self.problem.stem}, {name}: {verdict.status}, {_speedup(verdict):.2f}x torch.compile")

    def _is_due(self, name: str) -> bool:
        return self._has(name, "reply.md") and not self._has(name, "verdict.json")

    def _path(self, name: str, suffix: str) -> Path:
        return self._folder / f"{name}.{suffix}"

    def _has(self, name: str, suffix: str) -> bool:
        return self._path(name, suffix).exists()

    def _read(self, name: str, suffix: str) -> str:
        return self._path(name, suffix).read_text(encoding="utf-8")

    def _write(self, name: str, suffix: str, text: str) -> None:
        self._path(name, suffix).write_text(text, encoding="utf-8")


def _speedup(verdict: Verdict) -> float:
    return verdict.speedups["compile"] if verdict.verified else 0.0


def say_results(results: dict[str, dict[str, Any]]) -> None:
    """A side without a faster kernel is left with torch.compile, at 1x."""
    kept = {name: [max(1.0, result[side]["speedup"]) for side in SIDES] for name, result in results.items()}
    kept["geometric mean"] = [geometric_mean(column) for column in zip(*kept.values(), strict=True)]
    rows = []
    for name, (first, loop) in kept.items():
        each: list[list[float]] = [results[name][side]["times_ms"] if name in results else [] for side in SIDES]
        tries = [", ".join(f"{1000 * ms:.1f}" if ms else "failed" for ms in side) for side in each]
        rows.append([name, *tries, f"{first:.2f}", f"{loop:.2f}", f"{loop / first:.2f}"])
    header = ["problem", "first replies, µs", "turns, µs", "best first reply", "loop", "the loop's gain"]
    say_table(header, rows, "markdown")
    for side in SIDES:
        sides = [result[side] for result in results.values()]
        prompts, replies = (sum(each[key] for each in sides) for key in ("prompt_tokens", "reply_tokens"))
        failures = [status for each in sides for status in each["failures"]]
        print(f"{side}: {prompts:,} tokens of prompts, {replies:,} of replies; failures: {', '.join(failures) or 0}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.loop", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("problems", nargs="*", type=Path, help="files; by default those beside this benchmark")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--jobs", type=int, default=1, help="problems at a time")
    arguments = parser.parse_args()
    problems = arguments.problems or sorted(PROBLEMS.glob("*.py"))
    trials = [Trial(problem, arguments.folder, arguments.device) for problem in problems]
    with ThreadPoolExecutor(arguments.jobs) as pool:
        list(pool.map(Trial.advance, trials))
    if waiting := [path for trial in trials for path in trial.unanswered()]:
        print("Waiting for replies to:", *waiting, sep="\n")
    else:
        say_results({trial.problem.stem: trial.result() for trial in trials})


if __name__ == "__main__":
    main()
