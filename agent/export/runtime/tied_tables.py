"""Adds an embedding's gradient into the one that a kernel makes for the same table, as for a tied head.

Left alone, Inductor sums the looked-up rows into a whole table of fp32 zeros, and adds the two gradients. That table is
the largest tensor in a step whose head keeps no logits, and nearly all of it stays zero.
"""

from inspect import signature
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from agent.export.runtime.custom_op import define_operator
from agent.export.runtime.step_matching import needs_gradient
from agent.export.runtime.step_ops import is_step
from agent.graph.dataflow import Dataflow


def join_lookups(module: fx.GraphModule, flow: Dataflow) -> None:
    """After splicing. A kernel then gets the table by way of the lookup, and so its gradient goes back that way."""
    graph = module.graph
    for lookup in graph.find_nodes(op="call_function", target=F.embedding):
        named = signature(F.embedding).bind(*lookup.args, **lookup.kwargs).arguments
        table, is_plain = named["weight"], not (named.get("scale_grad_by_freq") or named.get("sparse"))
        if table.op != "placeholder" or not is_plain or named.get("max_norm") is not None or not needs_gradient(lookup):
            continue
        kernels = [user for user in table.users if is_step(user) and user > lookup]
        if kernels and not any(flow.write_positions[storage] for storage in flow.storages[table]):
            with graph.inserting_before(lookup):
                arguments = named["input"], table, named.get("padding_idx")
                both: Any = fx.Proxy(graph.call_function(_LOOK_UP, arguments), fx.proxy.GraphAppendingTracer(graph))
                rows, passed_on = both[0].node, both[1].node
            lookup.replace_all_uses_with(rows, propagate_meta=True)
            graph.erase_node(lookup)
            kernels[0].replace_input_with(table, passed_on)
    module.recompile()


class _LookUp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, indices: torch.Tensor, table: torch.Tensor, padding: int | None) -> tuple[torch.Tensor, ...]:
        ctx.save_for_backward(indices)
        ctx.padding = padding
        return F.embedding(indices, table), table.detach()

    @staticmethod
    def backward(ctx: Any, of_rows: torch.Tensor, of_table: torch.Tensor) -> Any:
        indices, (count, width) = ctx.saved_tensors[0].reshape(-1), of_table.shape
        rows = of_rows.reshape(-1, width).to(torch.promote_types(of_rows.dtype, torch.float32))
        if ctx.padding is not None:
            rows = rows.masked_fill((indices == ctx.padding % count)[:, None], 0)
        # One of the places with the same index takes their whole sum, so a half type rounds it only once.
        places = torch.arange(indices.numel(), device=indices.device)
        leaders = places.new_zeros(count).index_put([indices], places)[indices]
        sums = torch.zeros_like(rows).index_put([leaders], rows, accumulate=True)
        return None, of_table.index_put([indices], sums.to(of_table.dtype), accumulate=True), None


def _look_up(indices: torch.Tensor, table: torch.Tensor, padding: int | None) -> Any:
    return _LookUp.apply(indices, table, padding)


_LOOK_UP = define_operator("look_up(Tensor indices, Tensor table, int? padding) -> (Tensor, Tensor)", _look_up)
