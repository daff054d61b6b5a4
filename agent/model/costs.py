"""Estimates how much time a kernel could recover in a region: what its baseline takes, less what the device needs."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any

import torch
from torch import fx

from agent.graph.observation import Captured, GraphCall
from agent.graph.regions import Place

_RUNS = 3
_HEAD_START_CYCLES = 300_000  # about 0.2 ms, in which the host queues the work, so that launching is not timed
_KERNEL_MS = {"cuda": 0.002, "cpu": 0.001}  # what even an empty kernel takes


class Costs:
    """Times nodes, and measures the device's rates once."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._on_gpu = device, device.type == "cuda"
        self._flops_per_ms: dict[torch.dtype, float] = {}

    def time_nodes(self, graph: Captured) -> None:
        """Fills in `Step.ms` for the first example's calls."""
        for call in timed_calls(graph):
            readings: dict[fx.Node, list[Callable[[], float]]] = defaultdict(list)

            def timed(node: fx.Node, run: Callable[[], Any], _: Any) -> Any:
                step = call.steps[node]  # noqa: B023
                if not node.op.startswith("call") or not (step.written or (step.has_tensors and not step.view_of)):
                    return run()
                result, reading = self._timed(run)
                readings[node].append(reading)  # noqa: B023
                return result

            for _ in range(_RUNS):
                graph.replay(call, timed)
            for node, own in readings.items():
                call.steps[node].ms = min(reading() for reading in own)

    def ms(self, work: Callable[[], Any]) -> float:
        return min(self._timed(work)[1]() for _ in range(_RUNS + 1))

    def eager_ms(self, place: Place) -> float:
        return sum(call.steps[node].ms for call in timed_calls(place.flow.graph) for node in place.nodes)

    def compiled_ms(self, place: Place) -> float:
        """torch.compile keeps the library's matmuls and convolutions, and makes one pass of the work between them."""
        total, flow = 0.0, place.flow
        for call in timed_calls(flow.graph):
            for is_heavy, group in groupby(place.nodes, key=lambda node: flow.steps[node].heavy > 0):
                between = Place(flow, tuple(group))
                eager = sum(call.steps[node].ms for node in between.nodes)
                total += eager if is_heavy else min(eager, self._one_pass_ms(between, call))
        return total

    def floor_ms(self, place: Place) -> float:
        total = 0.0
        for call in timed_calls(place.flow.graph):
            heavy = [call.steps[node] for node in place.nodes if call.steps[node].flops]
            arithmetic = sum(step.flops / self._rate(step.dtype or torch.float32) for step in heavy)
            total += max(arithmetic, self._one_pass_ms(place, call))
        return total

    def _one_pass_ms(self, place: Place, call: GraphCall) -> float:
        moved = _bytes(call, place.outputs)
        for source in place.sources:  # of a table that is only looked up in, little is read
            lookups = [user for user in place.flow.users[source] if call.steps[user].index_limits]
            moved += min(_bytes(call, [source]), _bytes(call, lookups or [source]))
        return _KERNEL_MS[self._device.type] + moved / self._bytes_per_ms

    @cached_property
    def _bytes_per_ms(self) -> float:
        source = torch.ones(2**26 if self._on_gpu else 2**21, device=self._device)
        target = torch.empty_like(source)
        return 2 * source.nbytes / self.ms(lambda: target.copy_(source))

    def _rate(self, dtype: torch.dtype) -> float:
        dtype = dtype if dtype.is_floating_point and dtype.itemsize > 1 else torch.float32
        if dtype not in self._flops_per_ms:
            size = 4096 if self._on_gpu else 256
            matrix = torch.randn(size, size, device=self._device).to(dtype)
            self._flops_per_ms[dtype] = 2 * size**3 / self.ms(lambda: matrix @ matrix.T)
        return self._flops_per_ms[dtype]

    def _timed(self, work: Callable[[], Any]) -> tuple[Any, Callable[[], float]]:
        """The result, and a function that gives the milliseconds. On a GPU it waits, so it is called later."""
        if not self._on_gpu:
            began = time.perf_counter()
            result = work()
            elapsed = 1e3 * (time.perf_counter() - began)
            return result, lambda: elapsed
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(_HEAD_START_CYCLES)
        start.record()
        result = work()
        end.record()

        def reading() -> float:
            end.synchronize()
            return start.elapsed_time(end)

        return result, reading


def timed_calls(graph: Captured) -> Sequence[GraphCall]:
    return [call for call in graph.calls if call.example == 0]


def _bytes(call: GraphCall, nodes: Iterable[fx.Node]) -> int:
    return sum(call.steps[node].nbytes for node in nodes)
