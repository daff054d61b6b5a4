"""Counts a reference's work, on real tensors or on tensors that take no memory."""

import itertools
import math
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import flop_registry

from evaluator.device import policy
from evaluator.device.lazy_modules import with_lazy_inputs
from evaluator.errors import ProblemError
from evaluator.facts import Cost, Estimate
from evaluator.problem import Problem
from evaluator.runner.loading import blame_problem, load_problem
from evaluator.runner.messages import named_weights
from evaluator.runner.step import apart_from, call_once, noting_saved
from evaluator.settings import Settings

_SUMMING = ("sum", "mean", "var", "std", "norm", "loss", "dot", "avg_pool", "mv")
_SUMMING_ALONG = ("cumsum", "cumprod", "logcumsumexp", "_softmax", "_log_softmax")
_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm", "addbmm")
_GATHERING = ("embedding", "_embedding_bag", "_embedding_bag_forward_only", "index", "index_select", "gather", "take")


def size_of(value: Any) -> int:
    return sum(tensor.nbytes for tensor in _tensors(value))


def _tensors(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided]


class Meter(TorchDispatchMode):
    """Adds the work of every operator that runs under it to `cost`."""

    def __init__(self, cost: Cost) -> None:
        super().__init__()
        self.cost = cost
        self._made: set[int] = set()  # the storages that operators have made; any other is an input's or a weight's
        self._read: dict[int, dict[int, int]] = {}  # for each of those, the bytes read from each offset

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func.is_view:
            return result
        cost, name = self.cost, func.overloadpacket.__name__
        moved = size_of((args, kwargs, result))
        cost.traffic_bytes += moved
        cost.peak_bytes = max(cost.peak_bytes, moved)
        cost.longest_sum = max(cost.longest_sum, _sum_length(name, args, result))
        cost.has_half |= any(tensor.dtype in policy.HALF_TYPES.values() for tensor in _tensors(result))
        self._count_reads(func, args, result)
        if name in ("convolution", "convolution_backward"):
            cost.convolution_flops += flop_registry[func.overloadpacket](*args, **kwargs, out_val=result)
        elif name == "_cudnn_rnn":  # cuDNN's TF32 setting covers it; each weight is used once a token
            cost.convolution_flops += 2 * math.prod(args[0].shape[:-1]) * sum(weight.numel() for weight in args[1])
        elif name.startswith("_scaled_dot_product"):
            cost.product_flops += 2 * (args[0].numel() + result[0].numel()) * args[1].shape[-2]
        elif name in _PRODUCTS:
            cost.product_flops += 2 * _tensors(args)[-2].numel() * result.shape[-1]
        return result

    def _count_reads(self, func: Any, args: Any, result: Any) -> None:
        name = func.overloadpacket.__name__
        operands = _tensors(args[1:] if func._schema.is_mutable else args)
        if name.endswith("_like") or name.startswith("new_"):
            operands = []
        for position, tensor in enumerate(operands):
            storage = tensor.untyped_storage()
            if storage._cdata not in self._made:
                parts, offset = self._read.setdefault(storage._cdata, {}), int(tensor.storage_offset())
                before = min(sum(parts.values()), storage.nbytes())
                read = _bytes_read(name, args, result) if position == 0 else _distinct_bytes(tensor)
                parts[offset] = max(parts.get(offset, 0), read)
                self.cost.read_bytes += min(sum(parts.values()), storage.nbytes()) - before
        if not func._schema.is_mutable:
            self._made.update(tensor.untyped_storage()._cdata for tensor in _tensors(result))
            self.cost.written_bytes += size_of(result)


def _distinct_bytes(tensor: torch.Tensor) -> int:
    sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return min(tensor.nbytes, math.prod(sizes) * tensor.itemsize)


def _bytes_read(name: str, args: Any, result: Any) -> int:
    """Of an operator's first tensor. A lookup reads only the rows that it names, and a wide stride skips pixels."""
    source, *others = _tensors(args)
    whole = _distinct_bytes(source)
    if name in _GATHERING and others:
        indices = others[0]
        picked = indices.numel() if indices.is_meta else indices.unique().numel()
        if "embedding" in name:
            return min(whole, picked * source.shape[-1] * source.itemsize)
        return min(whole, size_of(result) * picked // max(1, indices.numel()))
    if name == "convolution" and not args[6]:
        windows = zip(args[1].shape[2:], itertools.cycle(args[3]))
        return int(whole * math.prod(min(1, window / stride) for window, stride in windows))
    return whole


def _sum_length(name: str, args: Any, result: Any) -> int:
    if name in _PRODUCTS:
        return _tensors(args)[-2].shape[-1]
    if name == "convolution":
        return args[1].numel() // result.shape[1]
    if name == "convolution_backward":  # a weight's gradient sums over the batch and the pixels
        return max(args[0].numel() // args[0].shape[1], args[2].numel() // args[1].shape[1])
    if name.startswith("nll_loss") and name.endswith("backward"):
        return 1
    # These two also return scalars that are no sums, which the rule at the end would take for very long ones.
    if name.startswith("_scaled_dot_product"):
        return max(args[1].shape[-2:])
    if name.startswith("nll_loss"):
        return args[1].numel()
    if name in _SUMMING_ALONG:
        return args[0].shape[args[1]] if args[0].ndim else 1
    if any(part in name for part in _SUMMING) and (sizes := [t.numel() for t in _tensors(result) if t.numel()]):
        return max(tensor.numel() for tensor in _tensors(args)) // min(sizes)
    return 1


def estimate(problem: Problem, settings: Settings) -> Estimate:
    cost, settings = Cost(), settings.model_copy(update={"device": "meta"})
    try:
        with torch.device("meta"), torch.no_grad(), blame_problem(problem, "does not run"):
            module = load_problem(problem)
            inputs = tree_map_only(torch.Tensor, lambda tensor: policy.cast(tensor, settings), module.get_inputs())
            cost.input_bytes = size_of(inputs)
            arguments = with_lazy_inputs(list(module.get_init_inputs() or []), module, problem.source)
            model = policy.construct(module.Model, arguments, 0, settings)
            cost.weight_bytes = size_of(named_weights(model))
            with Meter(cost), noting_saved() as saved:
                cost.output_bytes = size_of(call_once(model, list(inputs), settings.backward))
            cost.saved_values = sum(tensor.numel() for tensor in apart_from(saved, named_weights(model).values()))
    except ProblemError as error:
        return Estimate(cost=cost, error=str(error))
    return Estimate(cost=cost)
