"""The wheel, and the solutions that it carries."""

import json
import os
import subprocess
import sys
from pathlib import Path

from agent import bundled, catalogue
from agent.store.layout import folders_in
from agent.store.solutions import load_solution
from evaluator import Problem

ROOT = Path(__file__).parents[1]


def test_bundled_solutions_are_whole_and_for_the_present_problems():
    solutions = [load_solution(folder) for folder in folders_in(bundled.SOLUTIONS, None)]
    on_gpu = [solution for solution in solutions if solution.record.machine.device != "cpu"]
    assert on_gpu and all("ModelNew" in solution.source() for solution in on_gpu)
    for solution in on_gpu:
        if path := catalogue.built_in().get(solution.record.contest.problem):
            assert solution.problem().text == Problem.load(path).text


def test_an_installed_wheel_works_outside_the_checkout(tmp_path):
    site, home = tmp_path / "site", tmp_path / "home"
    home.mkdir()
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-build-isolation", "--target", site, ROOT],
        check=True,
    )
    assert {path.name.split("-")[0] for path in site.iterdir()} == {"agent", "evaluator", "fusewright", "bin"}
    before = sorted(site.rglob("*.json"))

    def fusewright(*arguments):
        environment = os.environ | {"PYTHONPATH": str(site)}
        done = subprocess.run(
            [site / "bin" / "fusewright", *arguments, "--json"],
            cwd=home,
            env=environment,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        return [json.loads(line) for line in done.stdout.splitlines()]

    small = ["rmsnorm_residual", "--device", "cpu", "--baselines", "eager", "--set", "batch_size=4"]
    assert all(row["path"].startswith(str(site)) for row in [*fusewright("problems"), fusewright("leaderboard")[0]])
    assert fusewright("run", *small)[0]["stored"].startswith("solutions/")
    assert "worked example" in fusewright("prompt", *small)[0]["prompt"]
    assert sorted(site.rglob("*.json")) == before
