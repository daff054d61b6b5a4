"""`run` with a model, as a process."""

import signal
import threading
import time

from model_server import BROKEN, KEY, RIGHT, TASK, WRONG, Answer, files_with, finish, refusal, says, start, writes

from agent.store.runs import runs_of


def run(problem_file, server, *more):
    return start(
        *("run", problem_file, "--model", "m", "--base-url", server.url, "--no-fuser", "--width", 1),
        *("--baselines", "eager", "--device", "cpu", "--json", "--workspace", problem_file.parent, *more),
    )


def test_each_verdict_is_fed_back_until_a_kernel_is_right(problem_file, server, tmp_path):
    server.answers = [writes(BROKEN), writes(WRONG), writes(RIGHT)]
    code, lines, errors = finish(run(problem_file, server, "--turns", 3))
    assert (code, [line["status"] for line in lines]) == (0, ["compile_error", "incorrect", "verified"]), errors
    for prompt, source, line in zip(server.prompts[1:], [BROKEN, WRONG], lines, strict=False):
        assert source in prompt and line["reason"] in prompt
    assert [line["parent"] for line in lines[1:]] == [line["attempt"] for line in lines[:2]]
    assert [path.read_text() for path in (tmp_path / "solutions").rglob("kernel.py")] == [RIGHT]
    assert "360 tokens" in errors


def test_a_refused_key_ends_the_run_keeps_the_best_and_shows_nowhere(problem_file, server, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    checks = TASK.candidate(top="import os\nassert 'OPENAI_API_KEY' not in os.environ")
    server.answers = [writes(checks), refusal(401, f"Incorrect API key provided: {KEY}")]
    code, lines, errors = finish(run(problem_file, server, "--near-floor", 0))
    assert (code, [line["status"] for line in lines]) == (3, ["verified"]), errors
    assert errors.count("Error:") == 1 and "OPENAI_API_KEY" in errors and "--resume" in errors
    assert len(list((tmp_path / "solutions").rglob("kernel.py"))) == 1
    assert server.keys == [f"Bearer {KEY}"] * 2 and not files_with(KEY, tmp_path)


def test_ctrl_c_and_kill_lose_no_reply_and_no_verdict(problem_file, server, tmp_path):
    asked = threading.Event()
    slow = TASK.candidate(top="import time\ntime.sleep(2)")
    server.answers = [writes(WRONG), lambda _: asked.set() or Answer(endless=True), writes(slow), says("No more.")]

    process = run(problem_file, server, "--turns", 3, "--near-floor", 0)  # interrupted while it waits for a reply
    assert asked.wait(200)
    process.send_signal(signal.SIGINT)
    code, lines, errors = finish(process)
    (stopped,) = runs_of(tmp_path)
    assert (code, [line["status"] for line in lines]) == (130, ["incorrect"]) and f"--resume {stopped.id}" in errors

    resume = ("run", "--resume", stopped.id, "--workspace", tmp_path, "--json")
    process = start(*resume)  # killed while it judges the next
    while len(runs_of(tmp_path)[0].attempts) < 2 and process.poll() is None:
        time.sleep(0.02)
    process.kill()
    assert finish(process)[:2] == (-signal.SIGKILL, [])

    code, lines, errors = finish(start(*resume))
    assert (code, [line["status"] for line in lines]) == (0, ["verified", "no_code"]), errors
    assert len(server.requests) == 4
    assert runs_of(tmp_path)[0].attempts[0].verdict == stopped.attempts[0].verdict
