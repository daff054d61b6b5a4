"""What OpenAI-compatible servers really send, through the real client."""

import socket

import pytest
from model_server import KEY, USAGE, Answer, delta, refusal, says, stream, whole

from agent.llm.proposers import endpoint
from agent.llm.proposers.base import PromptTooLong, ServiceError, Usage
from agent.llm.proposers.endpoint import EndpointProposer
from agent.options import Options
from evaluator import UsageError


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    """The pauses between tries, which are noted and not taken."""
    noted = []
    monkeypatch.setattr(endpoint, "sleep", noted.append)
    return noted


@pytest.fixture
def ask(server):
    def ask(*answers, progress=lambda _: None, **options):
        server.answers = list(answers)
        return EndpointProposer(Options(model="m", base_url=server.url, **options)).propose("Hello", progress)

    return ask


def completion(finish="stop", **message):
    return whole({"choices": [{"message": message, "finish_reason": finish}], "usage": USAGE})


def response(status="completed"):
    output = [
        {"type": "reasoning", "summary": []},
        {"type": "message", "content": [{"type": "output_text", "text": "Hi"}]},
    ]
    return {"status": status, "error": None, "output": output, "usage": {"input_tokens": 7, "output_tokens": 3}}


def test_a_stream_gives_text_usage_and_progress(ask):
    progress = []
    reply = ask(says("one two"), progress=progress.append)
    assert (reply.text, reply.cut_off, reply.usage) == ("one two", False, Usage(input_tokens=100, output_tokens=20))
    assert progress[:2] == ["3 characters", "7 characters"]


