"""What the search asks for, from which parent, and when it stops."""

import shutil

import pytest
from scripted import ScriptedModel, ScriptedVenue, gpu, kernel, search, session_in, timing
from sources import Task

from agent.search import manual
from agent.search.budget import Budget
from agent.search.history import history
from agent.search.loop import Search
from agent.search.turns import next_moves
from agent.store.runs import Run, fastest
from evaluator import UsageError
from evaluator.facts import Cost

NOTHING = "I would rather not."


def submit(workspace, *replies, **options):
    return manual.submit(session_in(workspace, **options), list(replies), lambda *_: None).attempts[0]


def moves_of(run):
    """Each reply's kind of move, and its parent's number in the run."""
    numbers = {attempt.id: attempt.number for attempt in run.attempts}
    return [(a.origin.approach.split(":")[0], numbers.get(a.origin.parent)) for a in run.attempts if a.turn]


@pytest.mark.parametrize("runs_are_kept", [True, False])
def test_a_new_run_starts_from_the_stored_best(tmp_path, runs_are_kept):
    submit(tmp_path, kernel(5, "the fuser's"), author="fuser")
    submit(tmp_path, kernel(2, "the best"), author="earlier")
    if not runs_are_kept:
        shutil.rmtree(tmp_path / "runs")
    for count in (1, 2):  # the venue would refuse to run the fuser
        run, (prompt,), _ = search(tmp_path, NOTHING, fuser=runs_are_kept)
        assert "# the best" in prompt and "to refine" in prompt and "# the fuser's" not in prompt
        assert (fastest(run.attempts).time_ms, fastest(run.attempts).origin.author) == (2, "earlier")
        times = [attempt.time_ms for attempt in history(session_in(tmp_path))]
        assert times == ([5, 2] if runs_are_kept else [2]) + [None] * count


def test_a_stored_kernel_that_fails_today_is_not_refined(tmp_path, monkeypatch):
    submit(tmp_path, kernel(2))
    venue, evaluate = ScriptedVenue(), ScriptedVenue().evaluate
    monkeypatch.setattr(venue, "evaluate", lambda problem, _, settings: evaluate(problem, kernel(None), settings))
    run, _, _ = search(tmp_path, NOTHING, venue=venue)
    assert run.attempts[-1].origin.approach == "repair: fault"


def test_fresh_ignores_what_is_stored(tmp_path):
    submit(tmp_path, kernel(2, "the best"))
    run, (prompt,), _ = search(tmp_path, NOTHING, fresh=True)
    assert len(run.attempts) == 1 and "the best" not in prompt.split("# The problem")[1]


def test_the_loop_and_a_coding_agent_share_one_history(tmp_path):
    search(tmp_path, f"Idea: split K\n```python\n{kernel(4)}```")
    submit(tmp_path, "# Idea: wider loads\n" + kernel(None), author="agent")
    by_hand = manual.next_prompt(session_in(tmp_path))
    assert search(tmp_path, NOTHING)[1] == [by_hand]
    assert '1. script (explore: fuse), "split K": verified, 4 ms, 2.50x eager' in by_hand
    assert '2. agent (refine: bottleneck), from 1, "wider loads": incorrect' in by_hand


def test_hidden_values_do_not_come_back_from_an_earlier_run(tmp_path):
    submit(tmp_path, kernel(None))
    assert "0.1234" in manual.next_prompt(session_in(tmp_path))
    assert "0.1234" not in search(tmp_path, NOTHING, hide_values=True)[1][0]


@pytest.mark.parametrize(("ms", "is_shown"), [(5, True), (40, False)])
def test_a_losing_fuser_kernel_is_shown_only_as_its_result(tmp_path, ms, is_shown):
    submit(tmp_path, kernel(ms, "generated"), author="fuser")
    _, (prompt,), _ = search(tmp_path, NOTHING)
    assert f"verified, {ms} ms" in prompt and ("# generated" in prompt) == ("to refine" in prompt) == is_shown


@pytest.mark.parametrize(
    ("described", "stops"),
    [
        ({"memory_floor_ms": 4.6}, True),
        ({"memory_floor_ms": 4.5}, False),
        ({"memory_floor_ms": 1, "compute_floor_ms": 5}, False),
        ({"memory_floor_ms": 4.6, "cost": Cost(read_bytes=900, weight_bytes=800, output_bytes=100)}, False),
    ],
    ids=["near", "not near", "arithmetic is no bound", "weights are no bound"],
)
def test_only_a_true_bound_stops_it(tmp_path, described, stops):
    _, prompts, reason = search(tmp_path, kernel(5), NOTHING, venue=ScriptedVenue(**described))
    assert ("floor" in reason, len(prompts)) == ((True, 1) if stops else (False, 2))


def kernels(count=1, **fields):
    return [{"name": f"k{number}", "ms": 5 / count, "own": True} | fields for number in range(count)]


