"""The search in one process: a real evaluator, and a real client against a scripted server."""

import pytest
from model_server import BROKEN, KEY, RIGHT, TASK, WRONG, delta, files_with, refusal, says, stream, writes

from agent.llm.proposers.base import PromptTooLong, ServiceError
from agent.llm.proposers.command import CommandProposer
from agent.llm.proposers.endpoint import EndpointProposer
from agent.options import Options
from agent.search.budget import Budget
from agent.search.loop import Search
from agent.search.prompts import tokens_in
from agent.search.session import Session
from agent.store.runs import Run, runs_of

NOTHING = says("I would rather not.")


@pytest.fixture
def search(evaluator, server, tmp_path):
    """Returns the run as read back from its log, and why it stopped."""

    def search(*answers, resume=None, **changes):
        server.answers = list(answers)
        settings = {"device": "cpu", "baselines": ["eager"], "fuser": False, "width": 1, "near_floor": 0} | changes
        options = Options(workspace=tmp_path, model="m", base_url=server.url, **settings)
        proposer = CommandProposer(options.command, 60) if options.command else EndpointProposer(options)
        session = Session(evaluator, TASK.problem, options, resize=False)
        run = resume or session.start_run(lambda *_: None)
        reason = Search(session, run, proposer, Budget(options)).carry_out()
        return Run.open(run.folder), reason

    return search


def statuses(run):
    return [attempt.verdict.status for attempt in run.attempts]


@pytest.mark.parametrize(
    ("limits", "replies", "reason"),
    [
        ({"turns": 3}, 3, "3 turns are done"),
        ({"max_minutes": 1e-9}, 0, "minutes"),
        ({"max_tokens": 240}, 2, "240 tokens"),
        ({"max_cost": 0.25, "input_price": 1000}, 3, "cost limit"),
        ({"max_cost": 1}, 1, "--input-price"),
        ({"max_tokens": 100, "command": "echo no"}, 1, "100 tokens"),
    ],
)
def test_limits(search, limits, replies, reason):
    run, why = search(NOTHING, **{"turns": 9} | limits)
    assert statuses(run) == ["no_code"] * replies and reason in why


def test_a_reply_is_judged_while_another_is_still_being_written(search, tmp_path):
    (tmp_path / "right.py").write_text(RIGHT)
    slow = f"until ls {tmp_path}/runs/*/001/verdict.json; do sleep 0.1; done"
    run, _ = search(command=f"mkdir {tmp_path}/first && cat {tmp_path}/right.py || {slow}", width=2, turns=1)
    assert statuses(run) == ["verified", "no_code"]


def test_a_plateau_stops_it_and_no_source_is_evaluated_twice(search, evaluator, monkeypatch):
    judged, evaluate = [], evaluator.evaluate
    monkeypatch.setattr(evaluator, "evaluate", lambda p, source, s: judged.append(source) or evaluate(p, source, s))
    run, why = search(writes(RIGHT), says(f"In other words:\n~~~\n{RIGHT}~~~"), turns=9, plateau=2, width=2)
    assert statuses(run) == ["verified"] * 6 and "2 turns brought no gain" in why
    assert judged == [RIGHT]
    assert [attempt.repeats for attempt in run.attempts] == [None] + [run.attempts[0].id] * 5


def test_nearness_to_the_floor_stops_it(search):
    run, why = search(writes(RIGHT), near_floor=1e9)
    assert statuses(run) == ["verified"] and "floor" in why


def test_a_model_sees_the_fusers_result(search, server):
    run, _ = search(NOTHING, fuser=True, turns=1)
    assert (run.attempts[0].origin.author, run.attempts[0].verdict.status) == ("fuser", "verified")
    assert "1. fuser (" in server.prompts[0]


def test_a_turn_repairs_refines_and_explores(search, server):
    run, _ = search(writes(RIGHT), writes(WRONG), NOTHING, turns=2, width=3)
    assert len({prompt.split("# Your task")[1] for prompt in server.prompts[:3]}) == 3
    assert len({prompt.split("# Your task")[0] for prompt in server.prompts[:3]}) == 1
    status_of = {attempt.id: attempt.verdict.status for attempt in run.attempts}
    moves = {a.origin.approach.split(":")[0]: status_of.get(a.origin.parent) for a in run.attempts if a.turn == 2}
    assert moves == {"repair": "incorrect", "refine": "verified", "explore": None}


@pytest.mark.parametrize(("second", "repairs"), [(BROKEN, 1), (BROKEN + "a = 1\n", 2)], ids=["same", "changed"])
def test_repairs_that_lead_nowhere_are_given_up(search, second, repairs):
    run, _ = search(writes(BROKEN), writes(second), writes(BROKEN + "b = 1\n"), turns=2 + repairs)
    kinds = [attempt.origin.approach.split(":")[0] for attempt in run.attempts]
    assert kinds == ["explore", *["repair"] * repairs, "explore"]


def test_a_shorter_prompt_follows_an_overflow(search, server):
    run, _ = search(refusal(400, "maximum context length is 2048 tokens"), NOTHING, turns=2)
    first, second, third = server.prompts
    assert len(first) > max(len(second), len(third)) and "return torch.relu(x) * 2" in second
    assert run.attempts[0].read("prompt.md") == second


def test_a_context_that_nothing_fits(search):
    with pytest.raises(PromptTooLong, match="Even the shortest prompt"):
        search(refusal(400, "maximum context length is 10 tokens"))


def test_a_server_that_cuts_prompts_silently_gets_shorter_ones(search, server):
    long = writes(BROKEN + "# a remark\n" * 2000)
    run, _ = search(long, writes(BROKEN + "# another\n" * 2000, prompt_tokens=2048), NOTHING, turns=3)
    assert tokens_in(server.prompts[2]) <= 2048 < tokens_in(server.prompts[1]) / 2
    assert "cut prompts to 2,048 tokens" in (run.folder / "events.jsonl").read_text()


def test_reasoning_and_cut_off_replies(search):
    spent = stream(delta("length", reasoning=f"```python\n{RIGHT}```\nBut wait"))
    misfiled = stream(delta("stop", reasoning=f"```python\n{BROKEN}```"))
    run, _ = search(spent, misfiled, turns=2)
    assert statuses(run) == ["no_code", "compile_error"]
    assert "cut off" in run.attempts[0].verdict.reason and "But wait" in run.attempts[0].read("reasoning.md")


def test_a_failed_turn_keeps_its_replies_and_resumes_with_the_missing_one(search, server, tmp_path):
    with pytest.raises(ServiceError, match="no credit"):
        search(writes(BROKEN), NOTHING, refusal(402, "Pay"), width=3, turns=1)
    (stopped,) = runs_of(tmp_path)
    assert sorted(statuses(stopped)) == ["compile_error", "no_code"]
    with (stopped.folder / "events.jsonl").open("a") as log:
        log.write('{"event": "propo')  # as a kill leaves it
    run, _ = search(NOTHING, resume=Run.open(stopped.folder), width=3, turns=1)
    assert server.prompts[3:] == [server.prompts[2]]
    assert len({attempt.origin.approach for attempt in run.attempts}) == 3


def test_a_command_drives_the_loop_and_its_key_is_not_saved(search, tmp_path):
    (tmp_path / "reply").write_text(BROKEN)
    run, _ = search(command=f"API_KEY={KEY} cat {tmp_path}/reply", turns=1)
    assert statuses(run) == ["compile_error"] and run.attempts[0].origin.author == "cat"
    assert not files_with(KEY, tmp_path)
