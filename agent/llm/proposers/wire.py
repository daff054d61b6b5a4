"""Gathers a reply from the messages of the Chat Completions API or the Responses API, streamed or whole."""

from typing import Any

from agent.llm.proposers.base import Reply, ToolCall, Usage
from agent.llm.proposers.faults import Fault

_FILTERED = "the provider's content filter stopped the reply"


class Gatherer:
    """Takes one request's messages as they come, and raises a Fault at one that reports a failure."""

    def __init__(self) -> None:
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._usage = Usage()
        self._calls: dict[Any, ToolCall] = {}
        self._cut_off = self.finished = False
        self.size = 0

    @property
    def reply(self) -> Reply:
        calls = list(self._calls.values())
        return Reply("".join(self._text), "".join(self._reasoning), self._cut_off, self._usage, calls)

    def take(self, message: Any) -> None:
        if (
            not isinstance(message, dict)
            or message.get("error")
            or "error" in (message.get("type"), message.get("object"))
        ):
            raise Fault(message)
        kind = str(message.get("type", ""))
        if kind.startswith("response."):
            self._response_event(kind, message)
        elif "output" in message:
            self._response(message)
        else:
            self._chat(message)

    def _chat(self, message: dict[str, Any]) -> None:
        self._count(message.get("usage"))
        for choice in (message.get("choices") or [])[:1]:
            if choice.get("error") or choice.get("finish_reason") == "error":
                raise Fault(choice)
            if str(choice.get("finish_reason")).startswith("content_filter"):
                raise Fault(_FILTERED)
            part = choice.get("delta") or choice.get("message") or {}
            self._add(self._text, part.get("content") or part.get("refusal"))
            self._add(self._reasoning, part.get("reasoning_content") or part.get("reasoning"))
            for piece in part.get("tool_calls") or []:
                self._call_piece(piece)
            self._cut_off |= choice.get("finish_reason") == "length"
            self.finished |= bool(choice.get("finish_reason")) or "message" in choice

    def _call_piece(self, piece: dict[str, Any]) -> None:
        """A stream gives a call's id and name once, and then its arguments in pieces."""
        call = self._calls.setdefault(piece.get("index", piece.get("id")), ToolCall())
        function = piece.get("function") or {}
        call.id, call.name = piece.get("id") or call.id, function.get("name") or call.name
        call.arguments += (arguments := str(function.get("arguments") or ""))
        call.extras |= {key: piece[key] for key in ("extra_content",) if key in piece}
        self.size += len(arguments)

    def _response_event(self, kind: str, message: dict[str, Any]) -> None:
        if kind.endswith("text.delta"):
            self._add(self._reasoning if "reasoning" in kind else self._text, message.get("delta"))
        elif kind in ("response.completed", "response.incomplete", "response.failed"):
            self._response(message.get("response") or {})

    def _response(self, response: dict[str, Any]) -> None:
        if response.get("error") or response.get("status") == "failed":
            raise Fault(response)
        if (response.get("incomplete_details") or {}).get("reason") == "content_filter":
            raise Fault(_FILTERED)
        if not self._text:
            for item in response.get("output") or []:
                self._add(self._text if item.get("type") == "message" else self._reasoning, item.get("content"))
        for item in response.get("output") or []:
            if item.get("type") == "function_call":
                self._calls[item["call_id"]] = ToolCall(item["call_id"], item["name"], item["arguments"])
        self._count(response.get("usage"))
        self._cut_off, self.finished = response.get("status") == "incomplete", True

    def _add(self, parts: list[str], content: Any) -> None:
        if isinstance(content, list):
            content = "".join(part.get("text") or "" for part in content if isinstance(part, dict))
        if isinstance(content, str) and content:
            parts.append(content)
            self.size += len(content)

    def _count(self, usage: Any) -> None:
        if isinstance(usage, dict):
            read = usage.get("prompt_tokens") or usage.get("input_tokens") or 0
            written = usage.get("completion_tokens") or usage.get("output_tokens") or 0
            # Gemini counts thinking only in the total, and charges for it as output.
            written = max(written, (usage.get("total_tokens") or 0) - read)
            self._usage = Usage(input_tokens=read, output_tokens=written, cost=_cost(usage))


def _cost(usage: dict[str, Any]) -> float | None:
    """With the user's own key for the model's provider, OpenRouter's `cost` is only its fee."""
    parts = [usage.get("cost")]
    upstream = (usage.get("cost_details") or {}).get("upstream_inference_cost")
    if usage.get("is_byok") or (upstream and not usage.get("cost")):
        parts.append(upstream)
    known = [part for part in parts if isinstance(part, int | float)]
    return sum(known) if len(known) == len(parts) else None
