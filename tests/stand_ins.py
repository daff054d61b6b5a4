"""Kernels that are their problem's own code and count their calls, for tests of matching and of the runtime."""

import torch
from sources import problem_text

from agent.export.runtime.kernels import Kernel, architecture_of
from agent.export.runtime.splicing import splice
from agent.graph.blocks import load_source
from agent.graph.signatures import signature_of
from evaluator import Problem

COUNTING = """
CALLS = []


class ModelNew(Model):
    def forward(self, *inputs):
        CALLS.append([tuple(each.shape) for each in inputs if torch.is_tensor(each)])
        return {result}
"""


def kernel_for(layers, forward, inputs, arguments="x", axes=None, dtype=None, result="super().forward(*inputs)"):
    axes = axes or {}
    top = "".join(f"{name} = {low}\n" for name, (low, _) in axes.items())
    problem = Problem(name="block", text=problem_text(layers, forward, inputs, arguments, top))
    signature = signature_of(problem, axes, dtype, training=False)
    source = problem.source + COUNTING.format(result=result)
    no_tf32 = {"conv": False, "matmul": False}
    return Kernel(signature, source, "", architecture_of(torch.device("cpu")), no_tf32, {}, 1e-3)


def calls_of(kernel):
    return load_source(kernel.source).CALLS


class Spliced:
    """A function under Dynamo, with the kernels spliced in and nothing else compiled."""

    def __init__(self, function, *kernels, frozen=False, **options):
        self.decisions, self.graphs = [], []

        def backend(graph, _):
            self.decisions += splice(graph, [(kernel, "") for kernel in kernels], frozen)
            self.graphs.append(graph)
            return graph.forward

        torch.compiler.reset()
        self._function, self._kernels = function, kernels
        self._compiled = torch.compile(function, backend=backend, **options)

    def check(self, *inputs, tolerance=1e-4):
        """Compares with the plain function, inputs and layouts included, and returns how many kernels ran."""
        with torch.no_grad():
            self._compiled(*(each.clone() for each in inputs))
            before = sum(len(calls_of(kernel)) for kernel in self._kernels)
            ours, theirs = ([each.clone() for each in inputs] for _ in range(2))
            got, wanted = (self._compiled(*ours), ours), (self._function(*theirs), theirs)
        torch.testing.assert_close(got, wanted, atol=tolerance, rtol=tolerance)
        return sum(len(calls_of(kernel)) for kernel in self._kernels) - before
