"""The calls that a model makes before one reply and their answers, as each of OpenAI's two APIs spells them."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from agent.llm.proposers.base import Progress, Reply, Tool, ToolCall, Usage

_PARAMETERS = {
    "type": "object",
    "properties": {"source": {"type": "string", "description": "A whole Python file that defines ModelNew."}},
    "required": ["source"],
}


class ToolExchange:
    def __init__(self, tools: Sequence[Tool], most_calls: int) -> None:
        self._tools = {tool.name: tool for tool in tools} if most_calls else {}
        self._calls_left = most_calls
        self._rounds: list[tuple[Reply, list[str]]] = []
        self._draft = ""

    def continues_after(self, reply: Reply, progress: Progress) -> bool:
        """Answers the reply's calls. False if it is the last, also where a server ignores that no call is left."""
        if not (reply.calls and self._tools and self._calls_left) or reply.cut_off:
            return False
        self._rounds.append((reply, [self._answer(call, progress) for call in reply.calls]))
        return True

    def concluded(self, reply: Reply) -> Reply:
        """With the whole exchange's usage. A model that is content with its last draft need not repeat it."""
        usage = sum((earlier.usage for earlier, _ in self._rounds), Usage()) + reply.usage
        draft = next(filter(None, map(_source_of, reversed(reply.calls))), self._draft)
        has_code = reply.cut_off or any(mark in reply.text for mark in ("```", "~~~", "class ModelNew", "<<<<<<<"))
        text = f"{reply.text}\n\n````python\n{draft.rstrip()}\n````\n" if draft and not has_code else reply.text
        return replace(reply, text=text, usage=usage, calls=[])

    def offer(self, responses_api: bool) -> dict[str, Any]:
        functions = [
            {"name": tool.name, "description": tool.description, "parameters": _PARAMETERS}
            for tool in self._tools.values()
        ]
        tools = [{"type": "function", **(each if responses_api else {"function": each})} for each in functions]
        return {"tools": tools, "tool_choice": None if self._calls_left else "none"} if tools else {}

    def messages(self, responses_api: bool) -> list[dict[str, Any]]:
        spell = _as_items if responses_api else _as_messages
        return [message for reply, answers in self._rounds for message in spell(reply, answers)]

    def _answer(self, call: ToolCall, progress: Progress) -> str:
        if not self._calls_left:
            return "No calls are left. Reply now."
        self._calls_left -= 1
        if call.name not in self._tools or not (source := _source_of(call)):
            return f"Call one of {', '.join(self._tools)}, with a JSON object that has the file's text as `source`."
        progress(f"{call.name} of a draft")
        self._draft = source
        return (
            f"{self._tools[call.name].use(source)}\n"
            f"Calls left: {self._calls_left}. To submit this draft as it is, reply with your `Idea:` line and no code."
        )


def _source_of(call: ToolCall) -> str:
    try:
        source = json.loads(call.arguments, strict=False)["source"]
    except (ValueError, KeyError, TypeError):
        return ""
    return source if isinstance(source, str) else ""


def _as_messages(reply: Reply, answers: list[str]) -> list[dict[str, Any]]:
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}, **call.extras}
        for call in reply.calls
    ]
    reasoning = {"reasoning_content": reply.reasoning} if reply.reasoning else {}  # DeepSeek insists on it
    return [
        {"role": "assistant", "content": reply.text or None, "tool_calls": calls, **reasoning},
        *(
            {"role": "tool", "tool_call_id": call.id, "content": answer}
            for call, answer in zip(reply.calls, answers, strict=True)
        ),
    ]


def _as_items(reply: Reply, answers: list[str]) -> list[dict[str, Any]]:
    items = [{"role": "assistant", "content": reply.text}] if reply.text else []
    for call, answer in zip(reply.calls, answers, strict=True):
        items.append({"type": "function_call", "call_id": call.id, "name": call.name, "arguments": call.arguments})
        items.append({"type": "function_call_output", "call_id": call.id, "output": answer})
    return items
