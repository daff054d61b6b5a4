"""Candidates that run an exported file under torch.compile or in a CUDA graph, so that the judge can test those too."""

from agent.search.session import Session
from evaluator import Verdict
from evaluator.source.axes import as_overrides, axes_of
from evaluator.source.constants import value_of

_HARNESS = """{text}

_kernel = KERNELS[{number}]
warnings.simplefilter("{on_fallback}", FallbackWarning)
{wrapper}

def ModelNew(*arguments):
    model = _patch_with(load_source(_kernel.signature.problem).Model(*arguments), [_kernel])
    direct, wrapped = model.forward, {{}}

    def forward(*inputs):
        if model.training != _kernel.signature.training:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return type(model).forward(model, *inputs)
        layouts = repr([(tensor.shape, tensor.stride()) for tensor in tensors_in(inputs)])
        if layouts not in wrapped:
            wrapped[layouts] = _wrap(direct, inputs)
        return wrapped[layouts](*inputs)

    model.forward = forward
    return model
"""
_COMPILED = """
def _wrap(function, inputs):
    torch._dynamo.config.recompile_limit = 64  # each set of frozen parameters is a graph
    return torch.compile(function, fullgraph=True, dynamic=False)
"""
# It is captured on zeros, so a launch that escapes the capture leaves no right answer behind.
_GRAPHED = """
def _wrap(function, inputs):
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
    return _judge(session, text=text, number=number, wrapper=_COMPILED, on_fallback="error")


def in_cuda_graph(session: Session, text: str, number: int, may_fall_back: bool) -> Verdict:
    return _judge(
        session, text=text, number=number, wrapper=_GRAPHED, on_fallback="ignore" if may_fall_back else "error"
    )


def _judge(session: Session, **fields: object) -> Verdict:
    """At the stated size alone: the kernel has been judged over its range already."""
    source = session.problem.source
    stated = {name: (value, value) for name in axes_of(source) if (value := value_of(source, name))}
    return session.evaluator.evaluate(
        session.problem.with_overrides(as_overrides(stated)), _HARNESS.format(**fields), session.settings
    )
