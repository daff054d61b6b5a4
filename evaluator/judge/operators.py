"""What the reference's operators say about the inputs that are worth trying, and safe to try."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from evaluator.numerics.layout import tensors_of

_SELECTING = {"topk", "sort", "kthvalue", "median", "nanmedian", "mode"}
_EXPONENTIAL = ("softmax", "exp", "attention")
_CENTRING = ("norm", "var", "std", "mean")
# A NaN makes these assert, which on a GPU ends the process, or keeps them from converging.
_NEED_FINITE = ("binary_cross_entropy", "multinomial", "bernoulli", "poisson", "linalg_eig", "linalg_svd", "assert")


class Operators(TorchDispatchMode):
    """Records the operators that run under it."""

    def __init__(self) -> None:
        super().__init__()
        self._names: set[str] = set()
        self._makes_integers = False
        self.eps = torch.finfo(torch.float32).eps  # of the coarsest type that is computed in, casts aside

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        if name == "_to_copy":
            self._makes_integers |= args[0].is_floating_point() and result.dtype in (torch.int32, torch.int64)
        elif not func.is_view:
            self._names.add(name)
            halves = [tensor.dtype for tensor in tensors_of(result) if tensor.dtype in (torch.float16, torch.bfloat16)]
            self.eps = max([self.eps, *(torch.finfo(dtype).eps for dtype in halves)])
        return result

    @property
    def computes_in_half(self) -> bool:
        return self.eps > torch.finfo(torch.float32).eps

    @property
    def selects(self) -> bool:
        """Whether it sorts values, or picks them by rank."""
        return bool(self._names & _SELECTING)

    @property
    def exponentiates(self) -> bool:
        return self._uses(_EXPONENTIAL)

    @property
    def normalises(self) -> bool:
        return self._uses(_EXPONENTIAL + _CENTRING)

    @property
    def takes_non_finite(self) -> bool:
        """An integer that is made from a NaN may be used as an index."""
        return not self._makes_integers and not self._uses(_NEED_FINITE)

    def _uses(self, parts: tuple[str, ...]) -> bool:
        return any(part in name for part in parts for name in self._names)


class WithoutTieOrder(TorchDispatchMode):
    """Spoils the indices whose order among equal values PyTorch leaves open, to show which results depend on them."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func.overloadpacket.__name__ in _SELECTING and isinstance(result, tuple) and not kwargs.get("stable"):
            result[1].zero_()
        return result
