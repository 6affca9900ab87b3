"""The installed library, headers and CMake package serve other C++ code."""

import ctypes
import shutil
import sys
from pathlib import Path

import pytest
import torch

import warpnorm
from building import (
    LIBTORCH_EXAMPLE_OUTPUT,
    ROOT,
    declared_names,
    exported_names,
    run,
    run_libtorch_example,
)

LIBRARY = Path(warpnorm.get_library_dir(), "libwarpnorm.so")


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"needs {program}")


def test_the_library_exports_every_op_and_nothing_else():
    ops = sorted(f"warpnorm::{name}" for name in warpnorm.functional.__all__)
    assert exported_names(LIBRARY) == declared_names(warpnorm.get_include()) == ops


def test_the_library_needs_no_python():
    dependencies = [x for x in run("readelf", "--dynamic", LIBRARY).splitlines() if "NEEDED" in x]
    assert any("libc10.so" in line for line in dependencies)
    assert not any("python" in line for line in dependencies)
    wanted = run("nm", "--dynamic", "--undefined-only", "--just-symbols", LIBRARY).split()
    assert not [symbol for symbol in wanted if symbol.startswith(("Py", "_Py"))]


@needs("g++")
def test_the_fused_functions_pass_on_their_arguments(tmp_path):
    library, torch_folder = tmp_path / "calls.so", Path(torch.__file__).parent
    headers = "-I", warpnorm.get_include(), "-isystem", torch_folder / "include"
    linked = LIBRARY, "-L", torch_folder / "lib", "-ltorch_cpu", "-lc10"
    source = ROOT / "tests/cpp_calls.cpp"
    run("g++", "-std=c++20", "-shared", "-fPIC", *headers, source, *linked, "-o", library)
    mismatches = ctypes.CDLL(str(library)).mismatches
    mismatches.restype = ctypes.c_char_p
    assert mismatches() == b""


@needs("cmake")
def test_a_libtorch_program_finds_the_package_and_gets_gradients(tmp_path):
    prefixes = warpnorm.cmake_prefix_path, torch.utils.cmake_prefix_path
    assert run_libtorch_example(tmp_path, *prefixes).endswith(LIBTORCH_EXAMPLE_OUTPUT)


def test_another_extension_calls_warpnorm(tmp_path):
    printed = run(
        sys.executable, ROOT / "examples/extension/main.py", TORCH_EXTENSIONS_DIR=tmp_path
    )
    assert "modulate matches torch, forward and backward" in printed


@needs("nvcc")
def test_another_cuda_kernel_compiles_with_the_reduction_header_alone(tmp_path):
    source, ptx = ROOT / "examples/extension/row_deviation.cu", tmp_path / "kernel.ptx"
    flags = "-std=c++17", "-arch=sm_90", "-Werror=all-warnings", "--ptx"
    run("nvcc", *flags, "-I", warpnorm.get_include(), source, "-o", ptx)
    assert "shfl.sync" in ptx.read_text()
