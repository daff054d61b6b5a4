"""Tool calls that can take minutes. They run one at a time, and a client that can't wait that long polls for them."""

import asyncio
import math
import time
from collections.abc import Callable
from concurrent.futures import Executor, Future, wait
from dataclasses import dataclass
from typing import Any

from mcp.server.mcpserver import Context

from evaluator import UsageError

_PROGRESS_SECONDS = 2

Report = Callable[[str], None]  # names the stage that the work has reached
Answer = str | dict[str, Any]


@dataclass(frozen=True)
class _Call:
    id: str
    result: Future[Answer]
    stages: list[str]
    start: float


class Calls:
    """Keeps each call's result for as long as the server runs."""

    def __init__(self, queue: Executor) -> None:
        self._queue = queue
        self._calls: dict[str, _Call] = {}

    async def make(self, context: Context, work: Callable[[Report], Answer], wait_seconds: float | None) -> Answer:
        stages = ["waiting for the evaluator"]

        def begin() -> Answer:
            stages.append("reading the problem")
            return work(stages.append)

        call = _Call(f"call-{len(self._calls) + 1}", self._queue.submit(begin), stages, time.monotonic())
        self._calls[call.id] = call
        try:
            return await _wait(context, call, wait_seconds)
        except asyncio.CancelledError:
            call.result.cancel()  # it leaves the queue; one that has begun goes on, and can be polled
            raise

    async def poll(self, context: Context, call_id: str | None, wait_seconds: float) -> Answer:
        """Without an id, the latest call."""
        call = self._calls.get(call_id or f"call-{len(self._calls)}")
        if call is None:
            raise UsageError("This server has had no such call. Make it again.")
        if call.result.cancelled():
            raise UsageError(f"{call.id} was cancelled before it began. Make it again, with `wait_seconds`.")
        return await _wait(context, call, wait_seconds)


async def _wait(context: Context, call: _Call, seconds: float | None) -> Answer:
    """Report progress all the while, because some clients give up on a call that stays silent."""
    deadline = math.inf if seconds is None else time.monotonic() + seconds
    while not call.result.done():
        now = time.monotonic()
        if now >= deadline:
            return {"status": "running", "call": call.id, "stage": call.stages[-1], "seconds": round(now - call.start)}
        await context.report_progress(now - call.start, message=call.stages[-1])
        await asyncio.to_thread(wait, [call.result], min(_PROGRESS_SECONDS, deadline - now))
    return call.result.result()
