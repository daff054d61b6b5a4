"""What differs between NVIDIA's GPU architectures, as far as a kernel's author or its judge must know."""

from dataclasses import dataclass

# The most shared memory that one block can opt in to, from the CUDA programming guide's table of compute capabilities.
_SHARED_KIB = {
    70: 96,
    75: 64,
    80: 163,
    86: 99,
    87: 163,
    89: 99,
    90: 227,
    100: 227,
    103: 227,
    110: 227,
    120: 99,
    121: 99,
}


@dataclass(frozen=True)
class Architecture:
    """A GPU's compute capability, such as 90 for sm_90."""

    capability: int

    @classmethod
    def of(cls, name: str) -> "Architecture | None":
        """From `Machine.architecture`. A CPU has none."""
        return cls(int(name.removeprefix("sm_"))) if name.startswith("sm_") else None

    @property
    def has_tf32(self) -> bool:
        return self.capability >= 80

    @property
    def suits_triton(self) -> bool:
        """On older GPUs, Triton compiles slowly and uses no tensor cores."""
        return self.capability >= 80

    @property
    def target(self) -> str:
        """For nvcc's -arch. From Hopper on, the newest tensor core instructions need the suffix."""
        return f"sm_{self.capability}a" if self.capability >= 90 else f"sm_{self.capability}"

    @property
    def tensor_core_instruction(self) -> str:
        if self.capability == 90:
            return "wgmma"
        return "tcgen05.mma" if 100 <= self.capability < 120 else "mma.sync"

    @property
    def shared_memory_kib(self) -> int:
        """An architecture that is not in the table gets what every GPU has."""
        return _SHARED_KIB.get(self.capability, 48)

    def __str__(self) -> str:
        """For a prompt."""
        formats = "TF32, bf16 and fp16" if self.has_tf32 else "fp16 only (no TF32, no bf16)"
        copies = "TMA or cp.async" if self.capability >= 90 else "cp.async" if self.has_tf32 else "no instruction"
        return (
            f"Compile for {self.target}. A block can have up to {self.shared_memory_kib} KiB of shared memory. Tensor "
            f"cores take {formats}, through `{self.tensor_core_instruction}`. For asynchronous copies it has {copies}."
        )
