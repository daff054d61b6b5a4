"""The commands as a user runs them."""

import csv
import io
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from commands import QUICK, fusewright, lines
from markdown_it import MarkdownIt
from sources import Task

from agent.cli import flags
from agent.options import Options, load_options
from agent.report.console import say_table
from agent.search import manual
from agent.search.session import Session
from agent.search.sizing import fit_to_cpu
from agent.store import catalogue
from agent.store.leaderboard import Leaderboard
from agent.store.solutions import Solutions
from evaluator import Evaluator, Problem, ProblemError, Settings

TASK = Task("return torch.relu(x) * 2", "torch.rand(size, 33)", top="size = 8")


def napping(seconds):
    return TASK.candidate(f"time.sleep({seconds})\nreturn x.clamp_min(0) * 2", top="import time")


def submit(evaluator, workspace, source, author="tester"):
    options = load_options({"workspace": workspace, "device": "cpu", "baselines": "eager", "author": author})
    return manual.submit(Session(evaluator, TASK.problem, options), [source], lambda *_: None).attempts[0]


def stored(workspace):
    return Leaderboard(workspace).entries("task")


def copy_of_bundled(workspace):
    bundled = Leaderboard(workspace).entries("softmax")[0]
    return bundled, Path(shutil.copytree(bundled.folder, workspace.joinpath("solutions", *bundled.folder.parts[-3:])))


def test_the_main_job_without_a_key_or_a_gpu(tmp_path):
    done = fusewright("run", "conv2d_relu_hardswish", "--device", "cpu", "--json", cwd=tmp_path)
    (result,) = lines(done)
    assert done.returncode == 0 and "batch_size is reduced from 128" in done.stderr
    assert (result["status"], result["author"], result["backend"]) == ("verified", "fuser", "cpp")
    assert (
        result["overrides"]["batch_size"] < 128
        and set(result["speedups"]) == {"eager", "compile"}
        and result["own_kernel_share"] > 0
    )

    rows = lines(fusewright("leaderboard", "--json", cwd=tmp_path))
    assert result["stored"] in [row["path"] for row in rows] and any("NVIDIA" in row["device"] for row in rows)
    assert "class ModelNew" in fusewright("show", "conv2d_relu_hardswish", "--device", "cpu", cwd=tmp_path).stdout
    assert "#1 (fuser" in fusewright("show", result["attempt"].split("/")[0], cwd=tmp_path).stdout
    replay = fusewright("replay", "conv2d_relu_hardswish", *QUICK, "--max-loss", 1, cwd=tmp_path)
    assert replay.returncode == 0 and "holds" in replay.stdout and "skipped, it needs a GPU" in replay.stdout


def test_eval_judges_in_order_and_stores_nothing(tmp_path):
    (tmp_path / "my problem.py").write_text(TASK.problem.text)
    (tmp_path / "right.md").write_bytes(f"Here:\n```python\n{napping(0)}```\n".replace("\n", "\r\n").encode("utf-16"))
    (tmp_path / "wrong.py").write_text(TASK.candidate("return x * 2"))
    (tmp_path / "prose.txt").write_text("I am not sure.")
    (tmp_path / "huge.txt").write_bytes(b"x" * 9 * 2**20)
    files = ["right.md", "prose.txt", "wrong.py", "huge.txt"]
    done = fusewright("eval", "my problem.py", *files, *QUICK, "--set", "size=5", "--json", cwd=tmp_path)
    results = lines(done)
    assert [result["status"] for result in results] == ["verified", "no_code", "incorrect", "rejected"]
    assert done.returncode == 1
    assert results[0]["overrides"] == {"size": 5} and results[0]["path"] == "right.md" and results[2]["time_ms"] is None
    assert len(list(tmp_path.iterdir())) == 5


