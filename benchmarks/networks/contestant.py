"""One network under one compiler, in a process of its own, so that its memory and its caches are its own too."""

import os
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import torch
from torch._dynamo.exc import TorchDynamoException

from agent.model.backend import backend, replacements
from agent.model.checking import truth_of
from agent.model.subject import Subject
from agent.model.timings import Variant
from benchmarks.networks.workloads import maker_of
from evaluator.device.autotuning import tune_under
from evaluator.device.gpu_lock import Claim, GpuLock

OURS = "fusewright"
_WARM_UP_CALLS = 4  # a CUDA graph is recorded at the second or third


@contextmanager
def holding(gpu: str, claim: Claim) -> Iterator[None]:
    with closing(GpuLock(gpu)) as lock:
        lock.claim(claim)
        yield


class Contestant:
    def __init__(self, network: str, compiler: str, frozen: bool, workspace: str | None, cache: str | None) -> None:
        if cache:
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        torch._inductor.config.freezing = frozen
        self.gpu = str(torch.cuda.get_device_properties(0).uuid)
        torch.manual_seed(0)
        make = maker_of(network)
        with holding(self.gpu, "shared"), torch.device("cuda"):
            self._workload = make()
        if compiler == OURS:
            options: Any = {"mode": "reduce-overhead", "frozen": frozen, "workspace": workspace}
            self._compiled = torch.compile(self._workload.model, backend=backend, options=options)
        else:
            self._compiled = torch.compile(self._workload.model, mode=compiler)
        self._queued_seconds, self._holds_the_gpu = 0.0, False
        self._upstream: torch.Tensor | None = None
        tune_under(self._alone)

    def warm_up(self) -> dict[str, Any]:
        start = time.perf_counter()
        self._call()
        torch.cuda.synchronize()
        first_result = time.perf_counter() - start - self._queued_seconds
        with holding(self.gpu, "shared"):
            self._holds_the_gpu = True
            torch.cuda.reset_peak_memory_stats()  # tuning is over, and the CUDA graph is yet to be recorded
            for _ in range(_WARM_UP_CALLS):
                self._call()
            torch.cuda.synchronize()
            tensors = torch.cuda.max_memory_allocated()
            torch.cuda.empty_cache()  # what stays is the weights, the inputs and the CUDA graph's pool
            torch.cuda.reset_peak_memory_stats()
            self._call()  # for what it needs outside that pool, such as the parameters' gradients
            torch.cuda.synchronize()
        return {
            "gpu": self.gpu,
            "card": torch.cuda.get_device_name(),
            "first_result_s": first_result,
            "memory_mib": torch.cuda.max_memory_reserved() >> 20,
            "tensors_mib": tensors >> 20,
            "replaced": dict(Counter(each.kernel for each in replacements() if each.replaced)),
            "left": [str(each) for each in replacements() if not each.replaced],
        }

    def milliseconds(self, calls: int) -> float:
        self._call()  # the GPU has been another process's
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        for _ in range(calls):
            self._call()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / calls

    def objection(self) -> str:
        """Against the whole network in a higher precision, as `optimize` checks it. In training, gradients too."""
        subject = Subject(
            self._workload.model, self._workload.args, self._workload.kwargs, backward=self._workload.trains
        )
        with holding(self.gpu, "exclusive"), torch.no_grad():  # exclusive, since float64 takes much memory
            objection = truth_of(subject).objection(Variant(self._workload.model, self._compiled))
            torch.cuda.empty_cache()
        return objection

    def _call(self) -> None:
        workload = self._workload
        torch.compiler.cudagraph_mark_step_begin()
        with torch.set_grad_enabled(workload.trains):
            output = self._compiled(*workload.args, **workload.kwargs)
            if workload.trains:
                self._backpropagate(output)

    def _backpropagate(self, output: torch.Tensor) -> None:
        """From the loss, or else from one random gradient, so that no uncompiled loss is in the time."""
        if output.ndim and self._upstream is None:
            self._upstream = torch.randn_like(output)
        output.backward(self._upstream)
        for leaf in (*self._workload.model.parameters(), *self._workload.args):
            leaf.grad = None

    @contextmanager
    def _alone(self) -> Iterator[None]:
        if self._holds_the_gpu:  # within another, or in a late recompile: it must not wait for its own claim
            yield
            return
        asked = time.perf_counter()
        with holding(self.gpu, "exclusive"):
            self._queued_seconds += time.perf_counter() - asked
            self._holds_the_gpu = True
            try:
                yield
            finally:
                self._holds_the_gpu = False


_contestant: Contestant | None = None


def start(*arguments: Any) -> dict[str, Any]:
    global _contestant
    _contestant = Contestant(*arguments)
    try:
        return _contestant.warm_up()
    except TorchDynamoException as error:  # these hold frames, so they can't be sent to the parent
        raise RuntimeError(str(error)) from None


def ask(method: str, *arguments: Any) -> Any:
    return getattr(_contestant, method)(*arguments)
