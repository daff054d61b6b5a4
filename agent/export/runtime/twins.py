"""A twin is a kernel's ModelNew, with the weights of the module that it stands in for."""

import hashlib
import linecache
import sys
from types import ModuleType

import torch

from agent.export.runtime.layouts import ALIGNMENT, layouts_in
from agent.export.runtime.swaps import Kernel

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
