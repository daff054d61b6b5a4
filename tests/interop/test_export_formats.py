"""`export --format`: a solution's JSON, and a repository that the `kernels` library loads."""

import json
import runpy
import shutil
import warnings
from importlib import import_module
from pathlib import Path

import pytest
import torch
from commands import QUICK, fusewright, lines
from definitions import SCALE

from agent.interop.kernel_repository import check_folder
from evaluator import UsageError

RELEASED = Path(__file__).parents[1] / "released/fixtures/workspace"


@pytest.mark.slow
def test_an_imported_definition_comes_back_as_a_solution(tmp_path):
    (tmp_path / "d.json").write_text(json.dumps(SCALE))
    (tmp_path / "w.jsonl").write_text('{"axes": {"rows": 2}}\n{"axes": {"rows": 3}}\n')
    fusewright("import", "d.json", "--workloads", "w.jsonl", "-o", "scale.py", cwd=tmp_path)
    assert fusewright("run", "scale.py", "--precision", "native", *QUICK, cwd=tmp_path).returncode == 0
    [line] = lines(fusewright("export", "scale", "--format", "solution", "-o", "s.json", "--json", cwd=tmp_path))
    solution = json.loads((tmp_path / line["output"]).read_text())
    spec, [source] = solution["spec"], solution["sources"]
    assert (solution["definition"], spec["language"], spec["languages"]) == (SCALE["name"], "python", ["pytorch"])
    file, entry = spec["entry_point"].split("::")
    assert file == source["path"] and not spec["destination_passing_style"]
    (tmp_path / file).write_text(source["content"])
    x, gain, kernel = torch.randn(3, 16).bfloat16(), torch.randn(16), runpy.run_path(str(tmp_path / file))
    torch.testing.assert_close(kernel[entry](x, gain, 1e-6), (x.float() * gain + 1e-6).bfloat16())


def test_a_problem_with_weights_is_no_solution(tmp_path):
    done = fusewright("export", "scale", "--format", "solution", "-o", "s.json", "--workspace", RELEASED, cwd=tmp_path)
    assert done.returncode == 2 and "has weights" in done.stderr and not list(tmp_path.iterdir())


def test_a_repository_replaces_nothing_but_an_earlier_export(tmp_path):
    (tmp_path / "README.md").write_text("Mine.")
    for folder in (tmp_path, tmp_path / "README.md"):
        with pytest.raises(UsageError, match="README"):
            check_folder(folder)


@pytest.mark.slow
def test_kernelize_loads_the_layer_and_respects_its_flags(tmp_path, monkeypatch):
    from kernels import LocalLayerRepository, Mode, kernelize, replace_kernel_forward_from_hub, use_kernel_mapping

    shutil.copy(RELEASED / "scale.py", tmp_path)
    fusewright("run", "scale.py", *QUICK, cwd=tmp_path)
    done = fusewright("export", "scale", "--format", "kernels", "-o", "repository", *QUICK, cwd=tmp_path)
    assert "Its layer is Scale" in done.stdout, done.stderr
    check_folder(tmp_path / "repository")
    monkeypatch.syspath_prepend(tmp_path)  # torch.compile imports the module of what it traces
    kind = import_module("scale").Model
    replace_kernel_forward_from_hub(kind, "Scale")
    mapping = {"Scale": {"cpu": LocalLayerRepository(tmp_path / "repository", layer_name="Scale")}}
    x = torch.randn(8, 32)
    with use_kernel_mapping(mapping), torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("error", ".*original forward")
        for mode in (Mode.INFERENCE, Mode.INFERENCE | Mode.TORCH_COMPILE):
            model = kernelize(kind(32).eval(), mode=mode, use_fallback=False)
            call = torch.compile(model, fullgraph=True, backend="aot_eager") if Mode.TORCH_COMPILE in mode else model
            call(x)
            model.gain.add_(1)
            with torch.profiler.profile() as profile:
                output = call(x)
            assert "aten::relu" not in {event.name for event in profile.events()}
            torch.testing.assert_close(output, torch.relu(x * model.gain + 1))
            assert list(model.state_dict()) == ["gain"]
        with pytest.raises(ValueError, match="does not support backward"):
            kernelize(kind(32), mode=Mode.TRAINING, use_fallback=False)
