"""A model behind an OpenAI-compatible endpoint. Retries and the deadline are ours, because the client's misfire."""

import asyncio
import json
import os
import random
import re
from collections.abc import AsyncIterator, Sequence
from time import sleep
from typing import Any

import openai

from agent.llm.proposers.base import Progress, Reply, ServiceError, Tool
from agent.llm.proposers.caching import cache_mark, marked
from agent.llm.proposers.faults import Fault
from agent.llm.proposers.tool_exchange import ToolExchange
from agent.llm.proposers.wire import Gatherer
from agent.llm.redact_keys import redact, without_keys
from agent.options import Options
from evaluator import UsageError
from evaluator.limits import REPLY_BYTES

_LONGEST_WAIT = 300
_MESSAGE_BYTES = 8 * REPLY_BYTES  # room for JSON's escapes


class EndpointProposer:
    """Asks a model over HTTP, and adapts its requests to what the server refuses."""

    def __init__(self, options: Options) -> None:
        assert options.model
        self.author, self._options = options.model, options
        self._url = options.base_url or os.environ.get("OPENAI_BASE_URL")
        self._key = os.environ.get("OPENAI_API_KEY", "").strip()
        if not self._url and not self._key:
            raise UsageError("--model needs OPENAI_API_KEY, or --base-url for a server of your own.")
        if not (self._key.isascii() and self._key.isprintable()):
            raise UsageError("OPENAI_API_KEY has characters that no key has. Copy it again.")
        if self._url and not self._url.startswith(("http://", "https://")):
            raise UsageError(f"--base-url must start with http:// or https://, as in http://{redact(self._url)}.")
        # What this server has told us about itself, in its errors.
        self._responses_api = options.api == "responses"
        self._limit_name = "max_tokens"
        self._asks_for_usage = self._streams = self._offers_tools = True
        self._cache_mark = cache_mark(options.model)

    def propose(self, prompt: str, progress: Progress, tools: Sequence[Tool] = ()) -> Reply:
        exchange = ToolExchange(tools, self._options.tool_calls)
        while exchange.continues_after(reply := self._reply(prompt, exchange, progress), progress):
            pass
        return exchange.concluded(reply)

    def _reply(self, prompt: str, exchange: ToolExchange, progress: Progress) -> Reply:
        url, failures = redact(self._url or "OpenAI"), 0
        while True:
            request = self._request(prompt, exchange)
            try:
                return self._completed(asyncio.run(self._within_deadline(request, progress)))
            except Fault as fault:
                self._adapt(fault)
                if self._request(prompt, exchange) != request:
                    continue
                if error := fault.verdict(self.author, url):
                    raise error from None
                failures += 1
                if failures > self._options.retries:
                    raise ServiceError(f"{url} gave no reply in {failures} tries. The last error: {fault}") from None
                backoff = 2 ** (failures - 1) * random.uniform(0.5, 1)
                wait = min(_LONGEST_WAIT, backoff if fault.retry_after is None else fault.retry_after)
                progress(f"trying again in {wait:.0f} s: {fault}")
                sleep(wait)

    def close(self) -> None:
        """Requests end with the process."""

    def _request(self, prompt: str, exchange: ToolExchange) -> dict[str, Any]:
        """Only what the user set is sent: many models refuse a setting even at its default."""
        content = marked(prompt, self._cache_mark, "input_text" if self._responses_api else "text")
        options, messages = self._options, [{"role": "user", "content": content}]
        request: dict[str, Any] = {
            "model": options.model,
            "stream": self._streams or None,
            "temperature": options.temperature,
            "top_p": options.top_p,
        }
        if self._offers_tools:
            messages += exchange.messages(self._responses_api)
            request |= exchange.offer(self._responses_api)
        if self._responses_api:
            effort = options.reasoning_effort and {"effort": options.reasoning_effort}
            request |= {"input": messages, "max_output_tokens": options.reply_tokens, "reasoning": effort}
            request["store"] = False  # or else the provider keeps the user's source
        else:
            request |= {
                "messages": messages,
                self._limit_name: options.reply_tokens,
                "reasoning_effort": options.reasoning_effort,
            }
            request["stream_options"] = {"include_usage": True} if self._asks_for_usage and self._streams else None
        return {name: value for name, value in request.items() if value is not None}

    def _adapt(self, fault: Fault) -> None:
        if fault.status not in (400, 404, 422):
            return
        if self._options.api == "auto" and ("v1/responses" in fault.text or "Responses API" in fault.text):
            self._responses_api = True
        elif "max_completion_tokens" in fault.text and "context" not in fault.text:
            self._limit_name = "max_completion_tokens"
        elif self._cache_mark and re.search(r"cache|\bcontent\b", fault.text):
            self._cache_mark = {}
        elif self._offers_tools and re.search(r"\btool|function.call", fault.text, re.IGNORECASE):
            self._offers_tools = False
        elif "stream_options" in fault.text:
            self._asks_for_usage = False
        elif re.search(r"\bstream(ing)?\b", fault.text, re.IGNORECASE):
            self._streams = False

    async def _within_deadline(self, request: dict[str, Any], progress: Progress) -> Reply:
        try:
            return await asyncio.wait_for(self._send(request, progress), self._options.reply_timeout)
        except asyncio.TimeoutError:
            raise Fault(f"no complete reply in {self._options.reply_timeout:g} s (see --reply-timeout)") from None
        except openai.APIStatusError as error:
            header = error.response.headers.get("retry-after", "")
            wait = float(header) if re.fullmatch(r"\d+(\.\d+)?", header) else None
            raise Fault(error.body or error.message, error.status_code, wait) from None
        except Fault:
            raise
        except Exception as error:  # a broken connection, in the terms of whichever HTTP library the client uses
            raise Fault(f"{type(error).__name__}: {error} {error.__cause__ or ''}") from None

    async def _send(self, request: dict[str, Any], progress: Progress) -> Reply:
        gatherer = Gatherer()
        # The client insists on a key, though local servers need none.
        async with openai.AsyncOpenAI(
            api_key=self._key or "none", base_url=self._url, max_retries=0, timeout=None
        ) as client:
            api: Any = client.responses if "input" in request else client.chat.completions
            async with api.with_streaming_response.create(**request) as response:
                async for message in _messages(response):
                    if message == "[DONE]":
                        return gatherer.reply
                    gatherer.take(_parsed(message))
                    progress(f"{gatherer.size:,} characters")
                    if gatherer.size > REPLY_BYTES:
                        return gatherer.reply
        if not gatherer.finished:
            raise Fault("the answer ended before the reply did")
        return gatherer.reply

    def _completed(self, reply: Reply) -> Reply:
        reply.text, reply.reasoning = without_keys(reply.text), without_keys(reply.reasoning)
        for call in reply.calls:
            call.arguments = without_keys(call.arguments)
        usage, prices = reply.usage, (self._options.input_price, self._options.output_price)
        if not usage.cost and usage.tokens and prices != (None, None):
            usage.cost = (usage.input_tokens * (prices[0] or 0) + usage.output_tokens * (prices[1] or 0)) / 1e6
        return reply


