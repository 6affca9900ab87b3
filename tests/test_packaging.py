"""Each way of installing gives a package that works outside the checkout.

The tests marked `packaging` build the library. With ccache, only the first such build is slow.
"""

import json
import os
import platform
import shutil
import site
import sys
import sysconfig
import tarfile
import venv
from pathlib import Path

import pytest
import setuptools
import torch

import warpnorm
from building import (
    LIBTORCH_EXAMPLE_OUTPUT,
    ROOT,
    cmake,
    declared_names,
    exported_names,
    run,
    run_libtorch_example,
)

# For the builds that ccache cannot help.
QUICK_BUILD = {"CXXFLAGS": "-O0", "WARPNORM_INSTRUCTION_SETS": "baseline"}

# What conda's g++ exports on activation, but for its folders. The last -O0 only saves time.
CONDA_FLAGS = {
    "CPPFLAGS": "-DNDEBUG -D_FORTIFY_SOURCE=2 -O2",
    "CXXFLAGS": "-fvisibility-inlines-hidden -std=c++17 -fmessage-length=0 -march=nocona "
    "-mtune=haswell -ftree-vectorize -fPIC -fstack-protector-strong -fno-plt -O2 "
    "-ffunction-sections -pipe -O0",
    "LDFLAGS": "-Wl,-O2 -Wl,--sort-common -Wl,--as-needed -Wl,-z,relro -Wl,-z,now "
    "-Wl,--disable-new-dtags -Wl,--gc-sections -Wl,--allow-shlib-undefined",
}

# Stands for g++ and for nvcc. It logs each source, and writes empty files.
IDLE_COMPILER = """#!/bin/sh
echo "TOP={toolkit}" >&2
echo "#define __GNUC__ 12"
echo "release $NVCC_RELEASE, V$NVCC_RELEASE.1"
while [ $# -gt 0 ]; do
  case $1 in
    -c) echo "$2" >> "{log}" ;;
    -o | -MF) : > "$2" ;;
  esac
  shift
done
"""


class Environment:
    """A virtual environment that borrows the packages in `borrowed`, to spare a copy of torch."""

    def __init__(self, folder, borrowed):
        self.root = folder / "venv"
        venv.create(self.root, symlinks=True)
        self.python = self.root / "bin/python"
        self.site = Path(sysconfig.get_path("platlib", "venv", {"platbase": self.root}))
        (self.site / "borrowed.pth").write_text("\n".join(map(str, borrowed)))

    def run(self, *arguments, cwd=None, **variables):
        return run(self.python, *arguments, cwd=cwd or self.root, PYTHONPATH=None, **variables)

    def pip(self, *arguments):
        return self.run("-m", "pip", *arguments)

    def assert_works(self):
        assert not (self.site / "torch").exists(), "the install brought a torch of its own"
        self.assert_works_with_its_torch()

    def assert_works_with_its_torch(self):
        package = self.site / "warpnorm"
        printed = self.run("-m", "warpnorm")
        assert f"built against torch {torch.__version__}\n" in printed
        assert "not built (WARPNORM_CUDA is 0)" in printed
        assert "Self-check passed" in printed
        (record,) = self.site.glob("warpnorm-*.dist-info/METADATA")
        assert (
            f"Requires-Dist: torch=={torch.__version__.partition('+')[0]}\n" in record.read_text()
        )
        shipped = ["__main__.py", "py.typed", "lib/cmake/warpnorm/warpnormConfig.cmake"]
        for name in [*shipped, "include/warpnorm/warpnorm.h", "include/warpnorm/reduce.cuh"]:
            assert (package / name).is_file()


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path, site.getsitepackages())


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """A repository of its own, holding the working tree's sources and nothing that was built."""
    builds = tmp_path / "builds"
    copy = builds / "checkout"
    files = run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in files.splitlines():
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    author = "-c", "user.name=test", "-c", "user.email=test@example.com"
    for command in (["init"], ["add", "."], [*author, "commit", "--no-gpg-sign", "-m", "Copy"]):
        run("git", *command, cwd=copy)
    # Installers build under TMPDIR, where ccache can then see the same relative paths each time.
    monkeypatch.setenv("TMPDIR", str(builds))
    monkeypatch.setenv("UV_CACHE_DIR", str(builds / "uv"))
    monkeypatch.setenv("CCACHE_BASEDIR", str(builds))
    monkeypatch.setenv("CCACHE_NOHASHDIR", "1")
    monkeypatch.setenv("PIP_NO_CACHE_DIR", "1")
    monkeypatch.setenv("WARPNORM_CUDA", "0")
    return copy


