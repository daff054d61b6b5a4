"""Gathers a reply from the messages of the Chat Completions API or the Responses API, streamed or whole."""

from typing import Any

from agent.llm.proposers.base import Reply, Usage
from agent.llm.proposers.faults import Fault


class Gatherer:
    def __init__(self) -> None:
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._usage = Usage()
        self._cut_off = self.finished = False
        self.size = 0

    @property
    def reply(self) -> Reply:
        return Reply("".join(self._text), "".join(self._reasoning), self._cut_off, self._usage)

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
            part = choice.get("delta") or choice.get("message") or {}
            self._add(self._text, part.get("content") or part.get("refusal"))
            self._add(self._reasoning, part.get("reasoning_content") or part.get("reasoning"))
            self._cut_off |= choice.get("finish_reason") == "length"
            self.finished |= bool(choice.get("finish_reason")) or "message" in choice

    def _response_event(self, kind: str, message: dict[str, Any]) -> None:
        if kind.endswith("text.delta"):
            self._add(self._reasoning if "reasoning" in kind else self._text, message.get("delta"))
        elif kind in ("response.completed", "response.incomplete", "response.failed"):
            self._response(message.get("response") or {})

    def _response(self, response: dict[str, Any]) -> None:
        if response.get("error") or response.get("status") == "failed":
            raise Fault(response)
        if not self._text:
            for item in response.get("output") or []:
                self._add(self._text if item.get("type") == "message" else self._reasoning, item.get("content"))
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
            self._usage = Usage(
                input_tokens=usage.get("prompt_tokens") or usage.get("input_tokens") or 0,
                output_tokens=usage.get("completion_tokens") or usage.get("output_tokens") or 0,
                cost=usage["cost"] if isinstance(usage.get("cost"), int | float) else None,
            )
