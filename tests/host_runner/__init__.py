"""Runs nvcc's PTX and host code for the CUDA kernels on the CPU. See docs/cuda-kernels.md.

with host_runner.load().serving(order="reverse") as launches:
    warpnorm.layer_norm(x, (768,))  # x is a CPU tensor
"""

import contextlib
import functools
import os
import shutil
from collections.abc import Callable, Iterator
from unittest import mock

import torch

from . import build, ptx
from .gpu import DEFAULT, ERRORS, H100, ORDERS, Device, Emulator, Launch, short_name
from .ptx import Unsupported

__all__ = [
    "DEFAULT",
    "ERRORS",
    "H100",
    "ORDERS",
    "Device",
    "Launch",
    "Unsupported",
    "available",
    "bare_emulator",
    "load",
    "short_name",
]

ARCHITECTURE = os.environ.get("WARPNORM_HOST_RUNNER_ARCH", "sm_90")


class Runner(Emulator):
    """The kernels of csrc/cuda under their own host code, as the CPU kernels called `name`."""

    def __init__(self, architecture: str) -> None:
        self.name = f"host_runner_{architecture}"
        sources = [*build.KERNELS, *build.EMULATOR, build.HERE / "backend.cpp"]
        objects = build.compile_all(sources, architecture)
        alias = f"-Wl,--defsym=warpnorm_kernels_{self.name}=warpnorm_kernels_host_runner"
        super().__init__(build.link(objects, alias), architecture)
        self._modules = [path.with_suffix(".ptx") for path in objects if ".cu" in path.suffixes]
        for module in self._modules:
            self.define(module)

    @contextlib.contextmanager
    def serving(
        self,
        device: Device = DEFAULT,
        order: str = "shuffled",
        *,
        sample: bool = False,
        error: str = "none",
    ) -> Iterator[list[Launch]]:
        """As `emulating`, while these kernels serve the ops on CPU tensors."""
        previous = torch.ops.warpnorm._cpu_kernels()
        torch.ops.warpnorm._use_cpu_kernels(self.name)
        try:
            with (
                mock.patch.dict(os.environ, WARPNORM_CUDA_TUNING=device.tuning),
                self.emulating(device, order, sample=sample, error=error) as launches,
            ):
                yield launches
        finally:
            torch.ops.warpnorm._use_cpu_kernels(previous)

    @functools.cached_property
    def ptx(self) -> dict[str, str]:
        """Each kernel's text, by its short name."""
        modules = (ptx.split(module.read_text()) for module in self._modules)
        return {self.kernels[name]: text for module in modules for name, text in module.items()}

    @contextlib.contextmanager
    def mutated(self, kernel: str, change: Callable[[str], str]) -> Iterator[None]:
        """Replaces a kernel's PTX by `change(ptx)` for a while."""
        self.define(change(self.ptx[kernel]))
        try:
            yield
        finally:
            self.define(self.ptx[kernel])


def available() -> bool:
    return bool(shutil.which("g++") and shutil.which("nvcc"))


_runner = functools.cache(Runner)


def load(architecture: str = ARCHITECTURE) -> Runner:
    """The runner for the kernels in csrc/cuda, built first if they have changed."""
    return _runner(architecture)


@functools.cache
def bare_emulator() -> Emulator:
    """An emulator with no kernels."""
    return Emulator(build.link(build.compile_all(build.EMULATOR, ARCHITECTURE)), ARCHITECTURE)
