"""Builds libwarpnorm and its Python bindings from the sources and flags in csrc/build.json."""

import copy
import json
import os
import platform
import re
import shlex
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from setuptools import Extension, find_packages, setup
from setuptools.command.egg_info import egg_info
from torch.utils import cpp_extension

ROOT = Path(__file__).resolve().parent
CSRC = ROOT / "csrc"
BUILD = json.loads((CSRC / "build.json").read_text())
INCLUDE = [f"csrc/{folder}" for folder in BUILD["include"]]
CXX = shlex.split(os.environ.get("CXX", "c++"))
OLDEST_GCC = 11
OLDER_STANDARD = re.compile(r"-std=(c|gnu)\+\+(98|[01].)")  # Than C++20.

NINJA_RULE = """\
rule compile
  command = $compiler -MD -MF $out.d -c $in -o $out
  description = $out
  depfile = $out.d
  deps = gcc
"""


class Job(NamedTuple):
    source: str
    target: str
    compiler: list[str]  # With its flags.


def sources(part: str) -> list[str]:
    paths = (path for pattern in BUILD[part]["sources"] for path in CSRC.glob(pattern))
    return sorted(str(path.relative_to(ROOT)) for path in paths)


def check_compiler() -> None:
    """The ops share torch's threads through GNU OpenMP. clang would bring a second runtime."""
    remedy = f"Use g++ {OLDEST_GCC} or later, as in: CC=gcc CXX=g++ pip install ."
    if shutil.which(CXX[0]) is None:
        raise SystemExit(f"warpnorm: the compiler {CXX[0]} was not found. {remedy}")
    listing = subprocess.check_output([*CXX, "-dM", "-E", "-xc++", os.devnull], text=True)
    macros = dict(re.findall(r"#define (\w+) (.*)", listing))
    if "__clang__" in macros:
        cause = "is clang, whose OpenMP runtime cannot share torch's threads"
    elif int(macros["__GNUC__"]) < OLDEST_GCC:
        cause = f"is g++ {macros['__GNUC__']}"
    else:
        return
    raise SystemExit(f"warpnorm: the compiler {shlex.join(CXX)} {cause}. {remedy}")


def cuda_home() -> str | None:
    """The toolkit's root. nvcc is asked, since the one on PATH may be a wrapper script."""
    nvcc = shutil.which("nvcc", path=f"{cpp_extension.CUDA_HOME}/bin") or shutil.which("nvcc")
    if nvcc is None:
        return None
    plan = subprocess.run([nvcc, "--dryrun", "probe.cu"], capture_output=True, text=True).stderr
    top = re.search(r"\bTOP=(.+)", plan)
    return os.path.normpath(top[1]) if top else cpp_extension.CUDA_HOME


def nvcc_version() -> str:
    printed = subprocess.check_output([nvcc()[0], "--version"], text=True)
    return re.findall(r"\bV([\d.]+)", printed)[0]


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


def instruction_sets() -> dict[str, list[str]]:
    """The flags of each build of the CPU kernels."""
    portable, others = BUILD["cpu"]["portable"], BUILD["cpu"].get(platform.machine(), {})
    names = re.findall(r"[^\s,;]+", os.environ.get("WARPNORM_INSTRUCTION_SETS", "")) or others
    for name in names:
        if name not in portable | others:
            known = ", ".join(portable | others)
            raise SystemExit(f"warpnorm: WARPNORM_INSTRUCTION_SETS takes {known}, but has {name!r}")
    # A build for BF16 instructions leaves the other types to the one that it extends.
    wanted = {*names, *(name.removesuffix("_bf16") for name in names)}
    return portable | {name: flags for name, flags in others.items() if name in wanted}


def library(with_cuda: bool) -> Extension:
    """libwarpnorm: the ops, with no Python in them."""
    make = cpp_extension.CUDAExtension if with_cuda else cpp_extension.CppExtension
    extension: Extension = make(
        "warpnorm.lib.libwarpnorm",
        sources("host") + (sources("cuda") if with_cuda else []),
        include_dirs=list(INCLUDE),
        define_macros=[("WARPNORM_WITH_CUDA", None)] if with_cuda else [],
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


def cxx(*flags: str) -> list[str]:
    """The user's flags override these, except for an older standard, which conda exports."""
    given = shlex.split(" ".join(os.environ.get(name, "") for name in ("CPPFLAGS", "CXXFLAGS")))
    own = (flag for flag in given if not OLDER_STANDARD.fullmatch(flag))
    return [*CXX, "-fPIC", "-DNDEBUG", "-Wall", *flags, *own]


def nvcc(*flags: str) -> list[str]:
    host = ["-ccbin", os.environ["CC"]] if "CC" in os.environ else []
    usual = [*cpp_extension.COMMON_NVCC_FLAGS, *cpp_extension._get_cuda_arch_flags()]
    return [f"{cpp_extension.CUDA_HOME}/bin/nvcc", *host, "-Xcompiler=-fPIC", *usual, *flags]


def compile_all(jobs: list[Job], folder: Path) -> None:
    """Compiles what is stale. One pool keeps every core busy, where torch's would be one a part."""

    def path(text: object) -> str:
        return re.sub(r"[$ :]", r"$\g<0>", str(text))

    lines = [f"builddir = {path(folder)}", NINJA_RULE]
    for job in jobs:
        lines.append(f"build {path(job.target)}: compile {path(job.source)}")
        lines.append(f"  compiler = {shlex.join(job.compiler).replace('$', '$$')}")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "build.ninja").write_text("\n".join(lines) + "\n")
    cpp_extension.verify_ninja_availability()
    count = os.environ.get("MAX_JOBS") or len(os.sched_getaffinity(0))
    if subprocess.call(["ninja", "-f", folder / "build.ninja", f"-j{count}"]):
        raise SystemExit("warpnorm: compiling failed, with the errors above")


