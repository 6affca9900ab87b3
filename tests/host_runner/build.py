"""Builds the runner into build/host_runner. Each product is named for all that goes into it."""

import fcntl
import functools
import hashlib
import json
import os
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from torch.utils.cpp_extension import COMMON_NVCC_FLAGS

HERE = Path(__file__).resolve().parent
CSRC = HERE.parents[1] / "csrc"
BUILD = HERE.parents[1] / "build" / "host_runner"

RECIPE = json.loads((CSRC / "build.json").read_text())
KERNELS = sorted(path for pattern in RECIPE["cuda"]["sources"] for path in CSRC.glob(pattern))
EMULATOR = sorted(HERE.glob("emulator/**/*.cpp"))
INCLUDE = [*(CSRC / folder for folder in RECIPE["include"]), HERE]

NVCC_FLAGS = [*COMMON_NVCC_FLAGS, *RECIPE["cuda"]["flags"], "-Xcompiler=-fPIC"]
HOST_FLAGS = [*RECIPE["host"]["flags"], "-fPIC"]
EMULATOR_FLAGS = [
    *("-std=c++20", "-O2", "-march=native", "-fPIC", "-fvisibility=hidden"),
    *("-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"),
]


@functools.cache
def _toolkit() -> str:
    """The toolkit's root. nvcc is asked, since the one on PATH may be a wrapper script."""
    plan = subprocess.run(["nvcc", "--dryrun", "-c", "x.cu"], capture_output=True, text=True)
    return os.path.realpath(re.search(r"\bTOP=(.+)", plan.stderr)[1])


def _with_headers(source: Path) -> list[Path]:
    found = [source]
    for path in found:
        for name in re.findall(r'#include "(.+)"', path.read_text()):
            candidates = (folder / name for folder in (path.parent, *INCLUDE))
            found += [header for header in candidates if header.exists() and header not in found]
    return found


def cached(
    name: str, inputs: Iterable[Path], recipe: object, make: Callable[[Path], object]
) -> Path:
    """The file `name`, made by `make(file)` in an empty folder unless it has been made before."""
    digest = hashlib.sha256(repr(recipe).encode() + b"".join(map(Path.read_bytes, inputs)))
    folder = BUILD / f"{name}-{digest.hexdigest()[:16]}"
    BUILD.mkdir(parents=True, exist_ok=True)
    with (BUILD / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=BUILD) as scratch:
                unfinished = Path(scratch, "product")
                unfinished.mkdir()
                make(unfinished / name)
                unfinished.rename(folder)
    return folder / name


def compile_cuda(source: Path, architecture: str) -> Path:
    """nvcc's host object, with its PTX beside it. A virtual target spares making machine code."""
    virtual = architecture.replace("sm_", "compute_")
    flags = [*NVCC_FLAGS, f"-gencode=arch={virtual},code={virtual}"]

    def make(target: Path) -> None:
        with tempfile.TemporaryDirectory(dir=BUILD) as kept:
            _compile("nvcc", [*flags, "--keep", f"--keep-dir={kept}"], source, target)
            Path(kept, f"{source.stem}.ptx").rename(target.with_suffix(".ptx"))

    return cached(f"{source.name}.o", _with_headers(source), (flags, _toolkit()), make)


def compile_host(source: Path) -> Path:
    flags = EMULATOR_FLAGS if source in EMULATOR else HOST_FLAGS
    flags = [*flags, f"-isystem{_toolkit()}/include"]
    make = functools.partial(_compile, "g++", flags, source)
    return cached(f"{source.name}.o", _with_headers(source), flags, make)


def _compile(compiler: str, flags: list[str], source: Path, target: Path) -> None:
    include = [f"-I{folder}" for folder in INCLUDE]
    subprocess.run([compiler, *flags, *include, "-c", source, "-o", target], check=True)


def compile_all(sources: list[Path], architecture: str) -> list[Path]:
    def compile_one(source: Path) -> Path:
        return (
            compile_cuda(source, architecture) if source.suffix == ".cu" else compile_host(source)
        )

    with ThreadPoolExecutor(int(os.environ.get("MAX_JOBS", os.cpu_count()))) as pool:
        return list(pool.map(compile_one, sources))


def link(objects: list[Path], *flags: str) -> Path:
    def make(target: Path) -> None:
        options = ["-shared", "-Wl,-z,defs", "-Wl,-Bsymbolic", *flags]
        subprocess.run(["g++", *objects, *options, "-o", target], check=True)

    return cached("runner.so", [], ([path.parent.name for path in objects], flags), make)