@pytest.mark.parametrize(
    ("measured", "compute_floor_ms", "expected"),
    [
        ({}, 0, ["bottleneck", "memory"]),
        ({}, 1, ["bottleneck", "tiles"]),
        ({"timing": timing(5, launch_ms=5)}, 0, ["launches", "bottleneck"]),
        ({"kernels": kernels(registers=255, stack_bytes=400)}, 1, ["spills", "bottleneck"]),
        ({"kernels": kernels(registers=255, stack_bytes=32)}, 1, ["bottleneck", "tiles"]),
        ({"kernels": kernels(own=False), "own_kernel_share": 0.1}, 1, ["absorb", "bottleneck"]),
        ({"kernels": kernels(4)}, 0, ["memory", "bottleneck"]),
    ],
)
def test_the_direction_comes_from_the_measurements(tmp_path, measured, compute_floor_ms, expected):
    venue = ScriptedVenue(compute_floor_ms=compute_floor_ms)
    run, prompts, _ = search(tmp_path, kernel(5, **measured), NOTHING, NOTHING, venue=venue)
    assert [attempt.origin.approach for attempt in run.attempts[1:]] == [f"refine: {each}" for each in expected]
    assert all("Make that attempt faster" in prompt for prompt in prompts[1:])


def test_a_slower_design_gets_its_tries_and_can_overtake(tmp_path):
    run, prompts, _ = search(tmp_path, *map(kernel, (4, 4.5, 6, 4.6, 3, 2)))
    assert moves_of(run) == [
        ("explore", None),
        ("refine", 1),
        ("explore", None),
        ("refine", 1),
        ("refine", 3),
        ("refine", 5),
    ]
    assert "It is not the fastest: attempt 1 takes 4 ms" in prompts[4]


@pytest.mark.parametrize(("ms", "failed_tries", "is_alive"), [(6, 1, True), (6, 2, False), (9, 0, False)])
def test_a_design_is_dropped_when_it_is_far_behind_or_does_not_gain(tmp_path, ms, failed_tries, is_alive):
    run, _, _ = search(tmp_path, *map(kernel, (4, 4.5, ms)))
    session, challenger = session_in(tmp_path), run.attempts[2]
    for _ in range(failed_tries):
        run.propose(4, challenger.origin.model_copy(update={"parent": challenger.id}), {"reply.md": NOTHING})
    session.settle(run)
    parents = [move.parent.id for move in next_moves(session, history(session), 3) if move.parent]
    assert (challenger.id in parents) == is_alive


def test_a_reply_may_edit_its_parent(tmp_path):
    edit = "<<<<<<< SEARCH\nMS = {}\n=======\nMS = 3\n>>>>>>> REPLACE\n"
    run, prompts, _ = search(tmp_path, kernel(5), edit.format(6), edit.format(5))
    assert "SEARCH" not in prompts[0] and "SEARCH" in prompts[1] and "The nearest is\nMS = 5" in prompts[2]
    assert run.attempts[2].read() == kernel(3) == session_in(tmp_path).stored()[0].source()
    shutil.rmtree(tmp_path / "runs")
    assert submit(tmp_path, edit.format(3).replace("=\nMS = 3", "=\nMS = 2")).time_ms == 2


@pytest.mark.parametrize("change", ["constants", "device"])
def test_a_winner_from_elsewhere_is_ported_once(tmp_path, change):
    problem = Task("return x.relu()", "torch.rand(rows, 8)", top="rows = 4").problem
    submit(tmp_path, kernel(2, "the winner"), problem=problem)
    here = {"problem": problem.with_overrides({"rows": 9})}
    if change == "device":
        here = {"problem": problem, "venue": ScriptedVenue(gpu("sm_80"))}
    run, (first, second), _ = search(tmp_path, NOTHING, NOTHING, **here)
    assert [kind for kind, _ in moves_of(run)] == ["port", "explore"]
    assert "# the winner" in first and "on GPU sm_90" in first and "# the winner" not in second
    assert ("-rows = 4\n+rows = 9" in first) == (change == "constants")


def test_a_kernel_that_falls_back_is_widened_even_at_the_floor(tmp_path):
    sizes = [{"values": {"rows": 4}, "own_kernels": True}, {"values": {"rows": 7}, "own_kernels": False}]
    run, prompts, _ = search(tmp_path, kernel(5, sizes=sizes), NOTHING, venue=ScriptedVenue(memory_floor_ms=5))
    assert moves_of(run)[1] == ("widen", 1) and "such as rows=7." in prompts[1]


@pytest.mark.parametrize(("ms", "is_kept"), [(5.01, True), (5.5, False)])
def test_the_winner_is_tidied_and_replaced_if_no_slower(tmp_path, ms, is_kept):
    run, prompts, _ = search(tmp_path, kernel(5), kernel(ms, "tidied"), turns=1, tidy=True)
    session = session_in(tmp_path, turns=1, tidy=True)
    assert moves_of(run)[1] == ("tidy", 1) and "Tidy that attempt" in prompts[1]
    assert ("tidied" in session.stored()[0].source()) == is_kept
    assert ("# tidied" in manual.next_prompt(session)) == is_kept
    Search(session, resumed := Run.open(run.folder), ScriptedModel([]), Budget(session.options)).carry_out()
    assert len(resumed.attempts) == 2


