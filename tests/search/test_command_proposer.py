"""A shell command as the model."""

from contextlib import suppress

import psutil
import pytest
from model_server import KEY

from agent.llm.proposers.base import ServiceError
from agent.llm.proposers.command import CommandProposer
from agent.llm.redact_keys import redact
from evaluator import UsageError
from evaluator.limits import REPLY_BYTES


def ask(command, prompt="hello", timeout=60):
    return CommandProposer(command, timeout).propose(prompt, lambda _: None).text


def test_the_prompt_goes_in_and_the_reply_comes_out():
    assert ask("echo noise >&2; cat | tr h H", "héllo\n" * 100_000) == "Héllo\n" * 100_000


def test_a_command_need_not_read_the_prompt():
    assert ask("echo hi", "x" * 1_000_000) == "hi\n"


def test_the_author_is_the_program():
    assert CommandProposer("LEVEL=3 /usr/bin/llm -m big", 1).author == "llm"


def test_a_failure_quotes_the_command_but_not_its_key(monkeypatch):
    monkeypatch.setenv("VENDOR_API_KEY", KEY)
    assert ask("echo $VENDOR_API_KEY") == "[redacted]\n"
    with pytest.raises(ServiceError, match=r"code 7\. refused \[redacted\]$"):
        ask("echo refused $VENDOR_API_KEY >&2; exit 7")


def test_a_missing_program():
    with pytest.raises(ServiceError, match=r"127.*not found"):
        ask("no-such-program-here")


def test_the_deadline_ends_the_command_and_its_children(tmp_path):
    with pytest.raises(ServiceError, match="--reply-timeout"):
        ask(f"sleep 600 & echo $! > {tmp_path}/pid; wait", timeout=1)
    with suppress(psutil.NoSuchProcess):
        child = psutil.Process(int((tmp_path / "pid").read_text()))
        assert not psutil.wait_procs([child], timeout=5)[1] or child.status() == psutil.STATUS_ZOMBIE


def test_endless_output_is_cut_just_past_the_limit():
    assert len(ask("yes | head -c 9000000; sleep 600")) == REPLY_BYTES + 1


@pytest.mark.parametrize("command", [" ", "llm 'open"])
def test_a_malformed_command(command):
    with pytest.raises(UsageError, match="--command"):
        CommandProposer(command, 1)


@pytest.mark.parametrize(
    "form",
    [
        "API_KEY={} llm",
        "API_KEY='{}' llm",
        "llm --api-key {}",
        'llm --key "{}"',
        "curl -H 'Authorization: Bearer {}'",
        "llm sk-{}",
        "http://me:{}@127.0.0.1/v1",
        "http://127.0.0.1/v1?key={}",
    ],
)
def test_keys_written_into_settings_are_hidden(form):
    assert KEY not in redact(form.format(KEY))


@pytest.mark.parametrize("text", ["llm --max-tokens 100000000", "llm --key $MY_LONG_VARIABLE", "./ask-the-model.sh"])
def test_settings_without_keys_stay_whole(text):
    assert redact(text) == text
