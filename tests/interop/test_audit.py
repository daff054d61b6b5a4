"""`audit`, on small problems in KernelBench's layout."""

import json
import logging
import signal

import pytest
from commands import QUICK, fusewright, lines, start
from sources import Task

from agent.interop.audit.eval_results import claims_in
from agent.interop.audit.findings import Claim
from agent.interop.audit.folders import Problems, samples_in
from evaluator import UsageError

FIRST, SECOND = "self.first = nn.Linear(64, 64)\n", "self.second = nn.Linear(64, 32)\n"
TASK = Task("return self.second(self.first(x.relu()))", "torch.rand(rows, 64)", FIRST + SECOND, top="rows = 16")
ROUNDED = "(x.relu().view(torch.int32) + 4096 & -8192).view(torch.float32)"  # to TF32's ten bits


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def kernel(problem, sample=0, level=1):
    return f"run/level_{level}_problem_{problem}_sample_{sample}_kernel.py"


def test_an_audit_shows_where_protocols_and_claims_differ(tmp_path):
    claims = json.dumps({"1": [{"sample_id": n, "correctness": n < 2, "runtime": 0.5} for n in (0, 1, 10)]})
    write(
        tmp_path,
        {
            "kb/KernelBench/level1/1_Layers.py": TASK.problem.text,
            "kb/KernelBench/level1/3_Broken.py": "import not_there\n",
            kernel(1, 0): TASK.candidate(layers=SECOND + FIRST).replace("\n", "\r\n").encode("utf-16"),
            kernel(1, 1): TASK.candidate("return self.second(self.first(x))"),
            kernel(1, 2): TASK.candidate(f"return self.second(self.first({ROUNDED}))"),
            kernel(1, 3): TASK.candidate("return x +* 2"),
            kernel(1, 4): TASK.candidate(top="import triton"),
            kernel(1, 10): "",
            kernel(3): TASK.candidate(),
            kernel(5): TASK.candidate(),
            "run/notes.txt": "",
            "run/generation_config.yaml": "",
            "run/eval_results.json": claims,
        },
    )
    done = fusewright("audit", "run", "kb", *QUICK, "--json", cwd=tmp_path)
    *results, last = lines(done)
    judged, summary = [line for line in results if "status" in line], last["summary"]
    assert [(line["status"], line["strictest_precision"], line["claim_differs"]) for line in judged] == [
        ("verified", "fp32", False),
        ("incorrect", None, True),
        ("incorrect", "tf32", False),
        ("compile_error", None, False),
        ("no_code", None, False),
    ]
    assert [(line["kernelbench"]["status"], line["protocols_differ"]) for line in judged[:2]] == [
        ("incorrect", True),
        ("verified", True),
    ]
    gpu, broken, missing = (line["skipped"] for line in results if "status" not in line)
    assert "for a GPU" in gpu and "not_there" in broken and "no problem 5 of level 1" in missing
    assert done.returncode == 3 and "ignored: notes.txt." in done.stderr
    assert [summary[key] for key in ("samples", "skipped", "verified", "only_ours", "claims_differ")] == [8, 3, 1, 1, 1]

    assert (tmp_path / "run/eval_results.json").read_text() == claims
    written = json.loads((tmp_path / summary["files"][0]).read_text())
    assert list(written) == ["1"]
    assert [(e["sample_id"], e["compiled"], e["correctness"], e["runtime"]) for e in written["1"]] == [
        (0, True, True, judged[0]["time_ms"]),
        *((number, number < 3, False, -1) for number in (1, 2, 3, 10)),
    ]
    (report,) = lines(fusewright("report", "-o", "page.html", "--device", "cpu", "--json", cwd=tmp_path))
    assert report["warnings"] == []  # the audit's folder is not taken for a damaged run


def test_an_interrupted_audit_resumes_and_judges_only_what_is_new_or_changed(tmp_path):
    problems = {f"kb/level1/{number}_Layers.py": TASK.problem.text for number in (1, 3)}
    claims = json.dumps({"1": [{"sample_id": 0, "correctness": True}]})
    samples = {kernel(1): "", kernel(1, 1): "", kernel(3): TASK.candidate("while True: pass")}
    write(tmp_path, problems | samples | {"run/eval_results.json": claims})
    arguments = ["audit", "run", "kb", "-o", "run/eval_results.json", "--set", "rows=4", *QUICK, "--json"]
    with start(*arguments, cwd=tmp_path) as process:
        assert json.loads(process.stdout.readline())["status"] == "no_code"
        [name] = [path.name for path in tmp_path.glob("runs/*")]
        process.send_signal(signal.SIGKILL)

    write(tmp_path, {kernel(1, 1): "No code here.", kernel(3): ""})
    assert "keeps its --precision" in fusewright("audit", "--resume", name, "--precision", "bf16", cwd=tmp_path).stderr
    *judged, last = lines(fusewright("audit", "--resume", name, "--workspace", tmp_path, "--json", cwd=tmp_path / "kb"))
    assert [(line["problem_id"], line["sample_id"], line["overrides"]) for line in judged] == [
        (1, 1, {"rows": 4}),
        (3, 0, {"rows": 4}),
    ]
    assert [last["summary"][key] for key in ("samples", "skipped", "claims", "claims_differ")] == [3, 0, 1, 1]
    assert [len(entries) for entries in json.loads((tmp_path / "run/eval_results.json").read_text()).values()] == [2, 1]


