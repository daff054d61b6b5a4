"""PyTorch code for the nodes that no kernel computes."""

from agent.fuser.ir.graph import Node
from agent.fuser.ir.operators import POINTWISE, REDUCTIONS

_FUNCTIONAL = "torch.nn.functional"


def to_torch(node: Node) -> str:
    """Code with `{0}` for the first of the node's `library_operands`, and so on."""
    if node.is_biased_gemm:
        return f"{_FUNCTIONAL}.linear({{0}}, {{1}}, {{2}})"
    return _pointwise(node) if node.is_pointwise else _code(node)


def _pointwise(node: Node) -> str:
    operands = node.library_operands

    def text(arg: Node) -> str:
        if arg not in operands:
            return f"float('{arg.detail}')"
        return f"{{{operands.index(arg)}}}" + ("" if arg.dtype.is_floating_point else ".float()")

    code = f"({POINTWISE[node.op].torch.format(*map(text, node.args))}).to({node.dtype})"
    return f"{code}.expand({list(node.shape)})" if node.op == "copy" else code


def _code(node: Node) -> str:
    detail, operands = node.detail, [f"{{{number}}}" for number in range(len(node.args))]
    if node.is_reduction:
        return REDUCTIONS[node.op].torch.format("{0}", list(detail))
    match node.op:
        case "scalar":
            return f"torch.full((), float('{detail}'), device=device)"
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
            window = f"{detail.kernel}, {detail.stride}, {detail.padding}"
            if node.op == "max_pool":
                window += f", {detail.dilation}"
            return f"{_FUNCTIONAL}.{node.op}{len(detail.kernel)}d({{0}}, {window})"
    return detail
