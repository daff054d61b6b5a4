"""Other inputs with the structure of the problem's own."""

from collections.abc import Callable

import torch

from evaluator.numerics.tensors import pieces

_LOOKED_AT = 4096
_FEW_VALUES = 16

# Each is a factor on signed values of the same magnitude as the problem's own.
FACTORS = {"signed": 1.0, "large": 16.0, "small": 2.0**-10, "heavy-tailed": 1.0, "beyond fp16": 2.0**18}


def vary(own: torch.Tensor, kind: str, generator: torch.Generator, positive: bool = False) -> torch.Tensor:
    """A variant of a fresh draw. `positive` is for a reference that cannot take negative values."""
    if not is_continuous(own):
        return own
    magnitude = float(_look(own).nan_to_num(0, 0, 0).square().mean().sqrt()) or 1.0
    if kind == "beyond fp16":
        magnitude = max(magnitude, 0.5)

    def values(piece: torch.Tensor) -> torch.Tensor:
        drawn = _normal(piece, generator)
        if kind == "heavy-tailed":
            drawn *= _normal(piece, generator).clamp_(-4, 4).exp_()
        return (drawn.abs_() if positive else drawn).mul_(magnitude * FACTORS[kind])

    return _keep_structure(own, values)


def jitter(own: torch.Tensor, step: float, generator: torch.Generator) -> torch.Tensor:
    """Each value moved by about `step` of itself."""
    if not is_continuous(own):
        return own
    return _keep_structure(own, lambda piece: _normal(piece, generator).mul_(step).add_(1).mul_(piece))


def is_continuous(tensor: torch.Tensor) -> bool:
    """False for integers and booleans, and for floats that stand for them: masks, signs, labels, settings."""
    if not tensor.is_floating_point() or tensor.numel() <= 1:
        return False
    seen = _look(tensor)
    seen = seen[(seen != 0) & seen.isfinite()]
    if not seen.numel():  # very sparse, or a mask
        seen = tensor[(tensor != 0) & tensor.isfinite()][:_LOOKED_AT].float()
    whole = bool((seen == seen.round()).all())
    return not whole and seen.unique().numel() > min(_FEW_VALUES, seen.numel() // 4)


def _look(tensor: torch.Tensor) -> torch.Tensor:
    positions = torch.arange(min(_LOOKED_AT, tensor.numel()), device=tensor.device)
    return tensor.take(positions * 2654435761 % tensor.numel()).float()  # a prime, so no period of the data matches


def _normal(like: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    return torch.randn(like.shape, generator=generator, device=like.device)


def _keep_structure(own: torch.Tensor, values: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    new = torch.empty(own.shape, dtype=own.dtype, device=own.device)
    for old, target in pieces(own, new):
        target.copy_(torch.where((old == 0) | ~old.isfinite(), old, values(old)))
    square = own.ndim >= 2 and own.shape[-1] == own.shape[-2] > 1
    if square and _is_symmetric(own):
        new = new.triu() + new.triu(1).mT
    for dim in range(own.ndim):
        if _sums_to_one(own, dim):
            new = new.abs_().float().div_(new.sum(dim, keepdim=True, dtype=torch.float32)).to(own.dtype)
            break
    return new if own.is_contiguous() else torch.empty_like(own).copy_(new)


def _is_symmetric(tensor: torch.Tensor) -> bool:
    corner = tensor[(0,) * (tensor.ndim - 2)][:256, :256].float().nan_to_num(0, 0, 0)
    return bool((corner - corner.mT).abs().max() <= 1e-5 * corner.abs().max()) and bool(corner.triu(1).any())


def _sums_to_one(tensor: torch.Tensor, dim: int) -> bool:
    rows = tensor[tuple(slice(None) if axis == dim else slice(4) for axis in range(tensor.ndim))].float()
    tolerance = max(1e-4, 2 * torch.finfo(tensor.dtype).eps)
    return tensor.shape[dim] > 1 and bool(((rows.sum(dim) - 1).abs() < tolerance).all() & (rows >= 0).all())