async def _messages(response: Any) -> AsyncIterator[str]:
    """A stream's events or, from a server that does not stream, its whole body. The client drops such a body."""
    body, streamed = bytearray(), False
    async for line in _lines(response):
        if line.startswith(b"data:"):
            streamed = True
            if data := line.removeprefix(b"data:").strip():
                yield data.decode(errors="replace")
        elif not streamed and not line.startswith((b":", b"event:")):
            body += line.strip()
            _check_size(body)
    if not streamed:
        yield body.decode(errors="replace")


async def _lines(response: Any) -> AsyncIterator[bytearray]:
    """The client's own `iter_lines` also splits at U+2028 and its like, which JSON strings may hold."""
    pending = bytearray()
    async for chunk in response.iter_bytes():
        pending += chunk
        _check_size(pending)
        if b"\n" in chunk:
            *lines, pending = pending.split(b"\n")
            for line in lines:
                yield line
    yield pending


def _check_size(message: bytearray) -> None:
    if len(message) > _MESSAGE_BYTES:
        raise Fault("its answer is far larger than any reply")


def _parsed(message: str) -> Any:
    try:
        return json.loads(message)
    except ValueError:
        if message.lstrip().startswith("<"):
            raise Fault("it answered with a web page. Does --base-url end in /v1?") from None
        raise Fault(f"its answer is not JSON: {message[:100]!r}") from None
