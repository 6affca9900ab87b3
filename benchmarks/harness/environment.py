"""The hardware and software that a run's figures belong to."""

import datetime
import os
import platform
import re
import sys
from collections.abc import Sequence
from importlib.metadata import packages_distributions, version
from pathlib import Path
from typing import Any

import torch

import warpnorm

from . import allocator
from .contenders import PEERS, eager_operators
from .ops import OPS

# Variables that change which kernels run, or how threads and memory behave.
SETTINGS = (
    "ATEN_CPU",
    "TORCHINDUCTOR_CPP",
    "ONEDNN_",
    "MKL_ENABLE",
    "OMP_",
    "MALLOC_",
    "GLIBC_TUNABLES",
    "THP_MEM",
    "TORCH_DISABLE_NATIVE",
    "TORCH_NATIVE",
)


def read(path: str, pattern: str) -> str | None:
    found = Path(path).exists() and re.search(pattern, Path(path).read_text())
    return found[1] if found else None


def describe(device: str, peers: Sequence[str]) -> dict[str, Any]:
    cpu = read("/proc/cpuinfo", r"model name\s*: (.*)") or platform.machine()
    versions = {"warpnorm": warpnorm.__version__, "torch": str(torch.__version__)}
    for module in (module for name in peers for module in PEERS[name].modules[:1]):
        versions[module] = version(packages_distributions()[module][0])
    eager = OPS.values() if "eager" in peers else ()
    return {
        "hardware": torch.cuda.get_device_name() if device == "cuda" else cpu,
        "cpu": cpu,
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "instruction_set": torch.ops.warpnorm._cpu_kernels(),
        "allocator": allocator.in_use(),
        "huge_pages": read("/sys/kernel/mm/transparent_hugepage/enabled", r"\[(\w+)\]"),
        "settings": {name: os.environ[name] for name in os.environ if name.startswith(SETTINGS)},
        "versions": versions | {"python": platform.python_version()},
        "eager_operators": {op.name: eager_operators(op, device) for op in eager},
        "date": datetime.date.today().isoformat(),
        "arguments": sys.argv[1:],
    }
