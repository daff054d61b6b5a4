"""Lets Inductor compile beside other work, and measure its choices with the GPU to itself.

Autotuning on a busy GPU would choose badly, and so weaken a baseline.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import wraps
from typing import Any

from torch._inductor.runtime.benchmarking import benchmarker
from torch._inductor.runtime.compile_tasks import _set_triton_ptxas_path
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._inductor.select_algorithm import AlgorithmSelectorCache

# The last two measure many choices in a row, and so queue once for all of them.
_MEASURERS = (
    (benchmarker, "benchmark_gpu"),
    (CachingAutotuner, "benchmark_all_configs"),
    (AlgorithmSelectorCache, "benchmark_choices"),
)


def tune_under(claim: Callable[[], AbstractContextManager[Any]]) -> None:
    """From now on, this process's autotuning measures inside `claim()`, which must allow nesting."""
    # Inductor's workers use torch's own ptxas. With another here, every choice that they have compiled side by side
    # would miss Triton's cache, and be compiled again in turn while the GPU is claimed.
    _set_triton_ptxas_path()

    def claiming(measure: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(measure)
        def claimed(*args: Any, **kwargs: Any) -> Any:
            with claim():
                return measure(*args, **kwargs)

        return claimed

    for owner, name in _MEASURERS:
        setattr(owner, name, claiming(getattr(owner, name)))
