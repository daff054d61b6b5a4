"""Says where in the model's module tree a place lies."""

from collections import Counter
from collections.abc import Iterable
from itertools import groupby

from torch import fx, nn

from agent.graph.regions import Place, common_start, module_calls
from agent.graph.regions_flow import Flow
from agent.model.costs import timed_calls
from agent.model.state import tensors_in, walk

_LAYERS_NAMED = 4


class Labels:
    """For one copy of the model. A function's modules are those that it reaches."""

    def __init__(self, model: nn.Module) -> None:
        self._modules: dict[int, tuple[str, nn.Module]] = {}
        self.weight_paths = {id(tensor): "" for tensor in tensors_in(model) if isinstance(tensor, nn.Parameter)}
        for root in walk(model):
            if isinstance(root, nn.Module) and id(root) not in self._modules:
                self._modules |= {id(module): (path, module) for path, module in root.named_modules()}
                self.weight_paths |= {id(t): path for path, t in (*root.named_parameters(), *root.named_buffers())}
        self._by_path = dict(self._modules.values())
        self._sizes: dict[int, Counter[tuple[str, ...]]] = {}

    def of(self, place: Place) -> list[str]:
        """One label for each call that the first example makes."""
        calls = timed_calls(place.flow.graph)
        if len(calls) == 1:
            return [self._from_calls(place)]
        # Behind a graph break, one graph serves every copy of a block, and only the weights tell them apart.
        owners = (
            [call.weight_paths[n].rpartition(".")[0] for n in place.sources if n in call.weight_paths] for call in calls
        )
        return [_chain(paths) or self._from_calls(place) for paths in owners]

    def _from_calls(self, place: Place) -> str:
        """The module, if the place is all of its work. Otherwise the layers of it that the place calls."""
        work = _work(place.flow, place.nodes) or [module_calls(node) for node in place.nodes]
        common = common_start(work)
        is_whole = self._work_in(place)[common] <= len(work)
        children = groupby((calls for calls in work if len(calls) > len(common)), key=lambda calls: calls[len(common)])
        layers = [self._path(common_start(calls)[-1]) for _, calls in children]
        if not is_whole and (chain := _chain(layers)):
            return chain
        path = self._path(common[-1]) if common else ""
        return f"{path or 'the model'} ({type(self._by_path[path]).__name__})"

    def _work_in(self, place: Place) -> Counter[tuple[str, ...]]:
        flow = place.flow
        if id(flow) not in self._sizes:
            work = _work(flow, flow.base)
            self._sizes[id(flow)] = Counter(calls[:depth] for calls in work for depth in range(len(calls) + 1))
        return self._sizes[id(flow)]

    def _path(self, call: str) -> str:
        """Dynamo names a call by its module's id, with a suffix from the second call on."""
        number = call.partition("@")[0]
        return self._modules[int(number)][0] if number.isdigit() and int(number) in self._modules else ""


def _work(flow: Flow, nodes: Iterable[fx.Node]) -> list[tuple[str, ...]]:
    """The module calls around each node that computes floats."""
    calls = (node for node in nodes if node.op.startswith("call") and flow.steps[node].is_float)
    return [module_calls(node) for node in calls if not flow.is_view(node)]


def _chain(paths: list[str]) -> str:
    """Such as `layers.0.norm > mlp`, in which the later names have the first one's parent."""
    paths = list(dict.fromkeys(filter(None, paths)))
    parent = len(common_start(tuple(path.split(".")[:-1]) for path in paths))
    names = [*paths[:1], *(".".join(path.split(".")[parent:]) for path in paths[1:])]
    return " > ".join(names if len(names) <= _LAYERS_NAMED else [*names[: _LAYERS_NAMED - 2], "...", names[-1]])