def test_there_must_be_something_to_tidy(tmp_path):
    with pytest.raises(UsageError, match="no verified kernel to tidy"):
        manual.next_prompt(session_in(tmp_path, tidy=True))


def test_the_feedback_has_what_the_verdict_carries(tmp_path):
    trial = {"name": "large inputs", "error": 1, "error_limit": 4, "largest_error": 4, "largest_error_limit": 5}
    measured = {
        "timing": timing(5, launch_ms=5, peak_memory_bytes=3 * 2**20),
        "baselines": {"eager": timing(10, peak_memory_bytes=2**20)},
        "trials": [trial, trial | {"name": "small inputs", "largest_error": 1}],
        "tuned": {"BLOCK": 64},
        "tuning": [{"values": {"BLOCK": 64}, "ms": 5}, {"values": {"BLOCK": 512}, "error": "out of\nshared memory"}],
    }
    _, (_, prompt), _ = search(tmp_path, kernel(5, **measured), NOTHING)
    for part in (
        "80% of the tolerance, in the trial with large inputs",
        "launch-bound: the host needs 5 ms",
        "3.0 MiB for it, 1.0 MiB for eager",
        "- {'BLOCK': 64}: 5 ms\n- {'BLOCK': 512}: out of shared memory",
    ):
        assert part in prompt


@pytest.mark.parametrize(
    ("machine", "backend", "said", "shown", "left_out"),
    [
        (gpu(), None, "or mix them: Triton, CUDA C++, Gluon.", ["TensorDescriptor", "mma_sync"], []),
        (gpu("sm_86", nvcc=None), None, "or mix them: Triton, Gluon.", ["tl.dot(a"], ["TensorDescriptor", "nvcc"]),
        (gpu(triton="3.4.0"), "triton", "in Triton, and in no other", ["tl.dot(a"], ["TensorDescriptor", "mma_sync"]),
        (gpu("sm_75"), None, "or mix them: CUDA C++, ", ["mma_sync", "64 KiB"], ["tl.dot(", "wgmma"]),
    ],
)
def test_languages_and_tensor_core_examples_fit_the_machine(tmp_path, machine, backend, said, shown, left_out):
    venue = ScriptedVenue(machine, cost=Cost(product_flops=10**9))
    prompt = manual.next_prompt(session_in(tmp_path, venue, backend=backend))
    assert said in prompt and [part for part in shown + left_out if part in prompt] == shown


LAYERS = "self.up = nn.Linear(8, 8)\nself.down = nn.Linear(8, 8)\nself.norm = nn.RMSNorm(8)"
MLP = Task("h = F.gelu(self.up(self.norm(x)))\nreturn x + self.down(h)", "torch.rand(4, 8)", LAYERS).problem
ALIKE = "y = torch.ops.aten.addmm.default(x, F.layer_norm(x, [8]), x).relu()\nreturn y.view(4, 8) @ x"


@pytest.mark.parametrize(
    ("forward", "stored", "ms", "is_shown"),
    [
        (ALIKE, {}, 2, True),
        ("return F.gelu(self.norm(x)) + x", {}, 2, False),
        (ALIKE, {"venue": ScriptedVenue(dtype="float32")}, 2, False),
        (ALIKE, {"venue": ScriptedVenue(gpu("sm_80"), "bfloat16")}, 2, False),
        (ALIKE, {"author": "fuser"}, 2, False),
        (ALIKE, {}, 20, False),
    ],
    ids=["same graph in other words", "same words, other graph", "type", "architecture", "generated", "slow"],
)
def test_a_similar_solution_is_chosen_by_graph_type_and_architecture(tmp_path, forward, stored, ms, is_shown):
    other = Task(forward, "torch.rand(4, 8)", LAYERS).problem.model_copy(update={"name": "other"})
    submit(tmp_path, kernel(ms, "a relative"), **{"problem": other, "venue": ScriptedVenue(dtype="float16")} | stored)
    prompt = manual.next_prompt(session_in(tmp_path, ScriptedVenue(dtype="bfloat16"), MLP))
    assert ("# a relative" in prompt) == is_shown


def test_the_compilers_warnings_come_from_where_the_kernel_was_built(tmp_path):
    """With a cluster, this machine need not have a compiler."""

    class Warns(ScriptedVenue):
        def performance_warnings(self, problem, source, settings):
            return ["ptxas info : Potential Performance Loss: said on the node"]

    _, prompts, _ = search(tmp_path, kernel(5), NOTHING, venue=Warns())
    assert "The compiler warns: said on the node" in prompts[-1]
