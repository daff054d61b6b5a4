"""Problems as people have them: in several files, with pretrained or lazy layers, or in another format."""

import json
import os
import shutil

import pytest
from commands import QUICK, fusewright, lines
from sources import CPU, Task, problem_text

from evaluator import Evaluator, Problem, ProblemError
from evaluator.process.pretrained import pretrained_in
from evaluator.source.neighbours import embedded_files, standalone, without_helpers

PROBLEM = '''"""Two files and a package."""
from __future__ import annotations

import torch
from layers import Block, Config


class Model(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        self.block = Block(config)

    def forward(self, x):
        return self.block(x) + 1


def get_inputs():
    return [torch.randn(4, 16)]


def get_init_inputs():
    return [Config(16)]
'''
LAYERS = '''"""Has both kinds of \'\'\'quotes\'\'\'."""
import dataclasses
import torch
from parts.activations import squash


@dataclasses.dataclass
class Config:
    width: int


class Block(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.rand(config.width))

    def forward(self, x):
        return squash(x * self.gain)
'''
PROJECT = {
    "scaled.py": PROBLEM,
    "layers.py": LAYERS,
    "parts/activations.py": "from .constants import SLOPE\ndef squash(x):\n    return (x * SLOPE).tanh()\n",
    "parts/constants.py": "SLOPE = 3\n",
    "unrelated.py": "PRIVATE = 1\n",
    "torch.py": "raise ImportError('an installed package wins')\n",
}
CANDIDATE = PROBLEM.partition("\n\ndef get_inputs")[0].replace("class Model", "class ModelNew")


@pytest.fixture
def project(tmp_path):
    for name, text in PROJECT.items():
        (tmp_path / "project" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "project" / name).write_text(text, encoding="utf-16" if name == "layers.py" else "utf-8")
    return tmp_path / "project"


def test_imported_neighbours_are_part_of_the_problem(project):
    problem = Problem.load(project / "scaled.py")
    files = embedded_files(problem.text)
    assert set(files) == {"layers.py", "parts/__init__.py", "parts/activations.py", "parts/constants.py"}
    assert files["layers.py"] == LAYERS and problem.summary == "Two files and a package."
    assert Problem.of_text(problem.text, project / "copy.py").text == problem.text
    assert without_helpers([project / "layers.py", project / "scaled.py"]) == [project / "scaled.py"]
    (project / "parts/constants.py").write_text("SLOPE = 4\n")
    assert Problem.load(project / "scaled.py").digest != problem.digest


def test_a_candidate_may_import_them_and_is_stored_with_them(project, evaluator):
    problem = Problem.load(project / "scaled.py")
    (project / "parts/constants.py").write_text("raise ImportError('edited since')\n")
    verdict = evaluator.evaluate(problem, CANDIDATE, CPU)
    assert verdict.verified, verdict.reason
    assert embedded_files(standalone(CANDIDATE, problem.text)) == embedded_files(problem.text)
    assert standalone("import torch\n", problem.text) == "import torch\n"


