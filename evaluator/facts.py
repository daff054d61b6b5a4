"""What the evaluator finds out about a machine and a problem."""

import math
from typing import Literal

from pydantic import BaseModel


class Isolation(BaseModel):
    """How well the sandbox confines a candidate, and by which means."""

    level: Literal["full", "partial", "none"]
    means: list[str]


class Machine(BaseModel):
    """A device, and the tools beside it."""

    device: str  # as torch names it: "cpu" or "cuda:0"
    name: str
    architecture: str  # "sm_90", or the CPU's widest vector instructions
    cores: int  # multiprocessors on a GPU
    memory_bytes: int
    versions: dict[str, str]  # a tool that is missing has no entry
    isolation: Isolation


class TensorInfo(BaseModel):
    """A tensor's shape, layout and type, without its values."""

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
    read_bytes: int = 0  # the part of the inputs and weights that the operators read
    written_bytes: int = 0  # of new tensors, by all operators together
    has_half: bool = False  # some operator's result is fp16 or bf16
    saved_values: int = 0  # that a training step saves for its backward pass, beyond the weights

    @property
    def flops(self) -> int:
        return self.convolution_flops + self.product_flops

    @property
    def least_bytes(self) -> int:
        return self.input_bytes + self.weight_bytes + self.output_bytes

    @property
    def judging_bytes(self) -> int:
        """The judge, the shared memory, the baselines and the candidate each hold their part at once."""
        held = 3 * (self.input_bytes + self.output_bytes) + 2 * self.peak_bytes + 7 * self.weight_bytes
        return held + 8 * self.saved_values  # in float64

    @property
    def cpu_seconds(self) -> float:
        """One call on a small CPU. The rates are fixed, so that every machine chooses the same sizes."""
        return self.flops / 60e9 + max(self.traffic_bytes, 2 * self.input_bytes) / 5e9

    def scaled(self, factor: float) -> "Cost":
        """A guess at the cost for inputs that are `factor` times as large."""
        growing = ("input_bytes", "output_bytes", "traffic_bytes", "peak_bytes", "convolution_flops", "product_flops")
        scaled = {name: round(getattr(self, name) * factor) for name in (*growing, "saved_values")}
        return self.model_copy(update=scaled)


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
    compute_floor_ms: float  # the convolutions and matmuls as written, on the device's fastest units
    gradients: list[str] = []  # of a training step: the inputs and parameters that get one
    updated_buffers: list[str] = []  # likewise

    @property
    def floor_ms(self) -> float:
        """Algebra can remove arithmetic, so only the memory's floor is a bound."""
        return self.memory_floor_ms
