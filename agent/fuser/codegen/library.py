"""PyTorch code for the nodes that no kernel computes."""

from agent.fuser.ir.graph import Node
from agent.fuser.ir.operators import POINTWISE, REDUCTIONS

_FUNCTIONAL = "torch.nn.functional"


def is_biased_gemm(node: Node) -> bool:
    """The library adds a product's bias for nothing, so that alone is no reason for a kernel."""
    return (
        node.op == "add"
        and node.args[0].op == "linear"
        and (node.args[1].shape == node.shape[-1:] and node.args[1].dtype == node.args[0].args[0].dtype == node.dtype)
    )


def to_torch(node: Node) -> tuple[str, list[Node]]:
    """Code with `{0}` for operand 0, and the operands."""
    if is_biased_gemm(node):
        return f"{_FUNCTIONAL}.linear({{0}}, {{1}}, {{2}})", [*node.args[0].args, node.args[1]]
    if node.is_pointwise:
        return _pointwise(node)
    return _code(node), list(node.args)


def _pointwise(node: Node) -> tuple[str, list[Node]]:
    operands = list(dict.fromkeys(arg for position, arg in enumerate(node.args) if arg.op != "scalar" or position == 0))
    texts = [f"{{{operands.index(arg)}}}" if arg in operands else f"float('{arg.detail}')" for arg in node.args]
    texts = [text + ".float()" * (not arg.dtype.is_floating_point) for text, arg in zip(texts, node.args, strict=True)]
    expand = f".expand({list(node.shape)})" * (node.op == "copy")
    return f"({POINTWISE[node.op].torch.format(*texts)}).to({node.dtype}){expand}", operands


def _code(node: Node) -> str:
    detail, operands = node.detail, [f"{{{number}}}" for number in range(len(node.args))]
    if node.is_reduction:
        return REDUCTIONS[node.op].torch.format("{0}", list(detail))
    match node.op:
        case "scalar":
            return f"torch.tensor(float('{detail}'), device=device)"
        case "reshape":
            return f"{{0}}.reshape({list(node.shape)})"
        case "permute":
            return f"{{0}}.permute({list(detail)})"
        case "slice":
            dim, start, step = detail
            return f"{{0}}[{':, ' * dim}{start}:{start + step * node.shape[dim]}:{step}]"
        case "cat":
            return f"torch.cat([{', '.join(operands)}], {detail})"
        case "joined":
            return f"torch.cat([{', '.join(f'{operand}.to({node.dtype})' for operand in operands)}], -1)"
        case "cumsum":
            return f"{{0}}.cumsum({detail[0]})"
        case "linear" if node.dtype != node.args[0].dtype:
            return f"torch.mm({{0}}, {{1}}.T, out_dtype={node.dtype})"
        case "linear":
            return f"{_FUNCTIONAL}.linear({{0}}, {{1}})"
        case "conv":
            geometry = (
                detail.stride,
                detail.padding,
                detail.dilation,
                detail.transposed,
                detail.output_padding,
                detail.groups,
            )
            return f"torch.convolution({{0}}, {{1}}, None, {', '.join(map(str, geometry))})"
        case "max_pool" | "avg_pool":
            geometry = (detail.kernel, detail.stride, detail.padding) + (detail.dilation,) * (node.op == "max_pool")
            return f"{_FUNCTIONAL}.{node.op}{len(detail.kernel)}d({{0}}, {', '.join(map(str, geometry))})"
    return detail
