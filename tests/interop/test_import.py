"""`import`: from a definition and its workloads to a problem."""

import json
from itertools import product

import pytest
import torch
from commands import fusewright, lines
from definitions import PAGED, SCALE, definition
from sources import CPU

from agent.interop.definitions.conversion import convert
from agent.interop.definitions.schema import Definition, Workload, read_definition, read_workloads
from evaluator import Problem, UsageError
from evaluator.source.axes import axes_of


def problem_of(described, *workloads):
    converted = convert(Definition.model_validate(described), [Workload.model_validate(w) for w in workloads])
    return Problem(name="imported", text=converted.text)


def loaded(problem, **sizes):
    names = {}
    exec(problem.with_overrides(sizes).source, names)
    return names


def workload(rows):
    return {
        "uuid": str(rows),
        "axes": {"rows": rows},
        "inputs": {"x": {"type": "random"}, "eps": {"type": "scalar", "value": 0.5}},
    }


def test_workloads_give_the_ranges_and_the_problem_verifies_against_itself(tmp_path, evaluator):
    traces = [{"definition": SCALE["name"], "workload": workload(rows)} for rows in (9, 2, 5)]
    traces.append({"definition": "another", "workload": workload(999)})
    (tmp_path / "d.json").write_text(json.dumps(SCALE, indent=2), encoding="utf-16")
    (tmp_path / "w.jsonl").write_text("\r\n\r\n".join(map(json.dumps, traces)), encoding="utf-8-sig")
    [line] = lines(fusewright("import", "d.json", "--workloads", "w.jsonl", "-o", "p.py", "--json", cwd=tmp_path))
    assert (line["axes"], line["notes"]) == ({"rows": [2, 9]}, [])
    problem, settings = Problem.load(tmp_path / "p.py"), CPU.model_copy(update={"precision": "native"})
    assert list(map(str, evaluator.describe(problem, settings).inputs)) == ["bfloat16[5, 16]", "float32[16]", "0.5"]
    verdict = evaluator.evaluate(problem, f"{problem.source}\nModelNew = Model\n", settings)
    assert verdict.verified, verdict.reason
    assert "would overwrite" in fusewright("import", "d.json", "-o", "d.json", cwd=tmp_path).stderr


def test_offsets_and_indices_are_valid_at_every_corner_of_the_ranges():
    problem = problem_of(PAGED)
    axes = axes_of(problem.source)
    assert set(axes) == {"batch_size", "total_q", "num_kv_indices", "num_pages"} and axes["num_pages"][0] == 3
    for corner in product(*axes.values()):
        q, cache, queries, keys, indices, last = loaded(problem, **dict(zip(axes, corner, strict=True)))["get_inputs"]()
        assert (queries[0], keys[0], queries[-1], keys[-1]) == (0, 0, len(q), len(indices))
        assert len(queries) == len(keys) == len(last) + 1 and queries.dtype == indices.dtype == torch.int32
        assert (keys.diff() >= queries.diff()).all() and (queries.diff() > 0).all()
        assert indices.min() >= 0 and indices.max() < len(cache) and last.min() >= 1 and last.max() <= 4


def test_derived_axes_a_custom_generator_and_clashing_names():
    reference = """from __future__ import annotations
import torch
import torch.nn.functional as F
def get_inputs(axes, device):
    return {"input": torch.ones(axes["F"], axes["half"], device=device), "lambda_": 3}
def run(lambda_, input):
    return F.relu(input) * lambda_
"""
    described = definition(
        "a \"\"\" name", {"F": None, "n": 8, "half": "n / 2"}, {"input": "float32 F half", "lambda_": "int32"},
        {"y": "float32 F 4"}, reference, custom_inputs_entrypoint="get_inputs", description='Ends """ early \\N\x00',
    )  # fmt: skip
    problem = problem_of(described)
    names = loaded(problem, F_=2)
    assert torch.equal(names["Model"]()(*names["get_inputs"]()), torch.full((2, 4), 3.0))
    assert list(axes_of(problem.source)) == ["F_"] and problem.summary.startswith('Ends """ early \\N')


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"inputs": {"x": {"dtype": "float4_e2m1", "shape": ["rows"]}}}, "`x` has the type float4_e2m1"),
        ({"inputs": {"codes": {"dtype": "int32", "shape": ["rows"]}}}, "integer input `codes`"),
        ({"reference": "def pick(x):\n    return x.multinomial(1)\ndef run(x):\n    return pick(x)"}, "sampling.*multinomial"),
        ({"constraints": ["rows < 0"]}, "no size was found that meets `rows < 0`"),
        ({"reference": "def walk(): pass"}, "does not define `run`"),
        ({"reference": "def run(:"}, "not valid Python"),
        ({"inputs": {"x": {"dtype": "float32", "shape": ["absent"]}}}, "axis `absent`, which is not defined"),
        ({"axes": {"rows": {"type": "expr", "expression": "width"}, "width": {"type": "expr", "expression": "rows"}}}, "depend on each other"),
        ({"axes": 3}, r"not a definition .*\(axes:"),
    ],
)  # fmt: skip
def test_what_is_unsupported_or_wrong_is_named(change, message, tmp_path):
    (tmp_path / "d.json").write_text(json.dumps(SCALE | change))
    with pytest.raises(UsageError, match=message):
        convert(read_definition(tmp_path / "d.json"), [])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no workload of scale_rows_h16"),
        ('{"definition": "other", "workload": {}}', "It has workloads of other"),
        ('{"axes": {}}', "no value for the axis `rows`"),
        ('{"axes": {"rows": 1}}\n{"axes": {"ro', "not valid JSON.*line 2"),
        ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_bad_workloads_are_named(text, message, tmp_path):
    (tmp_path / "w.jsonl").write_text(text)
    with pytest.raises(UsageError, match=message):
        read_workloads(tmp_path / "w.jsonl", Definition.model_validate(SCALE))
