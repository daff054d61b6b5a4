"""What the released commit stored still opens, resumes and runs, and each command still prints its JSON fields."""

import json
import runpy
import shutil
import warnings

import pytest
import torch
from commands import fusewright, lines
from released_contract import COMMANDS, FIXTURES, RECORDED_FOLDER, fields_in

FIELDS = json.loads((FIXTURES / "json_fields.json").read_text())
RECORD = json.loads(next(FIXTURES.glob("workspace/solutions/scale/*/*/record.json")).read_text())


@pytest.fixture
def workspace(tmp_path):
    """As it was recorded, possibly on a CPU of another model."""
    folder = shutil.copytree(FIXTURES / "workspace", tmp_path / "workspace")
    replace_in(folder, RECORDED_FOLDER, str(folder))
    return folder


@pytest.fixture
def local_workspace(workspace, evaluator):
    """As if it was recorded on this CPU, since a run resumes only on the model of device where it began."""
    replace_in(workspace, RECORD["contest"]["device"], evaluator.machine("cpu").name)
    return workspace


def replace_in(folder, old, new):
    for file in folder.rglob("*.json*"):
        file.write_text(file.read_text().replace(old, new))


def printed(name, workspace, *arguments):
    """Runs a command, and checks that each kind of line which the release printed is there, with all its fields."""
    done = fusewright(*(arguments or COMMANDS[name]), "--json", cwd=workspace)
    assert done.returncode == 0, done.stderr
    shapes = [fields_in(line) for line in lines(done)]
    for released in FIELDS[name]:
        assert min((lost_fields(released, shape) for shape in shapes), key=len) == []
    return lines(done)


def lost_fields(old, new):
    """Those that are gone, or have another type. A null has no type."""
    return [name for name, kind in old.items() if name not in new or (kind and new[name] and new[name] != kind)]


def holds(new, old):
    """Whether `new` has all that `old` has."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


@pytest.mark.parametrize("command", ["problems", "cache"])
def test_a_command_keeps_its_json_fields(command, workspace):
    assert printed(command, workspace)


@pytest.mark.slow
@pytest.mark.parametrize("command", ["eval", "prompt", "export", "audit", "doctor"])
def test_a_slow_command_keeps_its_json_fields(command, local_workspace):
    assert printed(command, local_workspace)


def test_a_solution_opens_whole(workspace):
    [shown], [row] = printed("show", workspace), printed("leaderboard", workspace)
    assert holds(shown["record"], RECORD)
    assert shown["source"] == next(workspace.glob("solutions/scale/*/*/kernel.py")).read_text()
    assert row["time_ms"] == RECORD["verdict"]["timing"]["median_ms"]
    assert printed("report", workspace)[0]["warnings"] == []


def test_a_solution_replays(workspace):
    [replayed] = printed("replay", workspace)
    assert (replayed["status"], replayed["backend"], replayed["regression"]) == ("verified", "cpp", "")


def test_options_keep_their_defaults_and_the_settings_file_still_counts(workspace):
    before = set(workspace.glob("runs/*/settings.json"))
    [line] = printed("submit", workspace)
    [new] = set(workspace.glob("runs/*/settings.json")) - before
    old = next(workspace.glob("runs/*-scale-*/settings.json"))
    assert holds(json.loads(new.read_text())["options"], json.loads(old.read_text())["options"])
    assert line["overrides"] == {"batch_size": 4}


def test_an_interrupted_run_resumes_without_asking_again(local_workspace):
    (local_workspace / "reply.md").unlink()
    run = next(local_workspace.glob("runs/*-shift-*"))
    [line] = printed("run", local_workspace, "run", "--resume", run.name)
    assert (line["problem"], line["status"]) == ("shift", "verified")
    assert list(local_workspace.glob("solutions/shift/*/*/record.json"))


def test_an_interrupted_suite_resumes_without_asking_again(local_workspace):
    (local_workspace / "reply.md").unlink()
    suite = next(local_workspace.glob("runs/*-suite-*.json"))
    *judged, last = printed("suite", local_workspace, "run", "--resume", suite.stem)
    assert ("second", "verified") in [(line.get("problem"), line.get("status")) for line in judged]
    assert holds(last["summary"], {"problems": 2, "errors": 0, "unfinished": 0})


def test_an_exported_file_runs_its_kernel(workspace, monkeypatch):
    # The file checks the CPU's vector instructions, but builds its kernel for the CPU that it finds.
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: RECORD["machine"]["architecture"])
    model, x = runpy.run_path(f"{workspace}/scale.py")["Model"](32).eval(), torch.randn(4, 32)
    with torch.no_grad(), warnings.catch_warnings():
        wanted, exported = model(x), runpy.run_path(f"{workspace}/fast.py")
        warnings.filterwarnings("error", "Running the original forward")
        torch.testing.assert_close(exported["patch"](model)(x), wanted)
