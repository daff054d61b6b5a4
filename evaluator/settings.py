"""How candidates are judged."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator

Precision = Literal["default", "fp32", "tf32", "fp16", "bf16", "native"]
Protocol = Literal["strict", "kernelbench"]
Mode = Literal["default", "eval"]
Baseline = Literal["eager", "compile", "max-autotune"]


class Settings(BaseModel):
    """The conditions under which a candidate is judged: device, precision, baselines and limits."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    device: str = Field("auto", pattern=r"^(auto|cpu|cuda|cuda:\d+(,cuda:\d+)*)$")
    precision: Precision = "default"
    protocol: Protocol = "strict"
    mode: Mode = "default"
    backward: bool = False  # a call is a training step: a forward and a backward pass
    baselines: tuple[Baseline, ...] = ("eager", "compile")
    timeout: float = Field(120, gt=0)
    build_timeout: float = Field(600, gt=0)
    memory_limit_gb: float | None = Field(None, gt=0)
    require_sandbox: bool = False
    hide_values: bool = False

    @field_validator("backward")
    @classmethod
    def _is_strict(cls, value: bool, info: ValidationInfo) -> bool:
        if value and info.data.get("protocol") == "kernelbench":
            raise ValueError("KernelBench's protocol checks no gradients, so use the strict one")
        return value

    @property
    def devices(self) -> list[str]:
        return self.device.split(",")

    def on(self, device: str) -> "Settings":
        return self.model_copy(update={"device": device})

    def on_one_device(self) -> "Settings":
        """For a job, which a single worker carries out."""
        return self.on(self.devices[0])

    @property
    def on_gpu(self) -> bool:
        return self.device.startswith("cuda")

    @property
    def tf32_convolutions(self) -> bool:
        return self.precision == "tf32" or (self.precision in ("default", "native") and self.on_gpu)

    @property
    def tf32_products(self) -> bool:
        return self.precision == "tf32"
