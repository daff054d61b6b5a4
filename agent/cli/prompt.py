"""`prompt`: print what the loop would ask a model next."""

from typing import Any

from agent.cli.arguments import open_session
from agent.report.console import say, say_json
from agent.search import manual


def prompt(name: str, given: dict[str, Any], as_json: bool) -> int:
    with open_session(name, given) as session:
        text = manual.next_prompt(session)
    if as_json:
        say_json({"problem": session.problem.name, "prompt": text})
    else:
        say(text.rstrip())
    return 0
