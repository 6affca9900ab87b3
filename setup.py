"""Builds libwarpnorm and its Python bindings from the sources and flags in csrc/build.json."""

import json
import os
import platform
import re
import shutil
import subprocess
from pathlib import Path
from typing import Any

import torch
from setuptools import Extension, find_packages, setup
from torch.utils import cpp_extension

ROOT = Path(__file__).resolve().parent
CSRC = ROOT / "csrc"
BUILD = json.loads((CSRC / "build.json").read_text())
INCLUDE = [str(CSRC / folder) for folder in BUILD["include"]]


def sources(part: str) -> list[str]:
    paths = (path for pattern in BUILD[part]["sources"] for path in CSRC.glob(pattern))
    return sorted(str(path.relative_to(ROOT)) for path in paths)


def cuda_home() -> str | None:
    """The toolkit's root. nvcc is asked, since the one on PATH may be a wrapper script."""
    nvcc = shutil.which("nvcc", path=f"{cpp_extension.CUDA_HOME}/bin") or shutil.which("nvcc")
    if nvcc is None:
        return None
    plan = subprocess.run([nvcc, "--dryrun", "probe.cu"], capture_output=True, text=True).stderr
    top = re.search(r"\bTOP=(.+)", plan)
    return os.path.normpath(top[1]) if top else cpp_extension.CUDA_HOME


def reason_for_no_cuda() -> str | None:
    """Why this build is CPU-only, or None if it has CUDA."""
    choice = os.environ.get("WARPNORM_CUDA", "")
    if choice not in ("", "0", "1"):
        raise SystemExit(f"warpnorm: WARPNORM_CUDA must be 0 or 1, but is {choice!r}")
    if choice == "0":
        return "WARPNORM_CUDA is 0"
    if torch.version.cuda is None:
        reason = f"torch {torch.__version__} has no CUDA"
    elif cuda_home() is None:
        reason = "nvcc is neither on PATH nor under CUDA_HOME"
    elif not (os.environ.get("TORCH_CUDA_ARCH_LIST") or torch.cuda.is_available()):
        reason = "no GPU is visible and TORCH_CUDA_ARCH_LIST is not set"
    else:
        return None
    if choice == "1":
        raise SystemExit(f"warpnorm: WARPNORM_CUDA is 1, but {reason}")
    return reason


def library(with_cuda: bool) -> Extension:
    """libwarpnorm: the ops, with no Python in them."""
    make = cpp_extension.CUDAExtension if with_cuda else cpp_extension.CppExtension
    extension: Extension = make(
        "warpnorm.lib.libwarpnorm",
        sources("host") + (sources("cuda") if with_cuda else []),
        include_dirs=list(INCLUDE),
        define_macros=[("WARPNORM_WITH_CUDA", None)] if with_cuda else [],
        extra_compile_args={"cxx": BUILD["host"]["flags"][:], "nvcc": BUILD["cuda"]["flags"][:]},
        extra_link_args=[
            *BUILD["link"],
            "-Wl,-soname,libwarpnorm.so",
            f"-Wl,--version-script={CSRC / 'exports.map'}",
        ],
        runtime_library_dirs=["$ORIGIN/../../torch/lib"],
    )
    extension.libraries.remove("torch_python")
    extension.libraries.remove("torch")  # It only gathers the others, and C++ programs skip it.
    return extension


class Build(cpp_extension.BuildExtension.with_options(no_python_abi_suffix=True)):  # type: ignore[misc]
    def finalize_options(self) -> None:
        super().finalize_options()
        self.force = True  # ninja decides what is stale: it also knows the headers and the flags.
        self.parallel = None  # The bindings link to the library.
        self.build_temp += f"-torch{torch.__version__}"

    def run(self) -> None:
        print("warpnorm:", f"building for the CPU only: {NO_CUDA}" if NO_CUDA else "with CUDA")
        super().run()
        package = Path(self.get_ext_fullpath("warpnorm._C")).parent
        shutil.copytree(CSRC / "include", package / "include", dirs_exist_ok=True)
        shutil.copytree(ROOT / "cmake", package / "lib/cmake/warpnorm", dirs_exist_ok=True)
        flags = [] if NO_CUDA else cpp_extension._get_cuda_arch_flags()
        record = {
            "torch": torch.__version__,
            "no_cuda": NO_CUDA,
            "cuda_architectures": [flag.rpartition("code=")[2] for flag in flags],
        }
        (package / "_build.json").write_text(json.dumps(record))

    def build_extension(self, extension: Extension) -> None:
        if extension is LIBRARY:
            extension.extra_objects = self.compile_cpu_kernels()
        else:
            extension.extra_objects = [self.get_ext_fullpath(LIBRARY.name)]
        super().build_extension(extension)

    def compile_cpu_kernels(self) -> list[str]:
        """Compiles the same sources once for each instruction set."""
        cpu = BUILD["cpu"]
        objects: list[Any] = []
        for name, flags in (cpu["portable"] | cpu.get(platform.machine(), {})).items():
            objects += self.compiler.compile(
                sources("cpu"),
                output_dir=f"{self.build_temp}/{name}",
                include_dirs=INCLUDE,
                macros=[("WARPNORM_ISA", name)],
                extra_postargs=cpu["flags"] + flags,
            )
        return objects

    def copy_extensions_to_source(self) -> None:
        (ROOT / "python/warpnorm/lib").mkdir(exist_ok=True)
        super().copy_extensions_to_source()


if torch.__version__ < "2.11.0.dev0":
    raise SystemExit(f"warpnorm needs torch 2.11 or later, but found {torch.__version__}")
NO_CUDA = reason_for_no_cuda()
if not NO_CUDA:
    cpp_extension.CUDA_HOME = cuda_home()
LIBRARY = library(with_cuda=not NO_CUDA)
BINDINGS = cpp_extension.CppExtension(
    "warpnorm._C",
    ["csrc/bindings.cpp"],
    include_dirs=list(INCLUDE),
    extra_compile_args=BUILD["host"]["flags"][:],
    runtime_library_dirs=["$ORIGIN/lib"],
)

setup(
    package_dir={"": "python"},
    packages=find_packages("python"),
    # The library works only with the torch that it was compiled against.
    install_requires=[f"torch=={torch.__version__.partition('+')[0]}", "numpy"],
    ext_modules=[LIBRARY, BINDINGS],
    cmdclass={"build_ext": Build},
)
