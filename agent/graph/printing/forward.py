"""Prints a region's nodes as the body of forward(), with nested calls, infix operators and few names."""

import ast
import math
import re
from collections import Counter
from typing import Any

import torch
from torch import fx

from agent.graph.observation import public_name
from agent.graph.printing.sizes import Sizes, Unprintable, unused_name
from agent.graph.printing.stand_ins import operator_name
from agent.graph.printing.weights import Weights
from agent.graph.regions import Place
from agent.graph.regions_flow import ordinary_form

_INFIX = {
    "add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**", "matmul": "@",
    "and_": "&", "or_": "|", "xor": "^", "lshift": "<<", "rshift": ">>",
    "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=",
}  # fmt: skip
_PREFIX = {"neg": "-", "pos": "+", "invert": "~"}
_TAKE_A_SHAPE = ("view", "reshape", "expand")
_OFF_BY_DEFAULT = ("inplace", "dropout_p", "is_causal", "enable_gqa", "ceil_mode", "return_indices")
_NAMED_BY_OPERATOR = {"mean": "mean", "var": "variance", "softmax": "weights", "cos": "cos", "sin": "sin"}
_LONGEST_NESTED = 60  # characters of an expression that is still written inside the next one


class Forward:
    """`inputs` has the names of forward()'s arguments."""

    def __init__(self, place: Place, inputs: dict[fx.Node, str], sizes: Sizes, weights: Weights) -> None:
        self._place, self._flow, self._sizes, self._weights = place, place.flow, sizes, weights
        self._inputs, self._outputs = inputs, place.outputs
        self._reads: Counter[fx.Node] = Counter(self._outputs)  # those still to be printed
        self._size_texts: dict[fx.Node, str] = {}
        for number, node in enumerate(place.nodes):
            for operand in _nodes_in((node.args, node.kwargs)):
                if self._flow.steps[operand].has_tensors:
                    self._reads[self._flow.resolve(operand)] += 1
                else:
                    self._size_texts[operand] = sizes.in_forward(_traced_size(operand), place.nodes[:number])
        # An in-place operator makes the order of statements matter, and lets one tensor have several names.
        self._keeps_order = any(self._flow.overwrites(node) for node in place.nodes)
        self._variables = dict(inputs)  # of the values that are still needed
        self._nested: dict[fx.Node, tuple[str, list[fx.Node]]] = {}  # each with the variables that it reads
        self._reading: list[fx.Node] = []
        self._statements: list[tuple[fx.Node | None, str, str]] = []  # the result, its name, and the code

    @property
    def device(self) -> str:
        holders = [*self._inputs.values(), *(f"self.{path}" for path in self._weights.by_path)]
        if not holders:
            raise Unprintable("it takes no tensor")
        return f"{holders[0]}.device"

    def lines(self) -> list[str]:
        for node in self._place.nodes:
            self._add(node)
        self._statements.append((None, "", f"return {', '.join(map(self._code, self._outputs))}"))
        used = set(re.findall(r"(?<![.\w])\w+", " ".join(code for *_, code in self._statements)))
        lines = [line for node, name in self._inputs.items() for line in self._size_reads(node, name, used)]
        for result, name, code in self._statements:
            lines.append(_tidy(f"{name} = {code}" if name else code))
            lines += self._size_reads(result, name, used) if result else []
        return lines

    def _size_reads(self, node: fx.Node, variable: str, used: set[str]) -> list[str]:
        """Sizes come from shapes and not from the file's constants, so that one instance serves every size."""
        read = {dim: name for name, (source, dim) in self._sizes.read_from.items() if source is node and name in used}
        if len(read) <= 1:
            return [f"{name} = {variable}.shape[{dim}]" for dim, name in read.items()]
        return [
            f"{', '.join(read.get(dim, '_') for dim in range(len(self._flow.steps[node].shape)))} = {variable}.shape"
        ]

    def _add(self, node: fx.Node) -> None:
        self._reading = []
        code, wish = _tidy(self._call(node)), self._wished_name(node)
        gives_size = any(source is node for source, _ in self._sizes.read_from.values())
        stands_alone = wish or gives_size or self._keeps_order or len(code) > _LONGEST_NESTED
        is_last = node is self._place.nodes[-1] and self._outputs == [node] and not self._keeps_order
        if self._reads[node] == 1 and (is_last or not (stands_alone or self._ends_a_step(node))):
            self._nested[node] = code, self._reading
            return
        for operand in self._reading:
            self._reads[operand] -= 1
            if not self._reads[operand] and operand not in self._inputs:
                del self._variables[operand]
        name = ""
        if self._reads[node]:
            taken = {*self._variables.values(), *self._sizes.read_from}
            name = unused_name(wish or next((each for each in "yzuw" if each not in taken), "y"), taken)
            self._variables[node] = name
        self._statements.append((node, name, code))

    def _ends_a_step(self, node: fx.Node) -> bool:
        """Each matmul or convolution begins a line, which then takes in the elementwise work after it."""
        users = self._flow.users[node]
        return node in self._outputs or (bool(self._flow.steps[users[0]].heavy) and not self._flow.is_view(node))

    def _wished_name(self, node: fx.Node) -> str:
        for user in self._flow.users[node]:
            if "scaled_dot_product" in operator_name(user) and user in self._place.nodes:
                operands = [self._flow.resolve(each) for each in _nodes_in(user.args[:3])]
                if node in operands:
                    return "qkv"[operands.index(node)]
        return _NAMED_BY_OPERATOR.get(operator_name(node), "") if self._reads[node] > 1 else ""

    def _call(self, node: fx.Node) -> str:
        if layer := self._weights.name_of(node):
            return f"{layer}({self._code(node.args[0])})"
        form = ordinary_form(node) if node in self._flow.functional else None
        name, keywords = form or (public_name(node) or "", dict(node.kwargs))
        if name == "getattr":
            return f"{self._code(node.args[0])}.{node.args[1]}"
        if name in _TAKE_A_SHAPE and not keywords and not isinstance(node.args[1], torch.dtype):
            # In another arithmetic, the operator before may give other strides, which `view` would refuse.
            return f"{self._code(node.args[0])}.{'reshape' if name == 'view' else name}({self._shape(node)})"
        arguments = [self._code(argument) for argument in node.args]
        if name.startswith("operator.") and (infix := _infix(name.removeprefix("operator."), arguments)):
            return infix
        kept = {
            key: value for key, value in keywords.items() if (value if key in _OFF_BY_DEFAULT else value is not None)
        }
        arguments += [f"{key}={self._code(value)}" for key, value in kept.items()]
        if node.op == "call_method":
            return f"{arguments[0]}.{name}({', '.join(arguments[1:])})"
        return f"{name}({', '.join(arguments)})"

    def _shape(self, node: fx.Node) -> str:
        first: Any = node.args[1]
        sizes = first if isinstance(first, tuple | list) else node.args[1:]
        shape = self._flow.steps[node].shape
        names = [
            self._sizes.leading(shape, dim) if type(size) is int and size > 0 else None
            for dim, size in enumerate(sizes)
        ]
        return ", ".join(name or self._code(size) for name, size in zip(names, sizes, strict=True)) or "()"

    def _code(self, value: Any) -> str:
        """In parentheses wherever they might be needed."""
        if isinstance(value, fx.Node):
            return (
                f"({self._size_texts[value]})" if value in self._size_texts else self._tensor(self._flow.resolve(value))
            )
        if isinstance(value, list):
            return f"[{', '.join(map(self._code, value))}]"
        if isinstance(value, tuple):
            return f"({''.join(f'{self._code(item)}, ' for item in value)})"
        if isinstance(value, slice):
            return f"slice({', '.join(map(self._code, (value.start, value.stop, value.step)))})"
        if isinstance(value, torch.device):
            return self.device
        if isinstance(value, float) and not math.isfinite(value):
            return "torch.nan" if math.isnan(value) else "torch.inf" if value > 0 else "(-torch.inf)"
        if isinstance(value, torch.dtype | torch.memory_format | torch.layout):
            return str(value)
        if value is Ellipsis:
            return "..."
        if value is None or type(value) in (bool, int, float, complex, str):
            return f"({value!r})"
        raise Unprintable(f"it passes a {type(value).__name__} to an operator")

    def _tensor(self, node: fx.Node) -> str:
        if node in self._nested:
            code, variables = self._nested.pop(node)
            self._reading += variables
            return f"({code})"
        if node in self._variables:
            self._reading.append(node)
            return self._variables[node]
        return str(self._weights.name_of(node))