class Build(cpp_extension.BuildExtension.with_options(no_python_abi_suffix=True, use_ninja=False)):  # type: ignore[misc]
    """torch checks the toolkit, `compile_all` compiles, and setuptools links."""

    def finalize_options(self) -> None:
        super().finalize_options()
        self.force = True  # ninja decides what is stale: it also knows the headers and the flags.
        self.parallel = None  # The first extension compiles for both.

    def run(self) -> None:
        check_compiler()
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
        library = [*self.torch_jobs(LIBRARY), *self.cuda_jobs(), *self.cpu_jobs()]
        bindings = [*self.torch_jobs(BINDINGS)]
        if extension is LIBRARY:
            compile_all(library + bindings, Path(self.build_temp))
        objects = [job.target for job in (library if extension is LIBRARY else bindings)]
        linked = copy.copy(extension)
        linked.sources, linked.extra_objects = [], objects
        super().build_extension(linked)

    # ninja goes by file times, which an installer may set back. So the objects that include torch's
    # or a toolkit's headers lie in a folder named after its version, and the rest outlive both.

    def torch_jobs(self, extension: Extension) -> Iterator[Job]:
        shared = [f"-I{folder}" for folder in (*extension.include_dirs, *self.include_dirs)]
        shared += [f"-D{name}" for name, _ in extension.define_macros]
        for source in sorted({*map(str, extension.sources)} - {*sources("cuda")}):
            target = f"{self.build_temp}/torch{torch.__version__}/{source}.o"
            yield Job(source, target, cxx(*shared, *BUILD["host"]["flags"]))

    def cuda_jobs(self) -> Iterator[Job]:
        if NO_CUDA:
            return
        of_torch = cpp_extension.include_paths()
        toolkit = (path for path in cpp_extension.include_paths("cuda") if path not in of_torch)
        shared = [f"-I{folder}" for folder in (*INCLUDE, *toolkit)]
        objects = f"{self.build_temp}/cuda{nvcc_version()}"
        for source in sources("cuda"):
            compiler, part = (nvcc, "cuda") if source.endswith(".cu") else (cxx, "host")
            yield Job(source, f"{objects}/{source}.o", compiler(*shared, *BUILD[part]["flags"]))

    def cpu_jobs(self) -> Iterator[Job]:
        """The same sources for each instruction set, which no `-march` of the user's undoes."""
        shared = [*(f"-I{folder}" for folder in INCLUDE), *BUILD["cpu"]["flags"]]
        for name, flags in INSTRUCTION_SETS.items():
            compiler = [*cxx(*shared), *flags, f"-DWARPNORM_ISA={name}"]
            for source in sources("cpu"):
                yield Job(source, f"{self.build_temp}/{name}/{source}.o", compiler)

    def copy_extensions_to_source(self) -> None:
        (ROOT / "python/warpnorm/lib").mkdir(exist_ok=True)
        super().copy_extensions_to_source()


class Metadata(egg_info):
    """What is built works only with the torch that it was compiled against, and so requires that.

    The sources suit any torch, and pyproject.toml has to say so: uv chooses one before it builds.
    """

    def run(self) -> None:
        if "sdist" not in self.distribution.commands:
            exact = f"torch=={torch.__version__.partition('+')[0]}"
            others = (x for x in self.distribution.install_requires if not x.startswith("torch"))
            required = [exact, *others]
            self.distribution.install_requires = required
            self.distribution.metadata.install_requires = required
        super().run()


if torch.__version__ < "2.11.0.dev0":
    raise SystemExit(f"warpnorm needs torch 2.11 or later, but found {torch.__version__}")
INSTRUCTION_SETS = instruction_sets()
NO_CUDA = reason_for_no_cuda()
if not NO_CUDA:
    cpp_extension.CUDA_HOME = cuda_home()
LIBRARY = library(with_cuda=not NO_CUDA)
BINDINGS = cpp_extension.CppExtension("warpnorm._C", ["csrc/bindings.cpp"])

setup(
    package_dir={"": "python"},
    packages=find_packages("python"),
    ext_modules=[LIBRARY, BINDINGS],
    cmdclass={"build_ext": Build, "egg_info": Metadata},
)
