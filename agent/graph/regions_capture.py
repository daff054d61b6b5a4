"""Captures the Dynamo graphs that a model runs on some examples, and leaves no trace in Dynamo's caches."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import CodeType
from typing import Any

import torch
import torch._dynamo
import torch.fx.experimental._config as shape_config
from torch import fx
from torch._dynamo import convert_frame, eval_frame, pgo

from agent.graph.observation import Captured

Function = Callable[..., Any]
_RECOMPILES = 256  # frames behind a graph break are compiled once for each copy of the model


def capture(
    model: Function,
    examples: Sequence[Callable[[Function], Any]],
    shapes: Sequence[Sequence[torch.Size]],
    device: torch.device,
    paths: dict[int, str],
) -> list[Captured]:
    """Each example calls the function that it is given, on tensors of its `shapes`. `paths` names weights by their ids.

    With several examples, a first round lets Dynamo find the sizes that differ and make them symbols, and the graphs
    of the second round are kept.
    """
    graphs: list[Captured] = []
    observed: int | None = None

    def backend(module: fx.GraphModule, _: Any) -> Function:
        graphs.append(graph := Captured(module, device))
        return lambda *given: module(*given) if observed is None else graph.observe(given, observed, paths)

    def generality(number: int) -> tuple[int, int]:
        return -sum(shape.count(1) for shape in shapes[number]), sum(shape.numel() for shape in shapes[number])

    # The second call is the first with symbols. It is traced best on the largest example, with the fewest sizes of 1.
    ranked = sorted(range(len(examples)), key=generality)
    least_general, others = ranked[:1], ranked[:0:-1]
    compiled = compile_anew(model, backend=backend, dynamic=None if len(examples) > 1 else False)
    # Without this, an example with a batch of 1 would get a graph of its own.
    any_size = shape_config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]
    with any_size, torch._dynamo.config.patch(specialize_float=True):
        for number in [*least_general, *others] if others else ():
            examples[number](compiled)
        for observed, example in enumerate(examples):  # noqa: B007
            example(compiled)
    return [graph for graph in graphs if graph.calls]


def compile_anew(model: Function, **options: Any) -> Function:
    """torch.compile, through a code object of its own. Dynamo keeps its graphs and their number by code object."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return model(*args, **kwargs)

    call.__code__ = call.__code__.replace()
    return torch.compile(call, **options)


@contextmanager
def temporary_compilation() -> Iterator[None]:
    """What is compiled inside is forgotten afterwards, so it uses up none of the user's own recompilations."""
    in_use = {id(code) for code in _codes_seen() if eval_frame._debug_get_cache_entry_list(code)}
    states = set(pgo.get_code_state())
    try:
        with torch._dynamo.config.patch(recompile_limit=_RECOMPILES, accumulated_recompile_limit=4 * _RECOMPILES):
            yield
    finally:
        for code in _codes_seen():
            if id(code) not in in_use:
                eval_frame.reset_code(code)
        for key in set(pgo.get_code_state()) - states:
            del pgo.get_code_state()[key]


def _codes_seen() -> list[CodeType]:
    return [code for reference in convert_frame.input_codes.seen if (code := reference()) is not None]
