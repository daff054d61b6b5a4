"""`evaluate`, and the examples."""

import os
import re
import subprocess
import sys

import pytest
from commands import ROOT
from sources import Task

from agent import evaluate
from evaluator import ProblemError, UsageError


def run_example(name, folder):
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run([sys.executable, ROOT / "examples" / name], cwd=folder, env=environment, capture_output=True, text=True)  # fmt: skip
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
def test_the_example_of_optimize(tmp_path):
    output = run_example("optimize_a_model.py", tmp_path)
    assert "0 (Block), 1 (Block), 2 (Block)" in output
    assert re.search(r"alone: .* ms, .*x eager, .*x torch.compile", output)
    assert float(re.search(r"difference is (.*)\.", output)[1]) < 0.01
    assert "def patch(" in (tmp_path / "fast.py").read_text()


def test_the_example_of_evaluate(tmp_path):
    rows = [line.split()[:2] for line in run_example("reward.py", tmp_path).splitlines()]
    assert [(float(score) > 0, status) for score, status in rows] == [(True, "verified"), (False, "incorrect"), (False, "crashed")]  # fmt: skip


def test_evaluate_takes_text_and_files_as_people_save_them(tmp_path):
    task = Task("return x * 2", "torch.randn(size)", top="size = 4")
    (file := tmp_path / "twice.py").write_text(task.problem.text, encoding="utf-16")
    options = {"device": "cpu", "baselines": ["eager"], "overrides": {"size": 6}}
    for problem in (file, "\ufeff" + task.problem.text.replace("\n", "\r\n")):
        assert evaluate(problem, task.candidate("return x.view(6) + x"), **options).verified
    assert evaluate(task.problem, "I can't help with that.", **options).status == "no_code"
    with pytest.raises(ProblemError, match="not valid Python"):
        evaluate("class Model(\n", task.candidate())
    with pytest.raises(UsageError, match="Did you mean 'softmax'"):
        evaluate("sofmax", task.candidate())
