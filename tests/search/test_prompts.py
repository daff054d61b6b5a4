"""The prompt's content, and its worked examples."""

import json
import re
import runpy
import subprocess

import pytest
import torch
from pydantic_core import to_json
from sources import CPU, GPU, Task

from agent.options import load_options
from agent.search import manual
from agent.search.prompts import tokens_in
from agent.search.session import Session
from agent.store import bundled
from evaluator import Problem
from evaluator.judge import sampling, tools

EXAMPLES = bundled.PROMPTS / "examples"
TASK = Task("return self.norm(x).relu()", "torch.rand(4, 8, 5)", "self.norm = nn.GroupNorm(2, 8)")


def judge_example(evaluator, backend, settings):
    return evaluator.evaluate(
        Problem.load(EXAMPLES / "problem.py"), (EXAMPLES / f"{backend}_kernel.py").read_text(), settings
    )


def test_cpp_example_is_verified(evaluator):
    verdict = judge_example(evaluator, "cpp", CPU)
    assert verdict.verified and verdict.backend == "cpp" and verdict.own_kernel_share > 0, verdict.reason


def test_triton_example_is_verified(evaluator):
    verdict = judge_example(evaluator, "triton", GPU if torch.cuda.is_available() else CPU)  # else in the interpreter
    assert verdict.verified and verdict.backend == "triton", verdict.reason


@pytest.mark.gpu
def test_cuda_example_is_verified(evaluator):
    verdict = judge_example(evaluator, "cuda", GPU)
    assert verdict.verified and verdict.backend == "cuda" and verdict.kernels[0].registers, verdict


@pytest.mark.parametrize(("file", "target"), [("cuda_kernel.py", "90a"), ("tensor_cores/cuda_kernel.py", "75")])
def test_cuda_example_compiles(nvcc, tmp_path, file, target):
    (tmp_path / "k.cu").write_text(re.search(r'r"""(.*?)"""', (EXAMPLES / file).read_text(), re.DOTALL)[1])
    command = [nvcc, f"-gencode=arch=compute_{target},code=sm_{target}", "-c", "k.cu"]
    assert subprocess.run(command, cwd=tmp_path).returncode == 0


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["triton", "triton_tma", "cuda"])
def test_tensor_core_example_is_verified(evaluator, name):
    folder, settings = EXAMPLES / "tensor_cores", GPU.model_copy(update={"precision": "fp16"})
    verdict = evaluator.evaluate(
        Problem.load(folder / "problem.py"), (folder / f"{name}_kernel.py").read_text(), settings
    )
    assert verdict.verified and verdict.own_kernel_share > 0.5, verdict.reason


@pytest.mark.skipif(torch.cuda.is_available(), reason="it needs Triton's interpreter")
@pytest.mark.parametrize("name", ["triton", "triton_tma"])
def test_tensor_core_example_is_right_in_the_interpreter(name):
    problem, answer = (runpy.run_path(str(EXAMPLES / "tensor_cores" / f)) for f in ("problem.py", f"{name}_kernel.py"))
    reference, candidate = (make(*problem["get_init_inputs"]()) for make in (problem["Model"], answer["ModelNew"]))
    candidate.half().load_state_dict(reference.state_dict())
    (x,) = problem["get_inputs"]()
    with torch.no_grad():
        torch.testing.assert_close(candidate(x.half()).float(), reference(x), atol=5e-3, rtol=5e-3)


def session_in(evaluator, workspace, problem=TASK.problem, **given):
    return Session(
        evaluator, problem, load_options({"workspace": workspace, "device": "cpu", "baselines": "eager", **given})
    )


def test_a_prompt_has_the_problem_the_machine_and_the_feedback(evaluator, tmp_path):
    session = session_in(evaluator, tmp_path)
    first = manual.next_prompt(session)
    for part in (
        TASK.problem.text.strip(),
        "float32[4, 8, 5]",
        session.machine.name,
        "as accurate as fp32",
        "_version",
        "statistics on the way",
    ):
        assert part in first

    wrong = TASK.candidate("return self.norm(x)  # ``` {{ 7 * 7 }}")
    manual.submit(session, [wrong], lambda *_: None)
    second = manual.next_prompt(session)
    assert f"````python\n{wrong}````" in second and "Output 0 is wrong" in second
    assert second.startswith(first[: first.index("# Your task")])


def test_a_prompt_asks_for_the_range_and_names_the_baseline_in_use(evaluator, tmp_path):
    ranged = Task("return x.relu()", "torch.rand(rows, 8)", top='rows = 4\nAXES = {"rows": (1, 9)}')
    options = load_options({"workspace": tmp_path, "device": "cpu", "baselines": "eager"})
    prompt = manual.next_prompt(Session(evaluator, ranged.problem, options))
    assert "`rows` from 1 to 9." in prompt and "specialise for the shapes given" not in prompt
    assert "The time to beat is eager mode's." in prompt


def test_memcheck_passes_only_if_the_tool_attached():
    banner = "========= COMPUTE-SANITIZER\n"
    assert not tools.unchecked(f"{banner}Error: the candidate's own words\n========= ERROR SUMMARY: 0 errors")
    assert "Unable to" in tools.unchecked(f"{banner}========= Unable to find injection library\n")
    assert tools.unchecked("")


