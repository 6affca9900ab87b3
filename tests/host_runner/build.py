"""Compiles CUDA sources with g++ against the emulator, into build/host_runner."""

import fcntl
import functools
import hashlib
import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).resolve().parent
CSRC = HERE.parents[1] / "csrc"
BUILD = HERE.parents[1] / "build" / "host_runner"

EMULATOR = sorted(HERE.glob("*.cpp"))
KERNELS = sorted([*CSRC.glob("cuda/*.cu"), *CSRC.glob("cuda/*.cpp")])
INCLUDE = [HERE / "include", CSRC, CSRC / "include"]
FLAGS = [
    *("-std=c++20", "-O1", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing"),
    "-ffp-contract=off",  # As nvcc's --fmad=false.
    "-fcf-protection=none",  # Fibers jump between stacks.
    "-Wno-attributes",
]


@functools.cache
def toolkit_include():
    """The directory of the CUDA toolkit's headers, or None."""
    if not shutil.which("nvcc"):
        return None
    # nvcc may be a wrapper script, so ask it where it lives.
    plan = subprocess.run(["nvcc", "--dryrun", "-c", "x.cu"], capture_output=True, text=True)
    return re.search(r'INCLUDES="-I([^"]+)"', plan.stderr)[1]


def _compile(source, flags, headers):
    """The object file, named for everything that goes into it."""
    digest = hashlib.sha256(repr(flags).encode() + headers + source.read_bytes()).hexdigest()
    target = BUILD / f"{source.stem}-{digest[:16]}.o"
    if not target.exists():
        _produce(target, *flags, "-x", "c++", "-c", source)
    return target


def _produce(target, *arguments):
    unfinished = target.with_suffix(".tmp")
    subprocess.run(["g++", *arguments, "-o", unfinished], check=True)
    unfinished.rename(target)


def compile_all(sources, *, shadow=None, flags=()):
    """Object files for `sources`. Headers under the directory `shadow` replace the real ones."""
    include = [shadow, *INCLUDE] if shadow else INCLUDE
    patterns = ("core/*.h", "cuda/*h", "warpnorm/*.cuh", "*.h")
    headers = b"".join(
        path.read_bytes()
        for directory in include
        for pattern in patterns
        for path in sorted(directory.glob(pattern))
    )
    flags = [*FLAGS, *flags, *(f"-I{path}" for path in include), f"-isystem{toolkit_include()}"]
    BUILD.mkdir(parents=True, exist_ok=True)
    with (BUILD / "lock").open("w") as lock, ThreadPoolExecutor(os.cpu_count()) as pool:
        fcntl.flock(lock, fcntl.LOCK_EX)
        return list(pool.map(lambda source: _compile(source, flags, headers), sources))


def link(objects, *flags):
    digest = hashlib.sha256(repr((objects, flags)).encode()).hexdigest()
    target = BUILD / f"runner-{digest[:16]}.so"
    with (BUILD / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not target.exists():
            _produce(target, "-shared", "-Wl,-z,defs", "-Wl,-Bsymbolic", *objects, *flags)
    return target
