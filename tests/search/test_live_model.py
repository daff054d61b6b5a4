"""The loop against a real server and model on this machine. docs/models.md says how to start one."""

import os
from urllib.parse import urlsplit

import pytest
from model_server import finish, start

from agent.store.runs import runs_of

URL, MODEL = os.environ.get("FUSEWRIGHT_LIVE_URL"), os.environ.get("FUSEWRIGHT_LIVE_MODEL")


@pytest.mark.skipif(not (URL and MODEL), reason="set FUSEWRIGHT_LIVE_URL and FUSEWRIGHT_LIVE_MODEL")
def test_two_turns_with_a_real_model(problem_file, tmp_path):
    """A small model writes no kernel, so this checks the protocol and the feedback, not the result."""
    assert urlsplit(URL).hostname == "127.0.0.1"
    process = start(
        *("run", problem_file, "--model", MODEL, "--base-url", URL, "--reply-tokens", 64, "--prompt-tokens", 1000),
        *("--no-fuser", "--width", 1, "--turns", 2, "--near-floor", 0, "--retries", 0),
        *("--baselines", "eager", "--device", "cpu", "--json", "--workspace", tmp_path),
    )
    code, lines, errors = finish(process, timeout=900)
    assert code in (0, 1) and len(lines) == 2, errors
    first, second = runs_of(tmp_path)[0].attempts
    for attempt in (first, second):
        assert attempt.read("reply.md").strip()
        assert attempt.origin.usage.input_tokens > 100 and 0 < attempt.origin.usage.output_tokens <= 64
    assert f"{first.origin.approach}): {first.verdict.status}" in second.read("prompt.md")
