"""What was verified, as data."""

import hashlib
from dataclasses import dataclass
from typing import Any

import torch

from agent.export.runtime.layouts import Layout, matches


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
