"""A model behind an endpoint tries drafts before it replies."""

import json

import pytest
from model_server import BROKEN, RIGHT, TASK, USAGE, WRONG, delta, refusal, says, stream, whole
from scripted import session_in

from agent.llm.proposers.base import Tool
from agent.llm.proposers.endpoint import EndpointProposer
from agent.options import Options
from agent.search.budget import Budget
from agent.search.loop import Search

LENGTH = [Tool("length", "Counts.", lambda source: f"{len(source)} characters")]


def calls(name, source, **extras):
    arguments = json.dumps({"source": source})
    first = {"index": 0, "id": "c1", "function": {"name": name, "arguments": arguments[:9]}, **extras}
    rest = {"index": 0, "function": {"arguments": arguments[9:]}}
    return stream(delta(tool_calls=[first]), delta("tool_calls", tool_calls=[rest]), {"usage": USAGE}, "[DONE]")


def ask(server, *answers, **options):
    server.answers = list(answers)
    return EndpointProposer(Options(model="m", base_url=server.url, **options)).propose("Hello", lambda _: None, LENGTH)


def test_drafts_are_checked_and_profiled_and_the_last_is_submitted(server, evaluator, tmp_path):
    server.answers = [calls("check", BROKEN), calls("profile", WRONG), calls("profile", RIGHT), says("Idea: add")]
    session = session_in(tmp_path, evaluator, device="cpu", model="m", base_url=server.url, turns=1)
    run = session.start_run(lambda *_: None)
    Search(session, run, EndpointProposer(session.options), Budget(session.options)).carry_out()
    messages = server.requests[-1]["messages"]
    answers = [json.loads(each["content"].splitlines()[0]) for each in messages if each["role"] == "tool"]
    assert [answers[0]["compiles"], answers[1]["status"], answers[2]["status"]] == [False, "incorrect", "verified"]
    (attempt,) = run.attempts
    assert (attempt.read(), attempt.verdict.status, attempt.origin.usage.tokens) == (RIGHT, "verified", 480)
    assert TASK.problem.text.strip() in messages[0]["content"]


def test_the_calls_are_limited_even_if_the_server_ignores_that(server):
    reply = ask(server, calls("length", "x = 1", extra_content={"signature": "s"}), tool_calls=2)
    assert [request.get("tool_choice") for request in server.requests] == [None, None, "none"]
    asked, answered = server.requests[1]["messages"][1:]
    assert asked["tool_calls"][0]["extra_content"] == {"signature": "s"}
    assert (answered["tool_call_id"], answered["content"][:12]) == ("c1", "5 characters") and "x = 1" in reply.text


def test_a_wrong_call_is_told_how_to_call(server):
    assert ask(server, calls("weigh", "x"), says("Hi")).text == "Hi"
    assert "Call one of length" in server.requests[1]["messages"][-1]["content"]


@pytest.mark.parametrize(
    "answer",
    [
        refusal(400, '"auto" tool choice requires --enable-auto-tool-choice and --tool-call-parser to be set'),
        refusal(404, "No endpoints found that support tool use."),
    ],
)
def test_a_server_without_tools_is_asked_without(server, answer):
    assert ask(server, answer, says("Hi")).text == "Hi"
    assert ["tools" in request for request in server.requests] == [True, False]


def test_the_responses_api(server):
    call = {"type": "function_call", "call_id": "c1", "name": "length", "arguments": '{"source": "abc"}'}
    message = {"type": "message", "content": [{"type": "output_text", "text": "```python\npass\n```"}]}
    reply = ask(server, *(whole({"status": "completed", "output": [item]}) for item in (call, message)), api="responses")  # fmt: skip
    assert server.requests[0]["tools"][0]["name"] == "length" and "abc" not in reply.text
    assert server.requests[1]["input"][1] == call and server.requests[1]["input"][2]["output"].startswith("3 characters")  # fmt: skip
