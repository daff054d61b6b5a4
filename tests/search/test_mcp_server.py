"""The MCP server as a process, with the SDK's own client."""

import asyncio
import json
import os
import sys

from mcp import Client, StdioServerParameters
from model_server import BROKEN, RIGHT, ROOT, TASK


def session(workspace, conversation):
    arguments = ["-m", "agent", "mcp", "--device", "cpu", "--baselines", "eager", "--workspace", str(workspace)]
    server = StdioServerParameters(command=sys.executable, args=arguments, cwd=ROOT, env=dict(os.environ))
    unreadable = []

    async def notice(message):
        if isinstance(message, Exception):
            unreadable.append(message)

    async def converse():
        async with Client(server, message_handler=notice, read_timeout_seconds=300) as client:
            await conversation(client)

    asyncio.run(converse())
    assert not unreadable


async def call(client, tool, progress=None, **arguments):
    result = await client.call_tool(tool, arguments, progress_callback=progress)
    assert not result.is_error, result.content
    return result.content[0].text if tool == "prompt" else json.loads(result.content[0].text)


def test_an_agent_goes_from_prompt_to_leaderboard(problem_file, tmp_path):
    problem, reports = str(problem_file), []
    (tmp_path / "mine.py").write_text(RIGHT)
    noisy = TASK.candidate("return x * 2", top="import time\nprint('not protocol', flush=True)\ntime.sleep(4)")

    async def note(progress, total, message):
        reports.append((progress, message))

    async def conversation(client):
        tools = (await client.list_tools()).tools
        read_only = {tool.name for tool in tools if tool.annotations.read_only_hint}
        assert read_only == {"problems", "leaderboard", "show", "result"}
        assert {tool.name for tool in tools} - read_only == {"prompt", "check", "profile", "submit"}
        assert "conv2d_relu_hardswish" in (await call(client, "problems"))["problems"]
        assert "return torch.relu(x) * 2" in await call(client, "prompt", problem=problem)

        wrong = await call(client, "submit", note, problem=problem, source=f"```python\n{noisy}```")
        assert wrong["status"] == "incorrect"
        assert reports == sorted(reports) and "judging" in reports[-1][1]

        assert wrong["reason"] in await call(client, "prompt", problem=problem)
        broken = await call(client, "check", problem=problem, source=BROKEN)
        assert not broken["compiles"] and "invalid syntax" in broken["reports"][0]["error"]
        profile = await call(client, "profile", problem=problem, source=RIGHT)
        assert profile["kernels"] and profile["baseline_kernels"]["eager"] and "tolerance" in profile["observations"][0]
        assert len(list((tmp_path / "runs").iterdir())) == 1

        right = await call(
            client, "submit", problem=problem, file=str(tmp_path / "mine.py"), author="me", wait_seconds=0
        )
        (tmp_path / "mine.py").write_text(BROKEN)
        assert right["status"] == "running"
        while right["status"] == "running":
            right = await call(client, "result", call=right["call"], wait_seconds=0.5)
        assert await call(client, "result") == right
        assert (right["status"], right["parent"]) == ("verified", wrong["attempt"])

        (row,) = (await call(client, "leaderboard", problem="task"))["solutions"]
        assert (row["author"], row["path"]) == ("me", right["stored"])
        assert (await call(client, "show", name="task"))["source"] == RIGHT
        assert (await call(client, "show", name=wrong["attempt"].split("/")[0]))["attempts"] == [wrong]

    session(tmp_path, conversation)


def test_mistakes_are_tool_errors_that_name_the_fix(problem_file, tmp_path):
    problem = str(problem_file)
    mistakes = [
        ("prompt", {"problem": "conv2d_relu_hardswsh"}, "Did you mean 'conv2d_relu_hardswish'"),
        ("prompt", {"problem": problem, "precision": "fp3"}, "fp32"),
        ("prompt", {"problem": problem, "overrides": {"nothing": 1}}, "nothing"),
        ("submit", {"problem": problem}, "either `source` or `file`"),
        ("submit", {"problem": problem, "file": str(tmp_path / "absent.py")}, "There is no file"),
        ("check", {"problem": problem, "source": RIGHT, "arch": "hopper9"}, "sm_"),
        ("prompt", {"problem": problem, "tidy": True}, "no verified kernel"),
        ("prompt", {"problem": problem, "backend": "rust"}, "gluon"),
        ("result", {"call": "call-99"}, "no such call"),
        ("leaderboard", {"problem": "unheard_of"}, "Unknown problem"),
        ("show", {"name": problem}, "No stored solution"),
    ]

    async def conversation(client):
        for tool, arguments, message in mistakes:
            result = await client.call_tool(tool, arguments)
            assert result.is_error and message in result.content[0].text

    session(tmp_path, conversation)
    assert not (tmp_path / "runs").exists()