@pytest.mark.packaging
def test_pip_builds_a_git_url_against_the_installed_torch(environment, checkout):
    # Unless forced, pip would be content with a borrowed warpnorm of the same version.
    environment.pip("install", "--force-reinstall", "--no-deps", f"git+{checkout.as_uri()}")
    environment.pip("install", "--no-index", "warpnorm")  # The installed torch meets its needs.
    environment.assert_works()


@pytest.mark.packaging
def test_the_sdist_builds_a_wheel_without_isolation(environment, checkout, tmp_path):
    environment.run("-m", "build", "--sdist", "--no-isolation", "--outdir", tmp_path, checkout)
    shutil.rmtree(checkout)
    (sdist,) = tmp_path.glob("*.tar.gz")
    with tarfile.open(sdist) as archive:
        record = archive.extractfile(f"warpnorm-{warpnorm.__version__}/PKG-INFO").read().decode()
    assert "Requires-Dist: torch>=2.11\n" in record
    environment.pip("wheel", "--no-build-isolation", "--no-deps", "--wheel-dir", tmp_path, sdist)
    (wheel,) = tmp_path.glob("*.whl")
    environment.pip("install", "--force-reinstall", "--no-deps", wheel)
    environment.assert_works()


@pytest.mark.packaging
def test_uv_installs_without_isolation(environment, checkout):
    options = "--no-build-isolation", "--no-deps", "--python", environment.python
    run(sys.executable, "-m", "uv", "pip", "install", *options, checkout, PYTHONPATH=None)
    environment.assert_works()


@pytest.mark.packaging
def test_uv_add_builds_against_the_torch_of_the_project(checkout, tmp_path):
    environment = Environment(tmp_path, [])
    (tmp_path / "pyproject.toml").write_text(f"""
[project]
name = "user"
version = "1"
requires-python = "=={platform.python_version()}"
dependencies = ["torch=={torch.__version__}"]

[tool.uv]
index = [{{ url = "{index_of_torch(tmp_path / "index")}" }}]
environments = ["sys_platform == 'linux' and platform_machine == '{platform.machine()}'"]

[tool.uv.extra-build-dependencies]
warpnorm = [{{ requirement = "torch", match-runtime = true }}]
""")
    settings = {"UV_PROJECT_ENVIRONMENT": environment.root, "PYTHONPATH": None, **QUICK_BUILD}
    run(sys.executable, "-m", "uv", "add", "--no-workspace", checkout, cwd=tmp_path, **settings)
    environment.assert_works_with_its_torch()


def index_of_torch(folder):
    """Of torch's wheels in `PIP_FIND_LINKS`, if any. uv matches a build only from an index."""
    folder.mkdir()
    links = map(Path, os.environ.get("PIP_FIND_LINKS", "").split())
    wheels = [wheel.resolve() for link in links for wheel in link.glob("torch-*.whl")]
    if wheels:
        (folder / "torch").mkdir()
        page = "".join(f'<a href="{wheel.as_uri()}">{wheel.name}</a>' for wheel in wheels)
        (folder / "torch/index.html").write_text(page)
    return folder.as_uri()


@pytest.mark.packaging
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the flags are x86-64's")
def test_the_build_works_under_the_flags_of_condas_compilers(environment, checkout, monkeypatch):
    for name, value in (QUICK_BUILD | CONDA_FLAGS).items():
        monkeypatch.setenv(name, value)
    environment.pip("install", "--force-reinstall", "--no-deps", checkout)
    environment.assert_works()


