"""Runs nvcc's PTX and host code for the CUDA kernels on the CPU. See docs/cuda.md.

with host_runner.load().serving(order="reverse") as launches:
    warpnorm.layer_norm(x, (768,))  # x is a CPU tensor
"""

import contextlib
import ctypes
import functools
import json
import os
import re
import shutil
import subprocess
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import torch

from . import build, lowering, ptx, registers
from .ptx import Unsupported

ARCHITECTURE = os.environ.get("WARPNORM_HOST_RUNNER_ARCH", "sm_90")
ORDERS = ["forward", "reverse", "shuffled"]
# Approximate instructions give the nearest result, or the least or greatest size that they may.
ERRORS = {"none": 0, "low": -1, "high": 1}


@dataclass(frozen=True)
class Device:
    multiprocessors: int = 3  # Few, so that small tensors reach the plans of large ones.
    shared_bytes: int = 227 * 1024
    max_blocks: int = 2**31 - 1
    tuning: str = ""


DEFAULT = Device()
H100 = Device(multiprocessors=132)


@dataclass(frozen=True)
class Launch:
    """One launch. Traffic is counted over the blocks that ran: see emulator/device.h."""

    kernel: str
    blocks: int
    threads_x: int
    threads_y: int
    shared_bytes: int
    data_bytes: int
    scratch_bytes: int
    bytes_in_flight: int
    parameters: bytes  # The arguments, each at its alignment.

    @property
    def threads(self) -> int:
        return self.threads_x * self.threads_y


class _Record(ctypes.Structure):
    _fields_ = (
        ("kernel", ctypes.c_char_p),
        ("parameters", ctypes.c_void_p),
        ("parameter_bytes", ctypes.c_int64),
        ("figures", ctypes.c_int64 * 7),
    )


_Observer = ctypes.CFUNCTYPE(None, ctypes.POINTER(_Record))


def short_name(signature: str) -> str:
    """A demangled kernel without its namespaces and parameters."""
    bare = re.sub(r"^void |warpnorm::cuda::|\(anonymous namespace\)::", "", signature)
    return bare.partition("(")[0].replace(" >", ">")


def _short_names(mangled: list[str]) -> list[str]:
    signatures = subprocess.check_output(["c++filt"], input="\n".join(mangled), text=True)
    return [short_name(signature) for signature in signatures.splitlines()]


@contextlib.contextmanager
def _naming(kernel: str) -> Iterator[None]:
    try:
        yield
    except Unsupported as error:
        (name,) = _short_names([kernel])
        raise Unsupported(f"the host runner cannot execute {error}, in {name}") from None


def _lower(module: str) -> dict[str, str]:
    listings = {}
    for name, text in ptx.split(module).items():
        with _naming(name):
            listings[name] = lowering.lower(text)
    return listings


def _lower_file(module: Path) -> dict[str, str]:
    def make(target: Path) -> None:
        target.write_text(json.dumps(_lower(module.read_text())))

    inputs = [module, *(Path(each.__file__) for each in (ptx, lowering, registers))]
    return json.loads(build.cached(f"{module.name}.json", inputs, None, make).read_text())


class Emulator:
    """An emulated GPU, and the kernels that it has been given."""

    def __init__(self, path: Path, architecture: str = ARCHITECTURE) -> None:
        self.library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
        self.library.host_runner_define.restype = ctypes.c_char_p
        self.library.host_runner_launch.restype = ctypes.c_char_p
        self.kernels: dict[str, str] = {}  # Each one's short name, by its mangled name.
        self._capability = int(re.search(r"\d+", architecture)[0])
        self._indices: dict[Device, int] = {}
        self._configure(DEFAULT, "shuffled", False, "none")

    def _configure(self, device: Device, order: str, sample: bool, error: str) -> None:
        self._settings = device, order, sample, error
        index = self._indices.setdefault(device, len(self._indices))
        limits = (device.multiprocessors, device.shared_bytes, device.max_blocks)
        fields = (index, self._capability, *limits, ORDERS.index(order), sample, ERRORS[error])
        self.library.host_runner_configure((ctypes.c_int * len(fields))(*fields))

    def define(self, module: str | Path) -> None:
        """Adds or replaces the kernels of a PTX module, given as text or as a file."""
        listings = _lower_file(module) if isinstance(module, Path) else _lower(module)
        for name, listing in listings.items():
            with _naming(name):
                if unknown := self.library.host_runner_define(name.encode(), listing.encode()):
                    raise Unsupported(unknown.decode())
        self.kernels |= zip(listings, _short_names(list(listings)), strict=True)

    @contextlib.contextmanager
    def emulating(
        self,
        device: Device = DEFAULT,
        order: str = "shuffled",
        *,
        sample: bool = False,
        error: str = "none",
    ) -> Iterator[list[Launch]]:
        """Yields a growing list of the launches.

        With `sample`, one block stands for each launch, and results mean nothing.
        """
        launches = []

        @_Observer
        def observe(pointer):
            record = pointer.contents
            parameters = ctypes.string_at(record.parameters, record.parameter_bytes)
            launches.append(
                Launch(self.kernels[record.kernel.decode()], *record.figures, parameters)
            )

        previous = self._settings
        self._configure(device, order, sample, error)
        self.library.host_runner_observe(observe)
        try:
            yield launches
        finally:
            self.library.host_runner_observe(None)
            self._configure(*previous)

    def launch(
        self,
        kernel: str,
        inputs: Sequence[torch.Tensor | int],
        output: torch.Tensor,
        *,
        block: tuple[int, ...],
        grid: tuple[int, ...] = (1,),
        shared_bytes: int = 0,
    ) -> None:
        """Runs `kernel(*inputs, output)` with no host code. It may write only to `output`."""
        values = []
        for each in (*inputs, output):
            if isinstance(each, torch.Tensor):
                pointer, size = ctypes.c_void_p(each.data_ptr()), ctypes.c_int64(each.nbytes)
                self.library.host_runner_allow(pointer, size, each is output)
                each = each.data_ptr()
            values.append(ctypes.c_int64(each))
        arguments = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        extents = [(ctypes.c_uint32 * 3)(*(*sizes, 1, 1)[:3]) for sizes in (grid, block)]
        if error := self.library.host_runner_launch(
            kernel.encode(), *extents, shared_bytes, arguments
        ):
            raise RuntimeError(error.decode())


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
def emulator() -> Emulator:
    """An emulator with no kernels."""
    return Emulator(build.link(build.compile_all(build.EMULATOR, ARCHITECTURE)))
