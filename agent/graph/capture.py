"""Runs PyTorch code on fake tensors, and records it as a flat graph of aten operators.

Recording happens in inference mode, where composite operators such as `linear`, `layer_norm` and `einsum` arrive
whole, and after autocast, so its casts are in the graph. In-place operators stay in place. Each node's `meta["val"]`
is its fake result. A tensor that is no input, such as a weight, is a `get_attr` node whose `meta["val"]` is that very
tensor.
"""

import logging
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


class Recorder(TorchDispatchMode):
    """Adds a node to `graph` for each operator that runs under `recording()`."""

    def __init__(self, fake_mode: FakeTensorMode, on_node: Callable[[fx.Node], None] = lambda _: None) -> None:
        super().__init__()
        self.graph, self._fake_mode, self._on_node = fx.Graph(), fake_mode, on_node
        self._nodes: dict[int, fx.Node] = {}  # by a tensor's id, which stays taken since the node holds the tensor

    @contextmanager
    def recording(self) -> Iterator[None]:
        # Fake mode logs each error that it raises, and the matcher tries shapes that may not fit on purpose.
        logger = logging.getLogger(FakeTensorMode.__module__)
        was_disabled, logger.disabled = logger.disabled, True
        try:
            with torch.inference_mode(), enable_python_dispatcher(), self._fake_mode, self:
                yield
        finally:
            logger.disabled = was_disabled

    def placeholder(self, like: torch.Tensor) -> torch.Tensor:
        """A new fake input, with that tensor's type and layout. Call it outside `recording()`."""
        with torch.inference_mode(), self._fake_mode:
            fake = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device)
        self._add(self.graph.placeholder(f"input_{len(self._nodes)}"), fake)
        return fake

    def node_of(self, tensor: torch.Tensor) -> fx.Node:
        if id(tensor) not in self._nodes:
            self._add(self.graph.create_node("get_attr", f"tensor_{len(self._nodes)}"), tensor)
        return self._nodes[id(tensor)]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Fake mode would really run some operators whose tensors are all real, such as `counter += 1`.
        given = args, kwargs or {}
        fakes = given if func is torch.ops.aten.lift_fresh.default else tree_map_only(torch.Tensor, self._fake, given)
        result = func(*fakes[0], **fakes[1])
        if tensors_in(result) or func._schema.is_mutable or torch.Tag.data_dependent_output in func.tags:
            args, kwargs = tree_map_only(torch.Tensor, self.node_of, given)
            node = self.graph.call_function(func)
            node.args, node.kwargs = tuple(args), kwargs  # set apart, or fx warns of symbolic sizes among them
            self._add(node, result)
            for index, item in enumerate(result if isinstance(result, tuple | list) else ()):
                self._add(self.graph.call_function(operator.getitem, (node, index)), item)
            if given[0] and result is fakes[0][0]:
                self._nodes[id(given[0][0])] = node
                return given[0][0]
        return result

    def _fake(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if isinstance(tensor, FakeTensor) else self._fake_mode.from_tensor(tensor, static_shapes=True)

    def _add(self, node: fx.Node, value: Any) -> fx.Node:
        node.meta["val"] = value
        if isinstance(value, torch.Tensor):
            self._nodes[id(value)] = node
        self._on_node(node)
        return node


def trace(function: Callable[..., Any], inputs: Sequence[Any]) -> tuple[fx.Graph, Any]:
    """The graph of `function(*inputs)`, and its result with a node in place of each tensor.

    `inputs` may be nested, and each tensor in it is a placeholder. Nothing is computed, and no tensor changes.
    """
    recorder = Recorder(FakeTensorMode(allow_non_fake_inputs=True))
    fakes = tree_map_only(torch.Tensor, recorder.placeholder, list(inputs))
    with recorder.recording():
        result = function(*fakes)
    recorder.graph.output([recorder.node_of(tensor) for tensor in tensors_in(result)])
    return recorder.graph, tree_map_only(torch.Tensor, recorder.node_of, result)


def arguments_of(node: fx.Node) -> dict[str, Any]:
    """An operator's arguments by name, in the schema's order and with its defaults."""
    schema = node.target._schema  # type: ignore[union-attr]
    given = dict(zip((argument.name for argument in schema.arguments), node.args, strict=False)) | node.kwargs
    return {argument.name: given.get(argument.name, argument.default_value) for argument in schema.arguments}


def written_by(node: fx.Node) -> list[fx.Node]:
    """The arguments that an operator overwrites."""
    if not isinstance(node.target, torch._ops.OpOverload):
        return []
    arguments = arguments_of(node)
    names = [each.name for each in node.target._schema.arguments if each.alias_info and each.alias_info.is_write]
    if arguments.get("training") or arguments.get("use_input_stats"):  # the schemas of norms don't declare these
        names += ["running_mean", "running_var"]
    return [leaf for leaf in tree_leaves([arguments.get(name) for name in names]) if isinstance(leaf, fx.Node)]


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]
