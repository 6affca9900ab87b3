"""Each way of installing gives a package that works outside the checkout.

The tests marked `packaging` build the library. With ccache, only the first such build is slow.
"""

import json
import platform
import shutil
import site
import sys
import sysconfig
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
        package = self.site / "warpnorm"
        printed = self.run("-m", "warpnorm")
        assert f"built against torch {torch.__version__}\n" in printed
        assert "not built (WARPNORM_CUDA is 0)" in printed
        assert "Self-check passed" in printed
        assert not (self.site / "torch").exists(), "the install brought a torch of its own"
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