def test_only_what_the_user_set_is_sent(ask, server):
    ask(says("Hi"))
    ask(says("Hi"), temperature=0, top_p=0.5, reasoning_effort="low", reply_tokens=9)
    least = {
        "model": "m",
        "messages": [{"role": "user", "content": "Hello"}],
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    assert server.requests == [
        least,
        least | {"temperature": 0, "top_p": 0.5, "reasoning_effort": "low", "max_tokens": 9},
    ]


ODD_BUT_WHOLE = {
    "plain JSON for a stream": completion(content="Hi"),
    "plain JSON after keep-alives": Answer("\n\n \n" + completion(content="Hi").body.replace(", ", ",\r\n")),
    "comments and empty events": Answer(": PROCESSING\n\ndata:\n\n" + says("Hi").body),
    "CRLF": Answer(says("Hi").body.replace("\n", "\r\n")),
    "no DONE": stream(delta(content="Hi"), delta("stop")),
    "no finish reason": stream(delta(content="Hi"), "[DONE]"),
    "null fields": stream(
        {"choices": None, "usage": None},
        delta(content=None),
        delta("stop", content="Hi"),
        {"usage": {"prompt_tokens": None}},
    ),
    "content in parts": completion(content=[{"type": "text", "text": "Hi"}]),
}


@pytest.mark.parametrize("answer", ODD_BUT_WHOLE.values(), ids=ODD_BUT_WHOLE)
def test_odd_answers_need_no_second_try(ask, server, answer):
    assert (ask(answer).text, len(server.requests)) == ("Hi", 1)


def test_unicode_line_separators_do_not_split_an_event(ask):
    assert ask(says("a\u2028b\x85c")).text == "a\u2028b\x85c"


PASSING = {
    "rate limit": (refusal(429, "Too many tokens a minute"), "Too many tokens"),
    "server error": (refusal(500, "Oops"), "Oops"),
    "gateway page": (Answer("<html>Bad gateway</html>", 502), "Bad gateway"),
    "error in a 200": (whole({"error": {"message": "Provider failed", "code": 502}}), "Provider failed"),
    "error in a choice": (whole({"choices": [{"error": {"message": "Provider failed"}}]}), "Provider failed"),
    "web page": (Answer("<!doctype html><p>Welcome"), "/v1"),
    "blank": (Answer(""), "not JSON"),
    "no choices": (whole({"choices": None}), "ended before"),
    "malformed event": (stream(delta(content="lost"), "{oops"), "not JSON"),
    "error in a stream": (stream(delta(content="lost"), {"error": {"message": "Overloaded"}}), "Overloaded"),
    "stream closes early": (stream(delta(content="lost")), "ended before"),
    "connection breaks": (Answer("data: ", headers={"Content-Length": "999"}), "ProtocolError"),
    "content filter": (says("half", "content_filter"), "content filter"),
    "filtered response": (
        whole(response("incomplete") | {"incomplete_details": {"reason": "content_filter"}}),
        "content filter",
    ),
    "failed response": (stream({"type": "response.failed", "response": {"error": {"message": "Oops"}}}), "Oops"),
}


@pytest.mark.parametrize(("answer", "message"), PASSING.values(), ids=PASSING)
def test_failures_that_can_pass_are_tried_again(ask, server, answer, message):
    assert ask(answer, says("Hi")).text == "Hi"
    with pytest.raises(ServiceError, match=f"in 2 tries.*{message}"):
        ask(answer, retries=1)
    assert len(server.requests) == 4


FINAL = {
    "quota": (refusal(429, "No", "insufficient_quota"), "no credit"),
    "balance": (refusal(429, "No", "credit_balance_exhausted"), "no credit"),
    "spend limit": (refusal(429, "No", "project_spend_limit_exceeded"), "no credit"),
    "402": (refusal(402, "Pay"), "no credit"),
    "402 in a 200": (whole({"error": {"message": "Pay", "code": 402}}), "no credit"),
    "key": (refusal(401, f"Incorrect key {KEY}"), "refused the key"),
    "error in a list": (
        whole([{"error": {"code": 400, "message": "API key not valid."}}], 400),
        "refused the key.*said: API key not",
    ),
    "model": (refusal(404, "No such model"), "does not know the model 'm'"),
    "model that the key may not use": (refusal(403, "No access", "model_not_found"), "no access to the model 'm'"),
    "setting": (refusal(400, "Unsupported value: 'temperature'"), "refused the request.*temperature"),
}


@pytest.mark.parametrize(("answer", "message"), FINAL.values(), ids=FINAL)
def test_failures_that_cannot_pass_stop_at_once(ask, server, monkeypatch, answer, message):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with pytest.raises(ServiceError, match=message) as raised:
        ask(answer)
    assert server.keys == [f"Bearer {KEY}"] and KEY not in str(raised.value)


@pytest.mark.parametrize(
    "answer",
    [
        refusal(400, "Your input is large", "context_length_exceeded"),
        whole({"object": "error", "message": "This model's maximum context length is 4096 tokens.", "code": 400}, 400),
        refusal(400, "The decoder prompt (length 9000) is longer than the maximum model length of 4096."),
        refusal(400, "the request exceeds the available context size, try increasing it"),
        refusal(429, "Request too large for m on tokens per min (TPM): Limit 30000, Requested 31000."),
        Answer("Request Entity Too Large", 413),
    ],
)
def test_an_overflow_is_told_from_other_refusals(ask, answer):
    with pytest.raises(PromptTooLong):
        ask(answer)


def test_waits_grow_unless_the_server_names_one(ask, waits):
    later = [refusal(429, "Slow down", **{"Retry-After": wait}) for wait in ("150", "1.5", "86400")]
    assert ask(*[Answer(status=503)] * 3, *later, says("Hi"), retries=6).text == "Hi"
    assert waits[0] <= 1 <= waits[1] <= 2 <= waits[2] <= 4 and waits[3:] == [150, 1.5, 300]


def test_a_delay_in_the_body_is_waited_for(ask, waits):
    details = [{"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": "37s"}]
    assert ask(whole([{"error": {"code": 429, "message": "Quota", "details": details}}], 429), says("Hi")).text == "Hi"
    assert waits == [37]


def test_keep_alives_do_not_hold_off_the_deadline(ask):
    with pytest.raises(ServiceError, match="--reply-timeout"):
        ask(Answer(endless=True), reply_timeout=0.5, retries=0)


def test_a_server_that_is_not_running():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        url = f"http://me:hunter2hunter2@127.0.0.1:{reserved.getsockname()[1]}/v1"
        with pytest.raises(ServiceError, match=r"127\.0\.0\.1.*Connection") as raised:
            EndpointProposer(Options(model="m", base_url=url, retries=0)).propose("Hello", print)
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    ("message", "gone", "added"),
    [
        (
            "'max_tokens' is not supported. Use 'max_completion_tokens' instead.",
            {"max_tokens"},
            {"max_completion_tokens"},
        ),
        ("Unknown field stream_options", {"stream_options"}, set()),
        ("Your organization must be verified to stream this model.", {"stream", "stream_options"}, set()),
    ],
)
def test_the_request_adapts_to_the_server(ask, server, message, gone, added):
    assert ask(refusal(400, message), completion(content="Hi"), reply_tokens=9, retries=0).text == "Hi"
    first, second = map(set, server.requests)
    assert (first - second, second - first) == (gone, added)


