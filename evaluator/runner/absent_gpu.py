"""Stands in for a GPU, so that a candidate compiles its kernels for an architecture and launches none of them.

Tensors lie on the meta device, where they have no memory, and say that they lie on the GPU. Triton gets a driver that
only names its target. nvcc is the real one, behind a script that keeps what ptxas reports. A library that the candidate
has built is not loaded, and each of its functions returns 0.
"""

import ctypes
import os
import shlex
import subprocess
import sys
import sysconfig
from contextlib import nullcontext, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import cpp_extension

from evaluator.device.architectures import Architecture
from evaluator.limits import GIB, MIB
from evaluator.runner.nvcc_wrapper import wrap_nvcc

_ALIGNED_ADDRESS = 2**32


class MetaAs(TorchFunctionMode):
    """Passes meta tensors off as tensors of another device."""

    def __init__(self, device: str) -> None:
        super().__init__()
        self._device = torch.device(device)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func.__self__ if func.__name__ == "__get__" else func, "__name__", "")
        if name == "cuda":
            return args[0].to("meta")
        if args and isinstance(args[0], torch.Tensor) and args[0].is_meta:
            answers = {
                "device": self._device,
                "is_cuda": self._device.type == "cuda",
                "is_cpu": self._device.type == "cpu",
                "data_ptr": _ALIGNED_ADDRESS + args[0].storage_offset() * args[0].itemsize,
            }
            if name in answers:
                return answers[name]
        named = {key: self._meta(value) if key == "device" else value for key, value in (kwargs or {}).items()}
        return func(*(map(self._meta, args) if name == "to" else args), **named)

    def _meta(self, value: Any) -> Any:
        return "meta" if isinstance(value, str | torch.device) and str(value).startswith(self._device.type) else value


class AbsentGpu:
    """Patches this process for good. It belongs in a worker that does nothing else."""

    def __init__(self, architecture: Architecture, folder: Path) -> None:
        self._architecture, self._folder = architecture, folder
        self.triton_kernels: dict[str, Any] = {}
        self.has_pretended = False  # once a call is skipped, an error may be no fault of the candidate
        self._patch_torch()
        self._patch_nvcc()
        self._patch_libraries()
        with suppress(ImportError):
            self._patch_triton()

    @property
    def nvcc_output(self) -> str:
        return "".join(log.read_text(errors="replace") for log in sorted(self._folder.glob("nvcc-*.log")))

    def _patch_torch(self) -> None:
        major, minor = divmod(self._architecture.capability, 10)
        properties = SimpleNamespace(
            name=self._architecture.target,
            major=major,
            minor=minor,
            multi_processor_count=132,
            total_memory=80 * GIB,
            L2_cache_size=50 * MIB,
            warp_size=32,
            shared_memory_per_block_optin=self._architecture.shared_memory_kib * 1024,
        )
        answers = {
            "is_available": True,
            "get_device_capability": (major, minor),
            "get_device_properties": properties,
            "get_device_name": properties.name,
            "current_device": 0,
            "current_stream": SimpleNamespace(cuda_stream=0),
            "is_current_stream_capturing": False,
            "device": nullcontext(),
            "synchronize": None,
        }
        for name, answer in answers.items():
            setattr(torch.cuda, name, lambda *_, _answer=answer, **__: _answer)

    def _patch_nvcc(self) -> None:
        target, log = self._architecture.target, f"{shlex.quote(str(self._folder))}/nvcc-$$.log"
        wrap_nvcc(
            self._folder / "bin",
            for_each_word=f'case "$word" in native | *=native) word="${{word%native}}{target}";; esac',
            then=f'"$nvcc" "$@" -Xptxas=-v 2> {log}; status=$?; cat {log} >&2; exit $status',
        )

    def _patch_libraries(self) -> None:
        def pretend(*_: Any) -> int:
            self.has_pretended = True
            return 0

        class Library:
            def __getattr__(self, name: str) -> Any:
                setattr(self, name, lambda *arguments: pretend(*arguments))  # one each, to take `argtypes`
                return getattr(self, name)

        def load(name: Any, *arguments: Any, **named: Any) -> Any:
            is_built = name and Path(name).exists() and self._is_ours(Path(name))
            return Library() if is_built or "libcuda." in str(name) else real(name, *arguments, **named)

        def load_inline(name: str, cpp_sources: Any = (), cuda_sources: Any = None, *_: Any, **named: Any) -> Any:
            if cuda_sources:
                self._compile_with_torch(f"{name}.cu", cuda_sources, named.get("extra_cuda_cflags") or [])
            else:
                self._compile_with_torch(f"{name}.cpp", cpp_sources, named.get("extra_cflags") or [])
            return Library()

        real = ctypes.CDLL
        setattr(ctypes, "CDLL", load)  # noqa: B010
        setattr(ctypes.cdll, "LoadLibrary", load)  # noqa: B010
        setattr(cpp_extension, "load_inline", load_inline)  # noqa: B010

    def _is_ours(self, path: Path) -> bool:
        return any(path.resolve().is_relative_to(folder.resolve()) for folder in (self._folder, Path.cwd()))

    def _compile_with_torch(self, name: str, sources: str | list[str], flags: list[str]) -> None:
        """The kernels of a `load_inline`, which itself builds CUDA only with a CUDA build of torch."""
        path, is_cuda = self._folder / name, name.endswith(".cu")
        headers = ["torch/types.h", "cuda.h", "cuda_runtime.h"] if is_cuda else ["torch/extension.h"]
        texts = [sources] if isinstance(sources, str) else sources
        path.write_text("\n".join([*(f"#include <{header}>" for header in headers), *texts]))
        folders = [*cpp_extension.include_paths(), sysconfig.get_path("include")]
        common = [*(f"-I{folder}" for folder in folders), "-std=c++20", "-DC10_CUDA_NO_CMAKE_CONFIGURE_FILE"]
        nvcc = ["nvcc", "-cubin", "-arch=native", *cpp_extension.COMMON_NVCC_FLAGS, "-o", f"{path}bin"]
        compiler = nvcc if is_cuda else [os.environ.get("CXX", "c++"), "-fsyntax-only"]
        subprocess.run([*compiler, *common, *shlex.split(" ".join(flags)), path], check=True)

    def _patch_triton(self) -> None:
        if os.environ.pop("TRITON_INTERPRET", None):  # Triton's own functions were then imported for the interpreter
            for name in list(sys.modules):
                if name.split(".")[0] == "triton" and not name.startswith("triton._C"):
                    del sys.modules[name]
        from triton.backends.compiler import GPUTarget
        from triton.compiler import CompiledKernel
        from triton.runtime import Autotuner, JITFunction, driver

        target, launch = GPUTarget("cuda", self._architecture.capability, 32), JITFunction.run
        driver.set_active(
            SimpleNamespace(
                get_current_target=lambda: target,
                get_current_device=lambda: 0,
                get_current_stream=lambda _: 0,
                get_benchmarker=lambda: None,
                get_active_torch_device=lambda: torch.device("cuda:0"),
            )
        )

        def compile_only(function: Any, *arguments: Any, warmup: bool, **named: Any) -> Any:
            kernel = launch(function, *arguments, warmup=True, **named)
            return self.triton_kernels.setdefault(kernel.hash, kernel)

        def compile_each(tuner: Any, *arguments: Any, **named: Any) -> Any:
            return [tuner.fn.run(*arguments, **named, **config.all_kwargs()) for config in tuner.configs][-1]

        JITFunction.run, Autotuner.run = compile_only, compile_each
        CompiledKernel.__getitem__ = lambda *_: lambda *_, **__: None  # a launch that skips Triton's dispatch