def test_each_level_gets_a_file_of_its_own(tmp_path):
    problems = {f"kb/level{level}/1_Same.py": TASK.problem.text for level in (1, 2)}
    write(tmp_path, problems | {kernel(1): "", kernel(1, level=2): "\x1b[5m", "run/eval_results.json": "{}"})
    done = fusewright("audit", "run", "kb", "-o", "out/ours.json", "--jobs", 2, "--set", "rows=4", *QUICK, cwd=tmp_path)
    assert done.returncode == 1 and "level 2, problem 1, sample 0 (1_Same, rows=4): no_code" in done.stdout
    assert "which of the folder's levels" in done.stderr
    for level in (1, 2):
        (entry,) = json.loads((tmp_path / f"out/level{level}/ours.json").read_text())["1"]
        assert entry["metadata"]["fusewright"]["level"] == level


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent", "kb"], "Can't read the folder absent"),
        ([".", "kb"], "Did you mean run?"),
        (["run", "kb/level2"], "no problem of level 1"),
        (["run", "run"], "no problem of level 1"),
        (["run", "kb", "-o", "kb"], "not a plain file"),
        (["run", "kb", "-o", "kb/level1/1_A.py/out.json"], "Can't write"),
        (["run", "kb", "--protocol", "strict"], "both protocols"),
        (["--resume", "absent"], "no audit 'absent'"),
    ],
)
def test_bad_input_gets_one_message(arguments, message, tmp_path):
    write(tmp_path, {kernel(1): "", "kb/level1/1_A.py": "", "kb/level2/1_B.py": ""})
    done = fusewright("audit", *arguments, cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1) and message in done.stderr


def test_problems_are_found_by_level_and_number(tmp_path):
    names = ["KernelBench/level1/1_A.py", "KernelBench/level1/11_B.py", "KernelBench/level2/1_C.py", "mine/1_D.py"]
    write(tmp_path, dict.fromkeys([*names, "mine/3_E.py", "mine/3_E copy.py"], ""))
    places = ["", "KernelBench", "KernelBench/level1", "mine"]
    assert [Problems(tmp_path / place, {1}).find(1, 1).name for place in places] == ["1_A.py"] * 3 + ["1_D.py"]
    with pytest.raises(UsageError, match="no problem 1 of level 2"):
        Problems(tmp_path / "KernelBench/level1", {1, 2}).find(2, 1)
    with pytest.raises(UsageError, match="does not say which"):
        Problems(tmp_path / "mine", {1, 2})
    with pytest.raises(UsageError, match="could be 3_E copy"):
        Problems(tmp_path / "mine", {1}).find(1, 3)


@pytest.mark.parametrize(
    ("text", "claim", "warning"),
    [
        ('{"1": {"sample_id": 0, "correctness": true, "runtime": 2}}'.encode("utf-16"), Claim(True, 2), ""),
        ('{"1": [{"correctness": false, "runtime": -1.0}]}', Claim(False, None), ""),
        ('{"1": [{"correctness": true, "runtime": NaN}], "3": [{"correctness": true}]}', Claim(True, None), "no kernel"),
        ('{"1": [{"sample_id": 0}]}', None, "1.0.correctness"),
        ('{"1": [{"sample_', None, "not valid JSON"),
        ("[]", None, "not in KernelBench's layout"),
    ],
)  # fmt: skip
def test_claims_are_read_as_they_come(text, claim, warning, tmp_path, caplog):
    write(tmp_path, {kernel(1): "", "run/eval_results.json": text})
    samples, _ = samples_in(tmp_path / "run")
    with caplog.at_level(logging.WARNING):
        assert claims_in(tmp_path / "run", samples).get(samples[0]) == claim
    assert warning in caplog.text and bool(warning) == bool(caplog.text)
