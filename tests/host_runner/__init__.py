"""Runs the CUDA kernels on the CPU, with a fiber for each CUDA thread. See docs/cuda.md.

with host_runner.load().serving(order="reverse") as launches:
    warpnorm.layer_norm(x, (768,))  # x is a CPU tensor
"""

import contextlib
import ctypes
import functools
import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from unittest import mock

import torch

from . import build

ORDERS = ["forward", "reverse", "shuffled"]


@dataclass(frozen=True)
class Device:
    multiprocessors: int = 3  # Few, so that small tensors reach the plans of large ones.
    shared_bytes: int = 227 * 1024
    max_blocks: int = 2**31 - 1
    tuning: str = ""


DEFAULT = Device()
H100 = Device(multiprocessors=132)


class _Settings(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_int)
        for name in ("index", "multiprocessors", "shared_bytes", "max_blocks", "order", "sample")
    )


@dataclass(frozen=True)
class Launch:
    """One launch. The last three are counted over the blocks that ran: see emulator.h."""

    kernel: str
    blocks: int
    threads_x: int
    threads_y: int
    shared_bytes: int
    data_bytes: int
    scratch_bytes: int
    bytes_in_flight: int

    @property
    def threads(self):
        return self.threads_x * self.threads_y


_Observer = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_int64 * 8))


def short_name(signature):
    """A demangled kernel without its namespaces and parameters."""
    bare = re.sub(r"^void |warpnorm::cuda::|\(anonymous namespace\)::", "", signature)
    return bare.partition("(")[0].replace(" >", ">")


class Runner:
    """A loaded library of emulated kernels, exported as `warpnorm_kernels_<name>`."""

    def __init__(self, path, name):
        self.path, self.name = path, name
        self.library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
        self._indices = {}
        self._configure(DEFAULT, "shuffled", sample=False)

    def _configure(self, device, order, sample):
        index = self._indices.setdefault(device, len(self._indices))
        limits = (device.multiprocessors, device.shared_bytes, device.max_blocks)
        settings = _Settings(index, *limits, ORDERS.index(order), sample)
        self.library.host_runner_configure(ctypes.byref(settings))

    @functools.cached_property
    def kernels(self):
        """The name of every compiled kernel variant, by address."""
        table = subprocess.check_output(["nm", "-C", "--defined-only", self.path], text=True)
        symbols = [line.split(" ", 2) for line in table.splitlines()]
        offsets = {short_name(name): int(offset, 16) for offset, _, name in symbols}
        anchor = ctypes.cast(self.library.host_runner_configure, ctypes.c_void_p).value
        base = anchor - offsets["host_runner_configure"]
        return {
            base + int(offset, 16): short_name(name)
            for offset, _, name in symbols
            if re.fullmatch(r"void [\w:]+\(anonymous namespace\)::\w+_kernel<[^(]*>\([^{]*\)", name)
        }

    @contextlib.contextmanager
    def serving(self, device=DEFAULT, order="shuffled", *, sample=False):
        """Serves CPU tensors on an emulated `device`, and yields a growing list of the launches.

        With `sample`, one block stands for each launch, and results mean nothing.
        """
        launches = []

        @_Observer
        def observe(record):
            address, *figures = record.contents
            launches.append(Launch(self.kernels[address], *figures))

        previous = torch.ops.warpnorm._cpu_kernels()
        self._configure(device, order, sample)
        self.library.host_runner_observe(observe)
        torch.ops.warpnorm._use_cpu_kernels(self.name)
        try:
            with mock.patch.dict(os.environ, WARPNORM_CUDA_TUNING=device.tuning):
                yield launches
        finally:
            torch.ops.warpnorm._use_cpu_kernels(previous)
            self.library.host_runner_observe(None)
            self._configure(DEFAULT, "shuffled", sample=False)


def available():
    return bool(shutil.which("g++") and build.toolkit_include())


@functools.cache
def load():
    """The runner for the kernels in csrc/cuda, built first if they have changed."""
    return Runner(build.link(build.compile_all(build.KERNELS + build.EMULATOR)), "host_runner")
