"""Builds a C++ extension against the installed warpnorm, and checks its ops.

The CUDA kernel is built if a GPU is visible or TORCH_CUDA_ARCH_LIST is set, and run on a GPU.
"""

import os
from pathlib import Path

import torch
from torch.utils.cpp_extension import load

import warpnorm

here = Path(__file__).parent
with_cuda = torch.cuda.is_available() or (
    torch.version.cuda is not None and "TORCH_CUDA_ARCH_LIST" in os.environ
)
load(
    "warpnorm_example",
    [str(here / "ops.cpp"), *([str(here / "row_deviation.cu")] if with_cuda else [])],
    extra_cflags=["-std=c++20", *(["-DWITH_CUDA"] if with_cuda else [])],
    extra_include_paths=[warpnorm.get_include()],
    extra_ldflags=[f"-L{warpnorm.get_library_dir()}", "-lwarpnorm"],
    is_python_module=False,
)

x, scale, shift = (torch.randn(4, 300, requires_grad=True) for _ in range(3))
got = torch.ops.example.modulate(x, scale, shift)
want = torch.nn.functional.layer_norm(x, [300]) * (1 + scale) + shift
torch.testing.assert_close(got, want)
torch.testing.assert_close(torch.autograd.grad(got.sum(), x), torch.autograd.grad(want.sum(), x))
print("modulate matches torch, forward and backward")

if torch.cuda.is_available():
    rows = x.detach().cuda()
    torch.testing.assert_close(torch.ops.example.row_deviation(rows), rows.std(1, correction=0))
    print("row_deviation matches torch")
elif with_cuda:
    print("row_deviation was compiled, but there is no GPU to run it on")
