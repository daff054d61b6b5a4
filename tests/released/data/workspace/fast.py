"""Fused kernels, verified and written by fusewright. This file needs torch, and no fusewright.

    model = patch(model).eval()
    with torch.no_grad():
        output = model(inputs)

Under any conditions but those in KERNELS and SWAPS, or when gradients are needed, the original forward runs.
"""

import copy
import hashlib
import itertools
import linecache
import sys
import torch
import warnings
import weakref
from collections.abc import Callable
from collections.abc import Iterator
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from math import inf
from torch import fx
from types import MethodType
from types import ModuleType
from typing import Any


# A template is a nest of tuples, lists, dictionaries and plain values, with a Layout in place of each tensor.

PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
ALIGNMENT = 64  # kernels are verified on aligned tensors, and may rely on that


@dataclass(frozen=True)
class Layout:
    dtype: torch.dtype
    device: str
    shape: tuple[int, ...]
    stride: tuple[int, ...]

    def fits(self, value: Any) -> bool:
        if type(value) not in PLAIN_TENSORS or value.layout != torch.strided or value.is_nested:
            return False
        alike = value.dtype == self.dtype and value.device.type == self.device and value.shape == self.shape
        return alike and self._has_strides(value)

    def empty(self, device: torch.device) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device=device)

    def conform(self, tensor: torch.Tensor) -> torch.Tensor:
        if self._has_strides(tensor) and not tensor.data_ptr() % ALIGNMENT:
            return tensor
        return self.empty(tensor.device).copy_(tensor)

    def _has_strides(self, tensor: torch.Tensor) -> bool:
        if tensor.stride() == self.stride:
            return True
        return all(size < 2 or tensor.stride(dim) == self.stride[dim] for dim, size in enumerate(self.shape))


def matches(value: Any, template: Any) -> bool:
    if isinstance(template, Layout):
        return template.fits(value)
    if isinstance(template, dict):
        alike = isinstance(value, dict) and len(value) == len(template)
        return alike and all(key in value and matches(value[key], part) for key, part in template.items())
    if isinstance(template, (tuple, list)):
        alike = isinstance(value, (tuple, list)) and len(value) == len(template)
        return alike and all(matches(value[index], part) for index, part in enumerate(template))
    return isinstance(value, type(template)) and value == template


def gather(value: Any, template: Any) -> list[Any]:
    """What stands in the places of the template's layouts."""
    if isinstance(template, Layout):
        return [value]
    if isinstance(template, dict):
        return [leaf for key, part in template.items() for leaf in gather(value[key], part)]
    if isinstance(template, (tuple, list)):
        return [leaf for index, part in enumerate(template) for leaf in gather(value[index], part)]
    return []


def fill(template: Any, tensors: Iterator[Any]) -> Any:
    if isinstance(template, Layout):
        return next(tensors)
    if isinstance(template, dict):
        return {key: fill(part, tensors) for key, part in template.items()}
    if isinstance(template, (tuple, list)):
        return type(template)([fill(part, tensors) for part in template])
    return template


def layouts_in(template: Any) -> list[Layout]:
    return gather(template, template)