def test_a_recurring_failure_becomes_a_lesson(evaluator, tmp_path):
    session = session_in(evaluator, tmp_path)
    manual.submit(
        session, [TASK.candidate(f"return F.group_norm(x, 2).relu() * {one}") for one in ("1", "1.0")], lambda *_: None
    )
    assert "Don't copy or transform a weight in the constructor" in manual.next_prompt(session)


def test_a_small_budget_drops_the_example_but_not_the_problem(evaluator, tmp_path):
    prompt = manual.next_prompt(session_in(evaluator, tmp_path, prompt_tokens=1500))
    assert tokens_in(prompt) <= 1500 and "worked example" not in prompt and TASK.problem.text.strip() in prompt


def prompt_with(session, monkeypatch, **look):
    """The tools themselves need a GPU."""
    monkeypatch.setattr("agent.search.prompts.closer_look", lambda *_: json.loads(to_json(look)))
    return manual.next_prompt(session)


def test_samples_reach_the_prompt_in_the_order_of_the_code(evaluator, tmp_path, monkeypatch):
    columns = ["# Samples", "Instructions Executed", "stall_barrier", "stall_mio", "stall_mio (Not Issued)"]
    rows = [
        ["Function Name", "scale<1, 2>"],
        ["Line No", "Source", "Address", "Source", *columns, "L1 Wavefronts Shared Excessive", "L1 Wavefronts Shared"],
        [3, 'asm("bar.sync 1;");', "-", "-", 960, 8, 960, 0, 0, 0, 0],
        ["", "", "0x10", "  BAR.SYNC 0x1", 600, 4, 600, 0, 0, 0, 0],
        ["", "", "...", "...", *"-" * 7],
        ["", "", "0x60", "  BAR.SYNC 0x1", 360, 4, 360, 0, 0, 0, 0],
        [9, "tile[i][0] = x;", "-", "-", 40, 256, 0, 40, 40, 120, 160],
        *(["", "", f"0x{n}0", "@!P0 STS.64 [R2], R4", 10, 64, 0, 10, 10, 30, 40] for n in range(2, 6)),
    ]
    log = "\n".join(",".join(f'"{cell}"' for cell in row) for row in rows)
    session = session_in(evaluator, tmp_path)
    manual.submit(session, [TASK.candidate()], lambda *_: None)
    warning = "ptxas info : (C7512) Potential Performance Loss: wgmma.mma_async instructions are serialized"
    prompt = prompt_with(session, monkeypatch, stretches=sampling.stretches(log), warnings=[warning])
    assert "The compiler warns: wgmma.mma_async instructions are serialized\n" in prompt
    assert prompt.partition("`scale<1, 2>`:\n")[2].splitlines()[:3] == [
        '- 60.0% (barrier 100) in 1 BAR, run 4 times: `asm("bar.sync 1;");`',
        "- 4.0% (mio 100) in 4 instructions with 4 STS, run 64 times; its bank conflicts are 75% of the kernel's "
        "shared memory traffic: `tile[i][0] = x;`",
        '- 36.0% (barrier 100) in 1 BAR, run 4 times: `asm("bar.sync 1;");`',
    ]


def test_nsight_computes_counters_reach_the_prompt(evaluator, tmp_path, monkeypatch):
    log = (
        '==PROF== Connected\n"ID","Kernel Name","Metric Name","Metric Unit","Metric Value"\n'
        '"0","scale<1, 2>","gpu__dram_throughput.avg.pct_of_peak_sustained_elapsed","%","81.60"\n'
        '"0","scale<1, 2>","sm__warps_active.avg.pct_of_peak_sustained_active","%","n/a"\n'
        '"0","scale<1, 2>","smsp__warp_issue_stalled_barrier_per_warp_active.pct","%","41.2"\n'
    )
    session = session_in(evaluator, tmp_path)
    manual.submit(session, [TASK.candidate()], lambda *_: None)
    prompt = prompt_with(session, monkeypatch, counters=tools.counters(log))
    assert "- `scale<1, 2>`: DRAM 82, stall barrier 41\n  It is bound by DRAM" in prompt
    assert "Warps spend 41% of their cycles waiting at barriers" in prompt


@pytest.mark.parametrize("backend", ["cpp", "triton", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_backward_example_is_verified(evaluator, backend):
    folder, settings = EXAMPLES / "backward", GPU if backend != "cpp" and torch.cuda.is_available() else CPU
    problem = Problem.of_text((folder / "problem.py").read_text().replace("64, 1000", "18, 100").replace("1000", "100"))
    source = (folder / f"{backend}_kernel.py").read_text()
    verdict = evaluator.evaluate(problem, source, settings.model_copy(update={"backward": True}))
    assert verdict.verified and verdict.backend == backend, verdict.reason


def test_a_training_prompt_has_its_own_rules_example_and_recipes(evaluator, tmp_path):
    prompt = manual.next_prompt(session_in(evaluator, tmp_path, backward=True))
    for part in ("ctx.needs_input_grad", "class RmsNorm(", "needs two sums", "Gradients: input 0, `norm.weight`"):
        assert part in prompt
    assert "There is no dropout." in prompt and "no gradients" not in prompt


def test_the_vectorisers_report_reaches_the_prompt(evaluator, tmp_path):
    session = session_in(evaluator, tmp_path, Problem.load(EXAMPLES / "problem.py"))
    manual.submit(session, [(EXAMPLES / "cpp_kernel.py").read_text()], lambda *_: None)
    report = manual.next_prompt(session).partition("vectoriser says")[2]
    assert "y[i] *= scale;`: vectorized using" in report and "not vectorized (" in report