@pytest.mark.parametrize(
    ("arguments", "settings", "code", "message"),
    [
        (["run", "sofmax"], "", 2, "Did you mean 'softmax'?"),
        (["run", "absent.py"], "", 2, "no file or folder"),
        (["run", "softmax", "--set", "batchsize=1"], "", 2, "Did you mean batch_size?"),
        (["run", "softmax", "--set", "batch_size"], "", 2, "NAME=VALUE"),
        (["run", "softmax", "--precision", "fp8"], "", 2, "--precision 'fp8'"),
        (["run", "softmax", "--no-fuser"], "", 2, "--model or --command"),
        (["run", "softmax", "--model", "m", "--command", "cat"], "", 2, "not both"),
        (["run", "--resume", "nothing"], "", 2, "no run 'nothing'"),
        (["eval", "softmax", "absent.txt"], "", 2, "Can't read absent.txt"),
        (["run", "softmax"], "precison = 'tf32'", 2, "Did you mean 'precision'?"),
        (["leaderboard"], "turns = 'many'", 2, "fusewright.toml: turns"),
        (["run", "softmax"], "turns = ", 2, "not valid TOML"),
        (["run", "softmax", "--device", "cuda:63"], "", 3, "--device cpu"),
    ],
)
def test_bad_input_gets_one_message(arguments, settings, code, message, tmp_path):
    (tmp_path / "fusewright.toml").write_text(settings)
    done = fusewright(*arguments, cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (code, "", 1) and message in done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["fusewright.toml"]


def test_without_a_compiler(tmp_path):
    done = fusewright("run", "softmax", *QUICK, cwd=tmp_path, CXX="absent")
    assert done.returncode == 3 and "Install g++" in done.stderr
    checks = {
        check["check"]: check
        for check in lines(fusewright("doctor", "--device", "cpu", "--json", cwd=tmp_path, CXX="absent"))
    }
    assert checks["torch"]["ok"] and not checks["c++"]["ok"]


def test_the_command_line_overrides_the_settings_file(tmp_path):
    (tmp_path / "fusewright.toml").write_bytes(
        "turns = 9\r\nmax-cost = 2\r\nmodel = 'm'\r\n[set]\r\na = 1\r\nb = 2\r\n".encode("utf-8-sig")
    )
    options = load_options({"workspace": tmp_path, "turns": "2", "set": ["b=(3, 4)"], "command": "cat"})
    assert (options.turns, options.max_cost, options.model, options.overrides) == (2, 2, None, {"a": 1, "b": (3, 4)})


def test_the_help_names_the_real_defaults():
    described = {
        name: text
        for group in (flags.JUDGING, flags.SEARCH, flags.MODEL, flags.GATE)
        for name, (_, text) in group.items()
    }
    for name in described.keys() - {"workspace"}:
        if "Default: " in described[name]:
            assert (
                getattr(load_options({name: described[name].split("Default: ")[1][:-1]}), name)
                == Options.model_fields[name].default
            )


@pytest.mark.parametrize("arguments", [["--help"], ["leaderboard"]])
def test_quick_commands_import_nothing_slow(arguments, tmp_path):
    imported = fusewright(*arguments, cwd=tmp_path, PYTHONPROFILEIMPORTTIME="1").stderr
    assert "agent.cli.app" in imported and not any(
        f" {name}\n" in imported for name in ("torch", "evaluator.verdict", "openai", "rich")
    )


def test_a_new_best_must_be_clearly_faster(evaluator, tmp_path):
    assert submit(evaluator, tmp_path, napping(0.02)).settled.stored
    assert "not faster" in submit(evaluator, tmp_path, napping(0.04)).settled.remark
    assert "already stored" in submit(evaluator, tmp_path, napping(0.02)).settled.remark
    assert submit(evaluator, tmp_path, napping(0)).settled.stored
    (entry,) = stored(tmp_path)
    assert (entry.folder / "kernel.py").read_text() == napping(0)


def test_concurrent_runs_leave_one_whole_best(tmp_path):
    def work(seconds):
        with Evaluator() as own:
            return submit(own, tmp_path, napping(seconds))

    with ThreadPoolExecutor(2) as pool:
        assert all(attempt.time_ms for attempt in pool.map(work, [0.02, 0]))
    (entry,) = stored(tmp_path)
    assert (entry.folder / "kernel.py").read_text() == napping(0) and not list(tmp_path.rglob("*.tmp"))


def test_workspaces_merge_by_copying_and_text_stays_text(evaluator, tmp_path):
    submit(evaluator, tmp_path / "a", napping(0.02), author="=cmd|<b>\x1b[31m[red]")
    submit(evaluator, tmp_path / "b", napping(0))
    shutil.copytree(tmp_path / "a", tmp_path / "b", dirs_exist_ok=True)
    table, markdown, text = (
        fusewright("leaderboard", "task", "--format", style, cwd=tmp_path / "b").stdout
        for style in ("table", "markdown", "csv")
    )
    assert [(row["rank"], row["author"][:5]) for row in csv.DictReader(io.StringIO(text))] == [
        ("1", "teste"),
        ("2", "'=cmd"),
    ]
    assert "\x1b" not in table and "[red]" in table and "slower than eager" in table and r"\|\<b\>" in markdown


def test_a_models_text_cannot_steer_the_terminal(evaluator, tmp_path):
    text = "\x1b]0;title\x07 \x9b2J \u202e\u2028\u200b [bold]é"
    attempt = submit(evaluator, tmp_path, TASK.candidate(f"raise ValueError({text!r})"), author=text)
    for style in ([], ["--json"]):
        shown = fusewright("show", attempt.id.split("/")[0], *style, cwd=tmp_path).stdout
        assert shown.replace("\n", "").isprintable() and shown.count("[bold]") >= 2


@pytest.mark.parametrize(
    ("cell", "written"),
    [
        ("=1+1", "'=1+1"),
        ("\n@SUM(A1)", "'@SUM(A1)"),
        ("\t -2+3", "'-2+3"),
        ('a;=1; "+2', "a;'=1;' \"+2"),
        ("gpt-5, a=b", "gpt-5, a=b"),
    ],
)
def test_a_csv_cell_is_never_a_formula(cell, written, capsys):
    say_table(["author"], [[cell]], "csv")
    assert list(csv.reader(io.StringIO(capsys.readouterr().out))) == [["author"], [written]]


def test_a_markdown_cell_is_only_text(capsys):
    cells = [r"a|b\|c", "<img src=x> &lt;", "![a](b) [c]", "*a* _b_ `c` ~~d~~", "$x$ :tada: ftp://a www.a", "conv_relu"]
    say_table(["author"], [[cell] for cell in cells], "markdown")
    written = capsys.readouterr().out
    parts = [part for token in MarkdownIt("js-default").parse(written) for part in token.children or []]
    assert [(part.type, part.content) for part in parts] == [("text", cell) for cell in ("author", *cells)]
    assert r"\$x\$ \:tada: ftp\://a www\.a" in written and "conv_relu" in written


def test_replay_is_a_gate(evaluator, tmp_path):
    submit(evaluator, tmp_path, napping(0.005))
    path = stored(tmp_path)[0].folder / "record.json"
    record = json.loads(path.read_text())
    record["verdict"]["baselines"]["eager"]["median_ms"] *= 1000  # as if it had once been far better
    record["machine"]["versions"]["torch"] = "2.0.0"
    path.write_text(json.dumps(record))
    done = fusewright("replay", "task", "--update", cwd=tmp_path)
    assert done.returncode == 1 and "REGRESSED: its speed-up over eager fell" in done.stdout
    assert f"torch: 2.0.0 -> {torch.__version__}" in done.stdout
    assert json.loads(path.read_text())["machine"]["versions"]["torch"] == torch.__version__


def test_replay_fails_a_kernel_that_is_no_longer_correct(evaluator, tmp_path):
    submit(
        evaluator,
        tmp_path,
        TASK.candidate("return x.relu() * (2 + ('MKL_NUM_THREADS' in os.environ))", top="import os"),
    )
    done = fusewright("replay", "task", "--json", cwd=tmp_path, MKL_NUM_THREADS="1")
    assert done.returncode == 1 and lines(done)[0]["status"] == "incorrect"


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("record.json", lambda text: text[:100], "is damaged"),
        ("kernel.py", lambda text: text + "# edited\n", "has changed"),
    ],
)
def test_damage_is_reported_and_nothing_is_lost(file, damage, message, evaluator, tmp_path):
    submit(evaluator, tmp_path, napping(0))
    path = stored(tmp_path)[0].folder / file
    path.write_text(damaged := damage(path.read_text()))
    assert fusewright("leaderboard", cwd=tmp_path).returncode == 0
    done = fusewright("replay", "task", cwd=tmp_path)
    assert done.returncode == 2 and done.stderr.count(message) == 1 and path.read_text() == damaged


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [('"median_ms"', '"median"', "is damaged"), ('"format_version": 1', '"format_version": 99', "newer fusewright")],
)
def test_a_record_that_cannot_be_used_is_named_and_left_out(old, new, message, tmp_path):
    record = copy_of_bundled(tmp_path)[1] / "record.json"
    record.write_text(record.read_text().replace(old, new))
    done = fusewright("leaderboard", "--json", cwd=tmp_path)
    assert done.returncode == 0 and done.stderr.count(message) == 1
    assert lines(done) and not any(row["path"].startswith("solutions/") for row in lines(done))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_a_record_is_listed_however_an_editor_saved_it(encoding, tmp_path):
    bundled, copy = copy_of_bundled(tmp_path)
    (copy / "record.json").write_text((copy / "record.json").read_text(), encoding=encoding, newline="\r\n")
    assert bundled.line | {"path": str(copy / "kernel.py")} in [
        e.line for e in Leaderboard(tmp_path).entries("softmax")
    ]


