"""Runs the CPU kernels, built for Arm, under qemu-user on this process's tensors.

    WARPNORM_TEST_ARM=neon_bf16 pytest tests/test_parity.py -k arm

It needs aarch64-linux-gnu-g++ and qemu-aarch64. CXXFLAGS=-O0 builds sooner and runs more slowly.
"""

import ctypes
import os
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from host_runner.build import CSRC, INCLUDE, RECIPE, cached

HERE = Path(__file__).resolve().parent
ARENA_BYTES = 1 << 32
CROSS_COMPILER = "aarch64-linux-gnu-g++"
INSTRUCTION_SETS = RECIPE["cpu"]["portable"] | RECIPE["cpu"]["aarch64"]
# Each runs on the oldest processor that it is meant for.
PROCESSORS = {"baseline": "cortex-a53", "neon_bf16": "max"}


def _build(name: str, *command: object) -> Path:
    inputs = sorted([*CSRC.glob("core/**/*.h"), *CSRC.glob("cpu/**/*.*"), *HERE.glob("*.[ch]*")])
    command = (*command, *(f"-I{folder}" for folder in (*INCLUDE, HERE.parent)))
    return cached(
        name, inputs, command, lambda path: subprocess.run([*command, "-o", path], check=True)
    )


def _compile(source: Path, instruction_set: str, *more: str) -> Path:
    flags = [*RECIPE["cpu"]["flags"], *INSTRUCTION_SETS[instruction_set], *more]
    flags += [f"-DWARPNORM_ISA={instruction_set}", *shlex.split(os.environ.get("CXXFLAGS", ""))]
    return _build(f"arm-{instruction_set}-{source.name}.o", CROSS_COMPILER, *flags, "-c", source)


def _guest(instruction_set: str) -> Path:
    sources = [path for pattern in RECIPE["cpu"]["sources"] for path in sorted(CSRC.glob(pattern))]
    jobs = [(path, each) for each in sorted({"baseline", instruction_set}) for path in sources]
    jobs.append((HERE / "guest.cpp", "baseline", f"-DBFLOAT16_ISA={instruction_set}"))
    with ThreadPoolExecutor(int(os.environ.get("MAX_JOBS", os.cpu_count()))) as pool:
        objects = pool.map(lambda job: _compile(*job), jobs)
    return _build("arm-guest", CROSS_COMPILER, "-static", *objects)


def _host() -> Path:
    root = Path(torch.__file__).parent
    flags = "-std=c++20", "-shared", "-fPIC", f"-I{root}/include"
    return _build("arm-host.so", "g++", *flags, HERE / "host.cpp", root / "lib/libc10.so")


def start(instruction_set: str) -> str:
    """Returns the name of the kernels. They can serve only tensors that are made after this."""
    if instruction_set not in INSTRUCTION_SETS:
        raise ValueError(f"Arm has {' and '.join(INSTRUCTION_SETS)}, but not {instruction_set!r}")
    memory = os.memfd_create("arena")
    os.ftruncate(memory, ARENA_BYTES)
    command = ["qemu-aarch64", "-cpu", PROCESSORS[instruction_set], _guest(instruction_set)]
    pipe = subprocess.PIPE
    guest = subprocess.Popen([*command, str(memory)], stdin=pipe, stdout=pipe, pass_fds=[memory])
    # The guest ends with this process, which keeps these copies of its pipes open until then.
    pipes = (os.dup(each.fileno()) for each in (guest.stdin, guest.stdout))
    ctypes.CDLL(_host(), ctypes.RTLD_GLOBAL).attach(memory, *pipes)
    return "arm"