@pytest.mark.packaging
def test_a_rebuild_for_another_torch_keeps_the_kernels(checkout, tmp_path, monkeypatch):
    toolkit, log = tmp_path / "toolkit", tmp_path / "compiled"
    (toolkit / "bin").mkdir(parents=True)
    for name in ("nvcc", "g++"):
        (toolkit / "bin" / name).write_text(IDLE_COMPILER.format(toolkit=toolkit, log=log))
        (toolkit / "bin" / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{toolkit}/bin", prepend=os.pathsep)
    settings = {"CXX": "g++", "CUDA_HOME": toolkit, "WARPNORM_CUDA": 1, "TORCH_CUDA_ARCH_LIST": 9.0}

    def compiled_for(version, cuda):
        packages = torch_as(version, cuda, tmp_path / version)
        environment = Environment(packages.parent, [packages, *site.getsitepackages()])
        log.write_text("")
        command = "-m", "pip", "install", "--force-reinstall", "--no-deps", "--no-cache-dir", "."
        environment.run(*command, cwd=checkout, NVCC_RELEASE=cuda, **settings)
        return set(log.read_text().split())

    everything = compiled_for("2.98.0", cuda="13.0")
    for_torch = {"csrc/bindings.cpp", "csrc/ops/unit.cpp"}
    for_cuda = {name for name in everything if name.startswith("csrc/cuda/")}
    assert {"csrc/cuda/row_forward.cu", "csrc/cpu/kernels/row_forward.cpp"} < everything
    assert compiled_for("2.99.0", cuda="13.0") == for_torch
    assert compiled_for("2.99.1", cuda="12.9") == for_torch | for_cuda


def torch_as(version, cuda, folder):
    """A folder of packages that holds this torch, under other version numbers."""
    shutil.copytree(torch.__path__[0], copy := folder / "packages/torch", copy_function=os.symlink)
    text = (copy / "version.py").read_text()
    (copy / "version.py").unlink()
    (copy / "version.py").write_text(f"{text}\n__version__, cuda = {version!r}, {cuda!r}\n")
    return copy.parent


@pytest.mark.packaging
def test_cmake_installs_the_same_library(checkout, tmp_path):
    build, prefix = checkout / "build", tmp_path / "prefix"
    cmake(checkout, build, torch.utils.cmake_prefix_path)
    run("cmake", "--install", build, "--prefix", prefix)
    shutil.rmtree(checkout)
    assert exported_names(prefix / "lib/libwarpnorm.so") == declared_names(prefix / "include")
    printed = run_libtorch_example(tmp_path / "example", prefix, torch.utils.cmake_prefix_path)
    assert printed.endswith(LIBTORCH_EXAMPLE_OUTPUT)


def test_the_build_asks_for_torch_only_where_there_is_none(environment, tmp_path):
    tools = tmp_path / "tools"
    tools.mkdir()
    for name in ("setuptools", "_distutils_hack"):
        (tools / name).symlink_to(Path(setuptools.__file__).parents[1] / name)
    # As under pip's isolation, the path holds the build's tools in place of the environment.
    ask = f"""
import sys
sys.path = [path for path in sys.path if "site-packages" not in path]
sys.path += {[str(ROOT / "tools/build"), str(tools)]}
import backend
print(backend.get_requires_for_build_wheel())
"""
    assert environment.run("-c", ask).splitlines()[-1] == "[]"
    assert "torch>=2.11" in Environment(tmp_path / "empty", []).run("-c", ask)


def test_import_under_another_torch_names_both_versions_and_the_remedy(tmp_path):
    copy = tmp_path / "warpnorm"
    shutil.copytree(Path(warpnorm.__file__).parent, copy, ignore=shutil.ignore_patterns("*.so"))
    record = copy / "_build.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"torch": "2.0.1+cu117"}))
    printed = run(sys.executable, "-c", "import warpnorm", fails=True, cwd=tmp_path)
    assert f"built against torch 2.0.1+cu117, but this is torch {torch.__version__}" in printed
    assert "pip install --force-reinstall" in printed


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        ("yes", "WARPNORM_CUDA must be 0 or 1, but is 'yes'"),
        ("1", "WARPNORM_CUDA is 1, but " + ("n" if torch.version.cuda else "torch")),
    ],
)
def test_a_cuda_build_that_cannot_be_made_is_refused(choice, message):
    no_gpu = {"CUDA_VISIBLE_DEVICES": "", "TORCH_CUDA_ARCH_LIST": None, "WARPNORM_CUDA": choice}
    assert message in run(sys.executable, "setup.py", "--version", fails=True, cwd=ROOT, **no_gpu)


@pytest.mark.parametrize("names", ["baseline mmx", "baseline,mmx", "baseline, mmx", "baseline;mmx"])
def test_only_the_unknown_instruction_set_of_a_list_is_refused(names):
    command = sys.executable, "setup.py", "--version"
    printed = run(*command, fails=True, cwd=ROOT, WARPNORM_INSTRUCTION_SETS=names)
    assert "WARPNORM_INSTRUCTION_SETS takes baseline, " in printed and "has 'mmx'" in printed


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the sets are x86-64's")
def test_a_build_for_bf16_instructions_keeps_the_other_types_vectorised():
    script = "import runpy; print(*runpy.run_path('setup.py')['INSTRUCTION_SETS'])"
    command = sys.executable, "-c", script, "--version"
    printed = run(*command, cwd=ROOT, WARPNORM_INSTRUCTION_SETS="avx512_bf16")
    assert "baseline avx512 avx512_bf16" in printed.splitlines()


@pytest.mark.parametrize(
    ("macros", "cause"), [("-D__clang__=1", "is clang"), ("-U__GNUC__ -D__GNUC__=10", "is g++ 10")]
)
def test_a_compiler_that_cannot_work_is_refused_before_anything_is_built(macros, cause, tmp_path):
    command = sys.executable, "setup.py", "build_ext", "-b", tmp_path, "-t", tmp_path
    printed = run(*command, fails=True, cwd=ROOT, CXX=f"g++ {macros}")
    assert cause in printed and "Use g++ 11 or later" in printed
    assert not list(tmp_path.iterdir())