def test_the_nearest_solutions_come_first(tmp_path):
    def likeness(text):
        return ("ConvTranspose2d" in text) + ("hardtanh" in text.lower())

    nearest = [s.record for s in Solutions(tmp_path).nearest("cuda", likeness, at_least=1)]
    assert [(record.contest.problem, record.verdict.backend) for record in nearest] == [
        ("convtranspose2d_maxpool_hardtanh_mean_tanh", "cuda"),
        ("convtranspose2d_add_min_gelu_multiply", "cuda"),
    ]


def test_a_batch_that_cannot_shrink_suggests_set(evaluator):
    task = Task("return x.view(64, -1, 4096).relu()", "torch.rand(batch_size, 4096 * 4097)", top="batch_size = 64")
    with pytest.raises(ProblemError, match="--set"):
        fit_to_cpu(evaluator, task.problem, Settings(device="cpu"))


# Integer inputs, attention, running statistics and a long sum. benchmarks/self_check.py tries them all.
@pytest.mark.parametrize("name", ["cross_entropy", "attention_bias", "resnet_block", "gated_cumsum"])
def test_built_in_problem_verifies_against_itself(name, evaluator):
    from benchmarks.self_check import shrink

    settings = Settings(device="cpu", baselines=("eager",))
    problem = shrink(evaluator, Problem.load(catalogue.built_in()[name]), settings)
    verdict = evaluator.evaluate(problem, problem.source + "ModelNew = Model\n", settings)
    assert verdict.verified and len(verdict.trials) >= 6, verdict