def _nodes_in(arguments: Any) -> list[fx.Node]:
    found: list[fx.Node] = []
    fx.node.map_arg(arguments, found.append)  # type: ignore[arg-type]
    return found


def _traced_size(node: fx.Node) -> Any:
    size = node.meta.get("example_value")
    if not isinstance(size, int | float | torch.SymInt | torch.SymFloat | torch.SymBool):
        raise Unprintable(f"it passes a {type(size).__name__} to an operator")
    return size


def _infix(name: str, operands: list[str]) -> str | None:
    if name in _INFIX:
        return f" {_INFIX[name]} ".join(operands)
    if name in _PREFIX:
        return _PREFIX[name] + operands[0]
    if name in ("getitem", "setitem"):
        return " = ".join([f"{operands[0]}[{operands[1]}]", *operands[2:]])
    return None


class _Slices(ast.NodeTransformer):
    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        def as_slice(item: ast.expr) -> ast.expr:
            if isinstance(item, ast.Call) and isinstance(item.func, ast.Name) and item.func.id == "slice":
                return ast.Slice(*(None if ast.unparse(end) == "None" else end for end in item.args))
            return item

        self.generic_visit(node)
        if isinstance(node.slice, ast.Tuple):
            node.slice.elts = list(map(as_slice, node.slice.elts))
        node.slice = as_slice(node.slice)
        return node


def _tidy(code: str) -> str:
    """Without needless parentheses, and with `a:b` for `slice(a, b, None)`."""
    if code.startswith("return "):
        return "return " + ", ".join(ast.unparse(each) for each in _items(_tidy(code.removeprefix("return "))))
    return ast.unparse(_Slices().visit(ast.parse(code)))


def _items(code: str) -> list[ast.expr]:
    value = ast.parse(code, mode="eval").body
    return value.elts if isinstance(value, ast.Tuple) else [value]