@pytest.mark.slow
def test_they_reach_the_fuser_the_prompt_replay_and_export(project, tmp_path):
    assert lines(fusewright("run", "project/scaled.py", *QUICK, "--json", cwd=tmp_path))[0]["backend"] == "cpp"
    assert "(x * SLOPE).tanh()" in fusewright("prompt", "project/scaled.py", *QUICK, cwd=tmp_path).stdout
    shutil.rmtree(project)
    for command in (["replay", "scaled", "--max-loss", "1"], ["export", "scaled", "-o", "fast.py"]):
        done = fusewright(*command, *QUICK, "--json", cwd=tmp_path)
        assert [line["status"] for line in lines(done)] == ["verified"], done.stderr


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("scaled.py", "self.block(x) + 1", "self.block(x) @ x", r"fails in forward\(\) \(line 14\)"),
        ("parts/constants.py", "3", "1 / 0", r"does not import \(parts/constants.py, line 1\)"),
        ("scaled.py", "from layers", "from .layers", "by its name"),
        ("scaled.py", "from layers", "from parts.absent", "`parts` has no such module"),
        ("scaled.py", "from layers", "from above", "which is in .* move the problem there"),
        ("scaled.py", "[Config(16)]", "[[], {'config': Config(16)}]", "KernelBook.*keywords"),
        ("scaled.py", "class Model", "class ModelNew", "it is a candidate"),
    ],
)
def test_an_error_names_its_place_and_the_next_step(file, old, new, message, project, evaluator):
    (project.parent / "above.py").write_text(LAYERS)
    (project / file).write_text(PROJECT[file].replace(old, new))
    with pytest.raises(ProblemError, match=message):
        evaluator.describe(Problem.load(project / "scaled.py"), CPU)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("d.json", json.dumps({"name": "n", "description": None, "axes": {}}), "definition of flashinfer-bench.*fusewright import"),
        ("w.jsonl", '{"uuid": "a", "axes": {}}\n{"uuid": "b", "axes": {}}\n', "workloads.*--workloads"),
        ("s.json", json.dumps({"spec": {}, "sources": []}), "a solution of"),
        ("cut.json", '{"name": "n", "ax', "damaged JSON"),
        ("n.ipynb", json.dumps({"cells": [{"source": "def get_inputs():"}]}), "Jupyter notebook"),
        ("k.cu", "__global__ void k() {}", "CUDA source"),
        ("m.onnx", "\x08\x07\x12\x00", "ONNX"),
        ("m.pt", "PK" + "x" * 2**21, "saved model"),
    ],
    ids=lambda value: value[:8],
)  # fmt: skip
def test_a_foreign_file_is_named(name, content, message, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(ProblemError, match=message):
        Problem.load(tmp_path / name)


@pytest.mark.slow
def test_a_suite_takes_a_file_and_a_folder_whose_names_are_not_utf8(tmp_path):
    folder = tmp_path / os.fsdecode(b"\xe9t\xe9")
    folder.mkdir()
    for name in (b"caf\xe9.py", b"z.py"):
        (folder / os.fsdecode(name)).write_text(problem_text("", "return x.tanh() * 2", "torch.rand(8)"))
    *results, last = lines(fusewright("run", folder, *QUICK, "--json", cwd=tmp_path))
    assert [(line["problem"], line["status"]) for line in results] == [("café", "verified"), ("z", "verified")]
    assert fusewright("run", "--resume", last["summary"]["suite"], cwd=tmp_path).returncode == 0


@pytest.mark.parametrize("protocol", ["strict", "kernelbench"])
def test_lazy_modules(protocol, evaluator):
    layers = "self.{0} = nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d())"
    task = Task("return self.net(x).relu()", "torch.rand(4, 6)", layers.format("net"), protocol=protocol)
    verdict = task.judge(
        evaluator, "return self.other[1](F.linear(x, *self.other[0].parameters())).relu()", layers.format("other")
    )
    assert verdict.verified, verdict.reason
    assert evaluator.describe(task.problem, task.settings).weights["net.0.weight"].shape == [8, 6]


def test_only_a_local_models_own_files_are_granted(tmp_path):
    (tmp_path / "models/tiny").mkdir(parents=True)
    for name in ("config.json", "model.safetensors", "notes.txt", ".env"):
        (tmp_path / "models/tiny" / name).touch()
    found = pretrained_in('AutoModel.from_pretrained(Path(__file__).parent / "models" / "tiny")', tmp_path)
    assert [file.name for file in found.readable] == ["config.json", "model.safetensors"]
    assert found.links == {"models/tiny": tmp_path / "models/tiny"}


@pytest.mark.slow
def test_a_candidate_loads_a_cached_model_with_no_token_and_no_other_model(monkeypatch, tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=16, n_positions=8, bos_token_id=0, eos_token_id=0)
    for name in ("tiny", "private"):
        repository = tmp_path / f"hub/models--lab--{name}"
        GPT2LMHeadModel(config).save_pretrained(repository / "snapshots" / ("0" * 40))
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text("0" * 40)
    (tmp_path / "token").write_text("hf_test")
    for name, value in {"HF_HOME": tmp_path, "HF_HUB_OFFLINE": 1, "HF_TOKEN": "hf_test"}.items():
        monkeypatch.setenv(name, str(value))
    top = "from transformers import AutoModelForCausalLM"
    layers = "self.lm = AutoModelForCausalLM.from_pretrained('lab/tiny')"
    task = Task("return self.lm(x).logits", "torch.randint(0, 16, (1, 4))", layers, top=top, timeout=600)
    closed = f"""{top}
import os, pytest
assert "HF_TOKEN" not in os.environ
for path in ("{tmp_path}/token", "{tmp_path}/hub/models--lab--private/refs/main"):
    pytest.raises(PermissionError, open, path)
"""
    with Evaluator() as fresh:
        verdict = task.judge(fresh, top=closed)
    assert verdict.verified, verdict.reason
