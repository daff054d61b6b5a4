"""What the evaluator finds out about a machine and a problem."""

import math
from typing import Literal

from pydantic import BaseModel


class Isolation(BaseModel):
    level: Literal["full", "partial", "none"]
    means: list[str]


class Machine(BaseModel):
    device: str  # as torch names it: "cpu" or "cuda:0"
    name: str
    architecture: str  # "sm_90", or the CPU's widest vector instructions
    cores: int  # multiprocessors on a GPU
    memory_bytes: int
    versions: dict[str, str]  # a tool that is missing has no entry
    isolation: Isolation


class TensorInfo(BaseModel):
    shape: list[int]
    stride: list[int]
    dtype: str

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def __str__(self) -> str:
        return f"{self.dtype}{self.shape}"


class Cost(BaseModel):
    """The work in one eager call."""

    input_bytes: int = 0
    weight_bytes: int = 0
    output_bytes: int = 0
    traffic_bytes: int = 0  # read and written by all operators together
    peak_bytes: int = 0  # read and written by the largest operator
    convolution_flops: int = 0
    product_flops: int = 0
    longest_sum: int = 1

    @property
    def flops(self) -> int:
        return self.convolution_flops + self.product_flops

    @property
    def least_bytes(self) -> int:
        return self.input_bytes + self.weight_bytes + self.output_bytes


class Estimate(BaseModel):
    """A cost found without allocating anything. With an `error`, it covers only what came before the error."""

    cost: Cost
    error: str = ""


class Description(BaseModel):
    """A problem as it really runs."""

    init_arguments: list[str]
    inputs: list[TensorInfo | str]  # an input that is no tensor is given as text
    outputs: list[TensorInfo]
    weights: dict[str, TensorInfo]
    cost: Cost
    memory_floor_ms: float
    compute_floor_ms: float

    @property
    def floor_ms(self) -> float:
        return max(self.memory_floor_ms, self.compute_floor_ms)
