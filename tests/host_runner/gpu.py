"""The emulator in emulator/, as Python sees it."""

import contextlib
import ctypes
import json
import re
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from . import build, lowering, ptx, registers
from .ptx import Unsupported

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

    def __init__(self, path: Path, architecture: str) -> None:
        self.library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
        self.library.host_runner_define.restype = ctypes.c_char_p
        self.library.host_runner_launch.restype = ctypes.c_char_p
        self.kernels: dict[str, str] = {}  # Each one's short name, by its mangled name.
        self._capability = int(re.search(r"\d+", architecture)[0])
        self._observer = None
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

        settings, observer, self._observer = self._settings, self._observer, observe
        self._configure(device, order, sample, error)
        self.library.host_runner_observe(observe)
        try:
            yield launches
        finally:
            self._observer = observer
            self.library.host_runner_observe(observer)
            self._configure(*settings)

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