@pytest.mark.parametrize("name", ["reasoning_content", "reasoning"])
def test_reasoning_is_kept_apart_and_may_use_the_whole_cap(ask, name):
    reply = ask(stream(delta(**{name: "Hm"}), delta("stop", content="Hi")))
    assert (reply.reasoning, reply.text, reply.cut_off) == ("Hm", "Hi", False)
    reply = ask(completion("length", content=None, **{name: "Hm"}))
    assert (reply.reasoning, reply.text, reply.cut_off) == ("Hm", "", True)


def test_a_model_that_answers_only_on_the_responses_api(ask, server):
    events = [
        {"type": "response.created", "response": {}},
        {"type": "response.reasoning_summary_text.delta", "delta": "Hm"},
    ]
    events += [
        {"type": "response.output_text.delta", "delta": "Hi"},
        {"type": "response.completed", "response": response()},
    ]
    elsewhere = refusal(404, "This model is only supported in v1/responses and not in v1/chat/completions.")
    reply = ask(elsewhere, stream(*events), reply_tokens=9, reasoning_effort="high")
    assert (reply.text, reply.reasoning, reply.usage.tokens) == ("Hi", "Hm", 10)
    assert server.paths == ["/v1/chat/completions", "/v1/responses"]
    assert (server.requests[1]["max_output_tokens"], server.requests[1]["reasoning"]) == (9, {"effort": "high"})
    assert server.requests[1]["store"] is False


def test_a_whole_response_that_is_incomplete(ask, server):
    reply = ask(whole(response("incomplete")), api="responses")
    assert (reply.text, reply.cut_off, server.paths) == ("Hi", True, ["/v1/responses"])


def test_cost_is_the_providers_or_else_from_the_users_prices(ask):
    prices = {"input_price": 1000, "output_price": 10_000}
    assert ask(says("Hi")).usage.cost is None
    assert ask(says("Hi", cost=0.5), **prices).usage.cost == 0.5
    assert ask(says("Hi"), **prices).usage.cost == pytest.approx(0.3)
    assert ask(stream(delta("stop", content="Hi")), **prices).usage == Usage()


def test_tokens_and_cost_that_providers_report_elsewhere_are_counted(ask):
    assert ask(says("Hi", total_tokens=1120)).usage == Usage(input_tokens=100, output_tokens=1020)
    upstream = {"cost_details": {"upstream_inference_cost": 2}}
    assert ask(says("Hi", cost=0.5, is_byok=True, **upstream)).usage.cost == 2.5
    assert ask(says("Hi", cost=0, **upstream)).usage.cost == 2
    assert ask(says("Hi", cost=2, is_byok=False, **upstream)).usage.cost == 2
    assert ask(says("Hi", cost=0, is_byok=True)).usage.cost is None
    assert ask(says("Hi", cost=0), input_price=1000).usage.cost == pytest.approx(0.1)


@pytest.mark.parametrize(
    ("model", "mark"),
    [
        ("anthropic/claude-x", "cache_control"),
        ("gpt-5.6", "prompt_cache_breakpoint"),
        ("gpt-6", "prompt_cache_breakpoint"),
    ],
)
def test_the_unchanging_start_is_marked_until_the_server_refuses(server, model, mark):
    prompt = "The rules\n\n# Attempts so far\n\nOne\n\n# Your task\n"
    server.answers = [refusal(400, f"Unknown parameter {mark}"), says("Hi")]
    for name in (model, "gpt-5", "gpt-35-turbo"):
        EndpointProposer(Options(model=name, base_url=server.url, retries=0)).propose(prompt, print)
    (start, rest), *plain = server.prompts
    assert (start["text"], start["text"] + rest["text"]) == ("The rules\n\n", prompt)
    assert mark in start and mark not in rest and plain == [prompt] * 3


def test_the_endpoint_can_come_from_the_environment(server, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    monkeypatch.setenv("OPENAI_API_KEY", "")
    server.answers = [says("Hi")]
    assert EndpointProposer(Options(model="m")).propose("Hello", print).text == "Hi"


def test_a_key_that_the_server_echoes_is_hidden(ask, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", f"{KEY}\n")
    assert ask(says(f"key = some_long_name  # {KEY}")).text == "key = some_long_name  # [redacted]"


@pytest.mark.parametrize(
    ("url", "key", "message"),
    [(None, "", "OPENAI_API_KEY"), ("127.0.0.1:1/v1", "", "http://"), ("http://127.0.0.1:1/v1", "“key”", "Copy it")],
)
def test_bad_settings_are_refused_before_any_request(monkeypatch, url, key, message):
    monkeypatch.setenv("OPENAI_API_KEY", key)
    with pytest.raises(UsageError, match=message):
        EndpointProposer(Options(model="m", base_url=url))