def made_up(layout: Layout, device: torch.device) -> torch.Tensor:
    """Values that any operator can take."""
    tensor = layout.empty(device)
    dense = tensor.as_strided([tensor.untyped_storage().nbytes() // tensor.itemsize], [1])
    if tensor.is_floating_point():
        dense.uniform_(generator=torch.Generator(device).manual_seed(0))
    else:
        dense.fill_(tensor.dtype == torch.bool)
    return tensor


# What was verified, as data.

@dataclass(frozen=True)
class Kernel:
    source: str  # defines ModelNew
    problem: str | None  # gives its constructor's arguments; without one, those are the weights
    evidence: str
    architecture: str
    tf32: dict[str, bool]  # for "conv" and "matmul", where they matter
    training: bool
    inputs: Any  # templates
    outputs: Any
    weights: dict[str, Layout]
    partners: dict[str, str]  # ModelNew's names for the weights that may have any value
    fixed: dict[str, str]  # the digests of those that may not
    updated: tuple[str, ...]  # those that a call changes
    tolerance: float  # relative, in norm
    any_stream: bool = True  # else it follows only a GPU's default stream


@dataclass(frozen=True)
class Outline:
    """One module, without its weights' values."""

    kind: str
    training: bool
    holds: tuple[str, ...]
    settings: dict[str, Any]

    def difference(self, module: torch.nn.Module, any_kind: bool = False) -> str:
        if not any_kind and type(module).__name__ != self.kind:
            return f"is a {type(module).__name__}, not a {self.kind}"
        if holdings(module) != self.holds:
            return f"holds {list(holdings(module))}, not {list(self.holds)}"
        for name, value in self.settings.items():
            if not matches(vars(module).get(name, value), value):
                return f"has {name}={vars(module)[name]!r}, not {value!r}"
        return ""


@dataclass(frozen=True)
class Swap:
    """A kernel in place of a module's forward, or of a chain of operations in it."""

    kernel: Kernel
    path: str | None  # of the module; without one, wherever the outlines fit
    chain: tuple[str, ...]
    outlines: dict[str, Outline]  # of the module and all that the kernel replaces in it
    weights: tuple[str, ...]  # the module's names for the kernel's
    call: Any  # templates
    returns: Any
    when_compiled: bool = True  # else torch.compile is faster alone

    def difference(self, owner: torch.nn.Module, any_kind: bool = False) -> str:
        for path, outline in self.outlines.items():
            try:
                found = outline.difference(owner.get_submodule(path), any_kind and not path)
            except AttributeError:
                found = "is missing"
            if found:
                return f"{'.'.join(filter(None, [self.path, path])) or 'the module'} {found}"
        return ""


def holdings(module: torch.nn.Module) -> tuple[str, ...]:
    held: dict[str, Any] = {**module._modules, **module._parameters, **module._buffers}
    return tuple(sorted(name for name, value in held.items() if value is not None))


def tensor_digest(tensor: torch.Tensor) -> str:
    data = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8)
    digest = hashlib.sha256()
    for piece in data.split(2**20):  # NumPy would be quicker, but torch can be installed without it
        digest.update(bytes(piece.tolist()))
    return digest.hexdigest()


def architecture_of(device: torch.device) -> str:
    if device.type == "cuda":
        return "sm_{}{}".format(*torch.cuda.get_device_capability(device))
    return torch.backends.cpu.get_cpu_capability()


def allows_tf32(operator: str, device: torch.device) -> bool:
    backends: Any = torch.backends
    library = backends.mkldnn if device.type == "cpu" else backends.cudnn if operator == "conv" else backends.cuda
    return getattr(library, operator).fp32_precision in ("tf32", "bf16")


# A twin is a kernel's ModelNew, with the weights of the module that it stands in for.

CONSTRUCTION_SEED = 42  # as when it was verified


def load_source(source: str) -> ModuleType:
    name = f"fused_kernel_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    if name not in sys.modules:
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = file = f"{name}.py"
        linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)  # Triton reads it there
        try:
            exec(compile(source, file, "exec", dont_inherit=True), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def can_share(weight: torch.Tensor) -> bool:
    return not (weight.is_inference() or weight.data_ptr() % ALIGNMENT)


def construct_twin(kernel: Kernel, weights: list[torch.Tensor], device: torch.device) -> torch.nn.Module:
    with torch.random.fork_rng(devices=[device] * (device.type == "cuda")), torch.device("cpu"):
        factory = load_source(kernel.source).ModelNew
        if kernel.problem is None:
            arguments = [w.detach() if can_share(w) else w.clone() for w in weights]
        else:
            make_arguments = load_source(kernel.problem).get_init_inputs
            torch.default_generator.manual_seed(CONSTRUCTION_SEED)
            arguments = make_arguments() or []
        torch.default_generator.manual_seed(CONSTRUCTION_SEED)
        twin = factory(*arguments)
    types = {layout.dtype for layout in layouts_in([kernel.inputs, kernel.weights]) if layout.dtype.is_floating_point}
    half = types.pop() if types in ({torch.float16}, {torch.bfloat16}) else None
    twin.to(device, half)
    return twin if kernel.training else twin.eval()


def give_weights(twin: torch.nn.Module, kernel: Kernel, weights: list[torch.Tensor]) -> None:
    """It shares their memory where it can. Either way it sees a new `_version`, and renews what it derives."""
    own = dict([*twin.named_parameters(), *twin.named_buffers()])
    for name, weight in zip(kernel.weights, weights, strict=True):
        partner = own.get(kernel.partners.get(name, ""))
        if partner is None or (kernel.problem is None and partner.data_ptr() == weight.data_ptr()):
            continue
        if kernel.problem and can_share(weight) and kernel.weights[name].fits(partner):
            partner.data = weight.detach()
            torch.autograd.graph.increment_version(partner)
        else:
            partner.copy_(weight.reshape(partner.shape))


# A chain is a run of operations in a module's forward, such as a network's stem, that is no module of its own.

Forward = Callable[..., Any]  # takes the module first


class _OneLevel(fx.Tracer):
    proxy_buffer_attributes = True

    def is_leaf_module(self, m: torch.nn.Module, module_qualified_name: str) -> bool:
        return True


class Unpatched(torch.nn.Module):
    """A forward as a module, so that torch can trace it or run it with other weights."""

    def __init__(self, owner: torch.nn.Module, function: Forward) -> None:
        super().__init__()
        self.owner, self.function = owner, function

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(self.owner, *args, **kwargs)


def graph_of(owner: torch.nn.Module, training: bool) -> fx.Graph:
    stand_in = copy.copy(owner)
    stand_in.training = training
    graph = _OneLevel().trace(stand_in)
    if vars(stand_in).keys() != vars(owner).keys():  # tracing has frozen a tensor that forward() makes
        raise ValueError("forward() makes a tensor from none of its inputs")
    return graph


def cut_out(graph: fx.Graph, chain: tuple[str, ...], stand_in: Callable[[Forward], Forward]) -> None:
    """Replace the chain by a call. `stand_in` is given the chain's own forward, and returns what to call instead."""
    nodes = [node for node in graph.nodes if node.name in chain]
    inputs = list(dict.fromkeys(arg for node in nodes for arg in node.all_input_nodes if arg not in nodes))
    if len(nodes) != len(chain) or any(user not in nodes for node in nodes[:-1] for user in node.users):
        raise ValueError("forward() has changed")
    inner = fx.Graph()
    copies = {node: inner.placeholder(f"input_{number}") for number, node in enumerate(inputs)}
    for node in nodes:
        copies[node] = inner.node_copy(node, copies.__getitem__)
    inner.output(copies[nodes[-1]])
    with graph.inserting_after(nodes[-1]):
        call = graph.create_node("call_function", stand_in(forward_of(inner)), tuple(inputs), name="chain")
    nodes[-1].replace_all_uses_with(call)
    for node in reversed(nodes):
        graph.erase_node(node)


def forward_of(graph: fx.Graph) -> Forward:
    code = graph.python_code("self")
    scope = dict(code.globals)
    exec(code.src, scope)
    return scope["forward"]


# A site is one swap in one module. It runs the kernel only under the conditions that were verified.

Tensors = list[torch.Tensor]

SITES: "weakref.WeakValueDictionary[str, Site]" = weakref.WeakValueDictionary()
_numbers = itertools.count()


class FallbackWarning(UserWarning):
    """The original forward runs instead of a fused kernel."""


def warn_once(reason: str, warned: set[str]) -> None:
    if reason not in warned:
        warnings.warn(f"Running the original forward, because {reason}.", FallbackWarning, stacklevel=1)
        warned.add(reason)


class Site:
    def __init__(self, swap: Swap, owner: torch.nn.Module, original: Forward, warned: set[str]) -> None:
        self.swap, self.kernel, self.owner, self.original, self.warned = swap, swap.kernel, owner, original, warned
        self.inputs, self.outputs = layouts_in(swap.kernel.inputs), layouts_in(swap.kernel.outputs)
        # torch.compile's cache tells sites apart by this alone.
        self.key = f"{hashlib.sha256(repr(self.outputs).encode()).hexdigest()[:12]}-{next(_numbers)}"
        SITES[self.key] = self

        def place(path: str) -> tuple[torch.nn.Module, str]:
            parent, _, name = path.rpartition(".")
            return owner.get_submodule(parent), name

        members = {path: owner.get_submodule(path) for path in swap.outlines}
        self.modes = [(members[path], outline.training) for path, outline in swap.outlines.items()]
        self.slots = [place(path) for path in swap.weights]
        self._links = [(*place(path), member) for path, member in members.items() if path]
        self._settings = [
            (
                vars(member),
                {name: value for name, value in vars(member).items() if name in swap.outlines[path].settings},
            )
            for path, member in members.items()
        ]
        self._twin: torch.nn.Module | None = None
        self._captured: list[torch.nn.Module] = []  # a CUDA graph reads their memory for as long as it lives
        self._state: object = None
        self._held: Tensors = []  # so that no other weight can come to lie at the same address
        self._trouble, self._agrees = "", False

    def weights(self) -> Tensors:
        return [getattr(member, name) for member, name in self.slots]

    def expect_new_weights(self) -> None:
        """Training can change weights without a trace, through `.data` or a fused optimiser."""
        self._state = None

    def obstacle(self, weights: Tensors, device: torch.device) -> str:
        """Why the kernel can't run now. If it can, the twin is ready."""
        kernel, on_gpu = self.kernel, device.type == "cuda"
        for parent, name, member in self._links:
            if parent._modules.get(name) is not member:
                return "a layer was replaced after patch()"
            if member._forward_hooks or member._forward_pre_hooks or "forward" in vars(member):
                return "a layer inside the kernel has a hook"
        if not all(known.items() <= present.items() for present, known in self._settings):
            return "a layer's settings were changed after patch()"
        for operator, allowed in kernel.tf32.items():
            if allows_tf32(operator, device) != allowed:
                return f"the kernel was verified with TF32 {'on' if allowed else 'off'} for {operator}"
        if torch.jit.is_tracing() or torch._C._are_functorch_transforms_active() or _has_tangents():
            return "the model is being traced or transformed"
        if on_gpu and not kernel.any_stream and torch.cuda.current_stream(device) != torch.cuda.default_stream(device):
            return "the kernel can launch only on the default stream"
        capturing = on_gpu and torch.cuda.is_current_stream_capturing()
        state = device, [_mark(weight, name in kernel.updated) for name, weight in zip(kernel.weights, weights)]  # noqa: B905
        if state != self._state:
            if capturing:
                return "the model was not called with these weights before this CUDA graph's capture"
            self._trouble, self._state = self._prepare(weights, device), state
        if capturing and self._twin is not None and self._twin not in self._captured:
            self._captured.append(self._twin)
        return self._trouble

    def fused(self, inputs: Tensors) -> Tensors:
        assert self._twin is not None
        with _on(inputs[0].device), torch.no_grad():
            given = (layout.conform(tensor) for layout, tensor in zip(self.inputs, inputs, strict=True))
            return self._conformed(gather(self._twin(*fill(self.kernel.inputs, given)), self.kernel.outputs))

    def plain(self, inputs: Tensors, weights: Tensors) -> Tensors:
        state = {f"owner.{path}": weight for path, weight in zip(self.swap.weights, weights, strict=True)}
        args, kwargs = fill(self.swap.call, iter(inputs))
        with torch.no_grad():
            output = torch.func.functional_call(Unpatched(self.owner, self.original), state, args, kwargs)
            return self._conformed(gather(output, self.swap.returns))

    def _conformed(self, outputs: Tensors) -> Tensors:
        return [layout.conform(tensor) for layout, tensor in zip(self.outputs, outputs, strict=True)]

    def _prepare(self, weights: Tensors, device: torch.device) -> str:
        kernel = self.kernel
        if (architecture := architecture_of(device)) != kernel.architecture:
            return f"the kernel was verified on {kernel.architecture}, and this is {architecture}"
        if difference := self.swap.difference(self.owner, any_kind=True):
            return difference
        for (name, layout), weight in zip(kernel.weights.items(), weights, strict=True):
            if not layout.fits(weight) or (layout.device == device.type and weight.device != device):
                return "the weights' shapes, types, layouts or devices are not those that were verified"
            if name in kernel.updated and not can_share(weight):
                return f"the kernel can't update {name} where it lies"
            if name in kernel.fixed and tensor_digest(weight) != kernel.fixed[name]:
                return f"the kernel was verified for other values of {name}"
        try:
            with _on(device), torch.inference_mode(False), torch.no_grad():
                moved = not weights or [w.data_ptr() for w in weights] != [w.data_ptr() for w in self._held]
                if self._twin is None or self._twin in self._captured or kernel.problem is None or moved:
                    self._twin = construct_twin(kernel, weights, device)
                give_weights(self._twin, kernel, weights)
                self._held = [weight.detach() for weight in weights]
                self._agrees = self._agrees or self._compare(weights, device)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            return f"the kernel does not run here ({type(error).__name__}: {str(error).strip()[-300:]})"
        return "" if self._agrees else "this module does not compute what the kernel was verified against"

    def _compare(self, weights: Tensors, device: torch.device) -> bool:
        """Layers can match while forward() differs. This call also lets the kernel compile."""
        inputs = [made_up(layout, device) for layout in self.inputs]
        pairs = list(zip(self.kernel.weights, weights, strict=True))
        saved = [(weight, weight.clone()) for name, weight in pairs if name in self.kernel.updated]
        wanted = self.plain(inputs, [w.clone() if name in self.kernel.updated else w for name, w in pairs])
        try:
            return all(map(self._is_near, self.fused(inputs), wanted))
        finally:
            for weight, before in saved:
                weight.copy_(before)

    def _is_near(self, got: torch.Tensor, wanted: torch.Tensor) -> bool:
        if not (wanted.is_floating_point() or wanted.is_complex()):
            return int((got != wanted).sum()) <= 0.05 * wanted.numel()  # rounding can tip a near tie
        got, wanted = (tensor.to(torch.promote_types(tensor.dtype, torch.float32)) for tensor in (got, wanted))
        got, wanted = got.nan_to_num(0, 0, 0), wanted.nan_to_num(0, 0, 0)
        return bool((got - wanted).norm() <= self.kernel.tolerance * wanted.norm() + 1e-6 * wanted.numel() ** 0.5)


def _mark(weight: Any, is_updated: bool) -> tuple[int, int] | None:
    if type(weight) not in PLAIN_TENSORS:
        return None
    return weight.data_ptr(), 0 if is_updated or weight.is_inference() else weight._version


def _has_tangents() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def _on(device: torch.device) -> Any:
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


# Chooses between a kernel and the original forward. torch.compile traces this, and sees a kernel as one operator.

def call(sites: list[Site], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The sites stand in for one forward, each on other inputs."""
    first, compiling = sites[0], torch.compiler.is_compiling()
    reason = "the inputs' shapes, types or layouts are not those that were verified"
    for site in sites:
        if compiling and (site.kernel.updated or not site.swap.when_compiled):
            reason = ""
            continue
        weights, fits = site.weights(), matches((args, kwargs), site.swap.call)
        inputs = gather((args, kwargs), site.swap.call) if fits else []
        if training := _sign_of_training(site, [*inputs, *weights]):
            reason = training
            if not compiling:
                site.expect_new_weights()
        elif fits:
            device = inputs[0].device
            if torch.is_autocast_enabled(device.type):
                reason = "autocast is on"
            else:
                reason = _rehearse(site.key, str(device)) if compiling else site.obstacle(weights, device)
            if not reason:
                outputs = _OPERATOR(site.key, inputs, weights) if compiling else site.fused(inputs)
                return fill(site.swap.returns, iter(outputs))
            break
    if reason:
        warn_at(first.key, reason)
    return first.original(first.owner, *args, **kwargs)


def wrong_mode(training: bool) -> str:
    return f"the kernel was verified in {'training' if training else 'eval'} mode"


def _sign_of_training(site: Site, tensors: Tensors) -> str:
    for member, training in site.modes:
        if member.training != training:
            return wrong_mode(training)
    if torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors):
        return "gradients are needed (call the model under torch.no_grad())"
    return ""


@torch.compiler.assume_constant_result
def warn_at(key: str, reason: str) -> bool:
    warn_once(reason, SITES[key].warned)
    return True


@torch.compiler.assume_constant_result
def _rehearse(key: str, device_name: str) -> str:
    """Runs while torch.compile traces, because what a kernel keeps must not be allocated inside its CUDA graphs."""
    site, device = SITES[key], torch.device(device_name)
    if not (reason := site.obstacle(site.weights(), device)):
        site.fused([made_up(layout, device) for layout in site.inputs])
    return reason


def _run(key: str, inputs: Tensors, weights: Tensors) -> Tensors:
    """Compiled code does not watch all the conditions, so they are checked again."""
    site = SITES[key]
    if reason := site.obstacle(weights, inputs[0].device):
        warn_once(reason, site.warned)
    outputs = site.plain(inputs, weights) if reason else site.fused(inputs)
    taken = {tensor.untyped_storage().data_ptr() for tensor in (*inputs, *weights)}
    for index, tensor in enumerate(outputs):  # an operator must not return a view
        if tensor.untyped_storage().data_ptr() in taken:
            outputs[index] = site.outputs[index].empty(tensor.device).copy_(tensor)
        taken.add(tensor.untyped_storage().data_ptr())
    return outputs


def _fake(key: str, inputs: Tensors, weights: Tensors) -> Tensors:
    return [layout.empty(inputs[0].device) for layout in SITES[key].outputs]


# One process may import several of these files.
_NAME = next(name for n in itertools.count() if not hasattr(getattr(torch.ops, name := f"fused{n}"), "run"))
_LIBRARY = torch.library.Library(_NAME, "FRAGMENT")
_LIBRARY.define("run(str key, Tensor[] inputs, Tensor[] weights) -> Tensor[]", tags=[torch.Tag.needs_exact_strides])
_LIBRARY.impl("run", _run, "CompositeExplicitAutograd")
torch.library.register_fake(f"{_NAME}::run", _fake, lib=_LIBRARY)
_OPERATOR = getattr(torch.ops, _NAME).run.default


# Gives modules a new forward. Their classes, parameters and state_dict stay as they are.

_OTHER_CALL = "the module's arguments or settings are not those that were verified"


def apply_swaps(model: torch.nn.Module, swaps: Sequence[Swap]) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"patch() takes a torch.nn.Module, not a {type(model).__name__}")
    model = getattr(model, "_orig_mod", model)  # inside torch.compile's wrapper
    if getattr(sys.modules.get(__name__), "__dict__", None) is not globals():
        globals().pop("__name__", None)  # this file was loaded by its path, so torch.compile must not import it by name
    warned: set[str] = set()
    placed: list[Swap] = []
    for path, module in model.named_modules():
        if fitting := [s for s in swaps if s.path in (None, path) and not s.difference(module, module is model)]:
            placed += fitting
            try:
                _patch(module, fitting, warned)
            except Exception as error:
                warn_once(f"{path or 'the module'} can't be patched: {error}", warned)
    for swap in swaps:
        if swap.path is None and not placed:
            warn_once(swap.difference(model, any_kind=True), warned)
            break
        if swap.path is not None and not any(swap is other for other in placed):
            owner = dict(model.named_modules()).get(swap.path)
            warn_once(f"{swap.path} is missing" if owner is None else swap.difference(owner, owner is model), warned)


def has_foreign_forward(module: torch.nn.Module) -> bool:
    function = getattr(module.forward, "__func__", None)
    return function is not type(module).forward and not hasattr(function, "is_fused")


def _patch(owner: torch.nn.Module, swaps: list[Swap], warned: set[str]) -> None:
    if has_foreign_forward(owner):
        raise ValueError("its forward has been replaced already")
    original = type(owner).forward
    sites: list[Site] = []

    def stand_in(chain: tuple[str, ...], function: Forward) -> Forward:
        own = [Site(swap, owner, function, warned) for swap in swaps if swap.chain == chain]
        sites.extend(own)

        def fused(*args: Any, **kwargs: Any) -> Any:
            return call(own, args, kwargs)

        return fused

    if all(swap.chain for swap in swaps):
        outline = swaps[0].outlines[""]
        graph = graph_of(owner, outline.training)
        for chain in dict.fromkeys(swap.chain for swap in swaps):
            cut_out(graph, chain, lambda function: stand_in(chain, function))  # noqa: B023
        arity, rewired = len(graph.find_nodes(op="placeholder")), forward_of(graph)
        known = {name: value for name, value in vars(owner).items() if name in outline.settings}
        known["training"], layers = outline.training, len(owner._modules)

        def patched(*args: Any, **kwargs: Any) -> Any:
            """The traced forward takes only the branches that were taken then."""
            same_call = not kwargs and len(args) == arity and all(isinstance(arg, torch.Tensor) for arg in args)
            if same_call and len(owner._modules) == layers and all(getattr(owner, n) == v for n, v in known.items()):
                return rewired(owner, *args)
            if not torch.compiler.is_compiling():
                for site in sites:
                    site.expect_new_weights()
            warn_at(key, wrong_mode(outline.training) if owner.training != outline.training else _OTHER_CALL)
            return original(owner, *args, **kwargs)

    else:
        patched = stand_in((), original)
    key = sites[0].key

    def forward(self: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        if self is owner:
            return patched(*args, **kwargs)
        warn_at(key, "this is a copy of the module that was patched (patch the copy too)")
        return original(self, *args, **kwargs)

    forward.__code__ = forward.__code__.replace()  # torch.compile keeps only a few graphs for one code object
    vars(forward).update(__wrapped__=original, is_fused=True)
    owner.forward = MethodType(forward, owner)  # type: ignore[method-assign]


KERNELS = [
    Kernel(
        source=r'''# Written by fusewright's fuser. ModelNew runs the fused kernels on inputs like those that they were written for,
# and Model's own forward on any others.

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(features))

    def forward(self, x):
        return torch.relu(x * self.gain + 1)


batch_size = 4
features = 32


import ctypes
import hashlib
import os
import subprocess
from pathlib import Path

import torch


def _build(source):
    """Compile C++ without torch's headers, once for each source and kind of processor."""
    command = [os.environ.get("CXX", "c++"), "-O3", "-march=native", "-fopenmp", "-shared", "-fPIC"]
    command += ["-fno-math-errno", "-fno-trapping-math"]
    key = hashlib.sha256(repr((source, command, torch.backends.cpu.get_cpu_capability())).encode()).hexdigest()
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "kernels", key[:24])
    if not (folder / "kernels.so").exists():
        folder.mkdir(parents=True, exist_ok=True)
        code, library = folder / f"{os.getpid()}.cpp", folder / f"{os.getpid()}.so"
        code.write_text(source)
        subprocess.run([*command, code, "-o", library, "-lm"], check=True)
        library.replace(folder / "kernels.so")
    return ctypes.CDLL(str(folder / "kernels.so"))


def _pointers(*tensors):
    return [ctypes.c_void_p(tensor.data_ptr()) for tensor in tensors]


_kernels = _build(r"""
#include <math.h>
#include <stdint.h>

// glibc has vector forms of these, but declares them only under -ffast-math, which would lose NaNs and infinities.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define VECTORISED(name) extern "C" float name(float) noexcept __attribute__((simd("notinbranch")));
VECTORISED(expf) VECTORISED(logf) VECTORISED(sinf) VECTORISED(cosf)
#if __GLIBC_PREREQ(2, 35)
VECTORISED(tanhf) VECTORISED(erff) VECTORISED(expm1f) VECTORISED(log1pf)
#endif
#endif

static inline float _maximum(float a, float b) { return (a < b) | (b != b) ? b : a; }
static inline float _minimum(float a, float b) { return (a > b) | (b != b) ? b : a; }
static inline float _sigmoid(float x) { return 1 / (1 + expf(_minimum(-x, 87))); }
static inline float _tanh(float x) { return tanhf(x); }
static inline float _expm1(float x) { return expm1f(x); }
static inline float _softplus(float x) { return _maximum(x, 0) + log1pf(expf(-fabsf(x))); }
static inline float _gelu(float x) { return 0.5f * x * (1 + erff(x * 0.70710678f)); }
static inline float _mish(float x) { float e = expf(_minimum(x, 20)), n = e * (e + 2); return x * (n / (n + 2)); }

// mul, add, maximum, over 4 x 32 values.
extern "C" void fused_kernel_0(const float* x_0, const float* gain_1, float* result_3) {
#pragma omp parallel for collapse(2) if(false)
    for (int64_t row = 0; row < 4; ++row)
    for (int64_t first = 0; first < 32; first += 16384) {
        const int64_t last = first + 16384 < 32 ? first + 16384 : 32;
        #pragma omp simd
        for (int64_t column = first; column < last; ++column) {
            const float v0 = x_0[row * 32 + column];
            const float v1 = gain_1[column];
            const float v2 = v0 * v1;
            const float v3 = v2 + 1.0f;
            const float v4 = _maximum(v3, 0.0f);
            result_3[row * 32 + column] = v4;
        }
    }
}
""")


def _describe(value, anywhere=False):
    if isinstance(value, (list, tuple)):
        return [_describe(item, anywhere) for item in value]
    if not torch.is_tensor(value):
        return value
    return f"{'any' if anywhere else value.device.type} {value.dtype} {list(value.shape)}"


class ModelNew(Model):
    def __init__(self, *arguments, **named):
        super().__init__(*arguments, **named)
        self._as_traced = _describe([*arguments, *named.values()], anywhere=True) == [32]

    def forward(self, *inputs, **named):
        needs_gradients = torch.is_grad_enabled() and any(
            getattr(tensor, "requires_grad", False) for tensor in (*inputs, *self.parameters())
        )
        fits = self._as_traced and _describe(inputs) == ['cpu torch.float32 [4, 32]']
        return self._fused(*inputs) if fits and not named and not needs_gradients else super().forward(*inputs, **named)

    def _fused(self, x_in):
        device = x_in.device
        gain_1 = self.gain.contiguous()
        x_0 = x_in.contiguous()
        result_3 = torch.empty([4, 32], dtype=torch.float32, device=device)
        _kernels.fused_kernel_0(*_pointers(x_0, gain_1, result_3))
        return result_3
''',
        problem=r'''import torch
from torch import nn


class Model(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(features))

    def forward(self, x):
        return torch.relu(x * self.gain + 1)


batch_size = 4
features = 32


def get_inputs():
    return [torch.randn(batch_size, features)]


def get_init_inputs():
    return [features]
''',
        evidence='By fuser. Verified on 2026-12-25, on Intel(R) Xeon(R) Processor @ 2.00GHz with torch 2.13.0+cpu: 0.2129 ms, 1.32x eager.',
        architecture='AVX512',
        tf32={},
        training=False,
        inputs=(Layout(dtype=torch.float32, device='cpu', shape=(4, 32), stride=(32, 1)),),
        outputs=Layout(dtype=torch.float32, device='cpu', shape=(4, 32), stride=(32, 1)),
        weights={'gain': Layout(dtype=torch.float32, device='cpu', shape=(32,), stride=(1,))},
        partners={'gain': 'gain'},
        fixed={},
        updated=(),
        tolerance=4e-05,
        any_stream=True,
    ),
]


SWAPS = [
    Swap(
        kernel=KERNELS[0],
        path=None,
        chain=(),
        outlines={'': Outline(kind='Model', training=False, holds=('gain',), settings={})},
        weights=('gain',),
        call=((Layout(dtype=torch.float32, device='cpu', shape=(4, 32), stride=(32, 1)),), {}),
        returns=Layout(dtype=torch.float32, device='cpu', shape=(4, 32), stride=(32, 1)),
        when_compiled=True,
    ),
]


def patch(model):
    """Put the kernels into the model, and return it. Its parameters and its state_dict stay as they are."""
    apply_swaps(model, SWAPS)
    return model
