"""`fusewright optimize`, and its regions' names in the other commands."""

import json
import shutil

import pytest
from commands import QUICK, fusewright, lines
from sources import problem_text

from agent.cli.submit import submit
from agent.store import catalogue
from evaluator import ProblemError

NETWORK = problem_text(
    "self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))",
    "for layer in self.layers:\n    x = x + F.gelu(layer(x))\nreturn x",
    "torch.randn(batch_size, 8)",
    top='batch_size = 4\nAXES = {"batch_size": (2, 6)}',
)


@pytest.mark.slow
def test_a_network_in_a_file_gives_a_region_that_can_be_worked_on_by_name(tmp_path, capsys):
    (tmp_path / "network.py").write_text(NETWORK)
    done = fusewright("optimize", "network.py", "--no-fuser", "--precision", "bf16", "--json", *QUICK, cwd=tmp_path)
    ((region,),) = [result["regions"] for result in lines(done)]
    assert (done.returncode, len(region["places"]), region["swapped"]) == (1, 3, False), done.stderr
    name = region["problem"]
    assert lines(fusewright("problems", "--json", cwd=tmp_path))[-1]["problem"] == name

    text = (tmp_path / "problems" / f"{name}.py").read_text()
    assert 'AXES = {"batch_size": (2, 6)}' in text
    (tmp_path / "kernel.py").write_text(f"{text}\n\nclass ModelNew(Model):\n    pass\n")
    given = {"workspace": tmp_path, "device": "cpu", "baselines": "eager"}
    assert submit(name, [tmp_path / "kernel.py"], given, as_json=True) == 0
    line = json.loads(capsys.readouterr().out.splitlines()[0])
    assert (line["problem"], line["precision"], line["mode"]) == (name, "bf16", "eval")

    shutil.rmtree(tmp_path / "problems")  # as in a workspace that was given only the solutions
    stored = catalogue.load(name, tmp_path)
    assert (stored.problem.text, stored.defaults) == (text, {"precision": "bf16", "mode": "eval", "backward": False})


def test_a_bad_declaration_is_named(tmp_path):
    (tmp_path / "problems").mkdir()
    (tmp_path / "problems" / "mine.py").write_text(f"{NETWORK}\nJUDGED_WITH = 'bf16'\n")
    with pytest.raises(ProblemError, match="In problem mine, JUDGED_WITH must be a literal dictionary"):
        catalogue.load("mine", tmp_path)
