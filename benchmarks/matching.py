"""How the time to find and splice in a kernel grows with a network's depth. It needs no GPU, and compiles nothing."""

import time
from typing import Any

import torch
from torch import fx, nn

from agent.export.runtime.kernels import Kernel, architecture_of
from agent.export.runtime.splicing import splice
from agent.graph.blocks import load_source
from agent.graph.signatures import signature_of
from agent.report.console import say_table
from agent.store import bundled
from evaluator import Problem
from evaluator.source.axes import axes_of

DEPTHS = (1, 50, 500)  # the first also pays for what is done once


def measure(problem: Problem, kernel: Kernel, depth: int) -> list[str]:
    module, row = load_source(problem.source), [str(depth)]
    network = nn.Sequential(*(module.Model(*module.get_init_inputs()) for _ in range(depth))).eval()

    def backend(graph: fx.GraphModule, _: Any) -> Any:
        captured = time.process_time()
        replaced = sum(decision.replaced for decision in splice(graph, [(kernel, "")], frozen=False))
        seconds = time.process_time() - captured
        row.extend([str(replaced), f"{seconds:.2f}", f"{1e3 * seconds / depth:.1f}", f"{captured - start:.1f}"])
        return graph.forward

    torch.compiler.reset()
    start = time.process_time()
    with torch.no_grad():
        torch.compile(network, backend=backend)(*module.get_inputs())
    return row


def main() -> None:
    problem = Problem.load(bundled.PROBLEMS / "convnext_block.py", {"batch_size": 2, "size": 8, "channels": 16})
    signature = signature_of(problem, axes_of(problem.source), None, training=False)
    no_tf32 = {"conv": False, "matmul": False}
    source = f"{problem.source}\nModelNew = Model\n"  # which kernel it is makes no difference here
    kernel = Kernel(signature, source, "", architecture_of(torch.device("cpu")), no_tf32, {}, 1e-4)
    header = ["blocks", "replaced", "matching, CPU s", "a block, ms", "Dynamo's capture, CPU s"]
    say_table(header, [measure(problem, kernel, depth) for depth in DEPTHS], "markdown")


if __name__ == "__main__":
    main()
