"""Candidates that run an exported file under torch.compile or in a CUDA graph, so that the judge can test those too."""

from agent.search.session import Session
from evaluator import Verdict

_HARNESS = """{text}

_kernel = KERNELS[{number}]
_factory = {factory}
warnings.simplefilter("{on_fallback}", FallbackWarning)
{wrapper}

def ModelNew(*arguments):
    model = _factory(*arguments)
    direct, wrapped = model.forward, {{}}

    def forward(*inputs):
        state = model.training, *(weight._version for weight in model.parameters())
        if model.training != _kernel.training:
            wrapped.clear()
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return direct(*inputs)
        if state not in wrapped:
            wrapped.clear()
            wrapped[state] = _wrap(direct, inputs)
        return wrapped[state](*inputs)

    model.forward = forward
    return model
"""
_PATCHED = "lambda *arguments, kind=load_source(_kernel.problem).Model: patch(kind(*arguments))"
_BARE = "load_source(_kernel.source).ModelNew"
_COMPILED = """
def _wrap(function, inputs):
    return torch.compile(function, fullgraph=True, dynamic=False)
"""
# It is captured on zeros, so a launch that escapes the capture leaves no right answer behind.
_GRAPHED = """
def _wrap(function, inputs):
    from torch.utils._pytree import tree_leaves, tree_map_only

    static, graph = tree_map_only(torch.Tensor, torch.zeros_like, inputs), torch.cuda.CUDAGraph()
    function(*static)
    with torch.cuda.graph(graph):
        output = function(*static)

    def replay(*inputs):
        for place, given in zip(tree_leaves(static), tree_leaves(inputs)):
            if torch.is_tensor(place):
                place.copy_(given)
        graph.replay()
        return tree_map_only(torch.Tensor, torch.clone, output)

    return replay
"""


def under_compile(session: Session, text: str, number: int) -> Verdict:
    """Fails on a graph break, and where the file's kernel of that number is not used."""
    return _judge(session, text=text, number=number, factory=_PATCHED, wrapper=_COMPILED, on_fallback="error")


def in_cuda_graph(session: Session, text: str, number: int, patched: bool) -> Verdict:
    """The patched module, which may fall back, or the kernel alone."""
    factory = _PATCHED if patched else _BARE
    return _judge(session, text=text, number=number, factory=factory, wrapper=_GRAPHED, on_fallback="ignore")


def _judge(session: Session, **fields: object) -> Verdict:
    return session.evaluator.evaluate(session.problem, _HARNESS.format(**fields), session.settings)
