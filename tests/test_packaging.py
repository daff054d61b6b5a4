"""The wheel, and the solutions that it carries."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from agent.store import bundled, catalogue
from agent.store.layout import folders_in
from agent.store.solutions import load_solution
from evaluator import Problem

ROOT = Path(__file__).parents[1]


def test_each_built_in_problem_has_a_whole_solution():
    solutions = [load_solution(folder) for folder in folders_in(bundled.SOLUTIONS, None)]
    solved = {s.problem().digest for s in solutions if "ModelNew" in s.source()}
    assert {Problem.load(path).digest for path in catalogue.built_in().values()} <= solved


BACKEND = """
import sys, torch
layer, x = torch.nn.ReLU(), torch.randn(4)
assert torch.equal(torch.compile(layer, backend="fusewright")(x), x.relu())
print(sys.modules["agent.model.backend"].__file__)
"""


@pytest.mark.slow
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
    environment = os.environ | {"PYTHONPATH": str(site)}
    assert subprocess.check_output([sys.executable, "-c", BACKEND], cwd=home, env=environment, text=True).startswith(
        str(site)
    )
    assert sorted(site.rglob("*.json")) == before
