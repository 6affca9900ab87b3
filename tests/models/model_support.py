"""Shared by the tests of the model tools."""

import copy
from collections import Counter
from itertools import accumulate
from unittest import mock

import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode

import warpnorm


class KernelCount(TorchDispatchMode):
    """Counts the ops that reach a kernel, as "aten::add" or "warpnorm::_fused(row_norm)"."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        step = f"({args[0]})" if func.name().startswith("warpnorm::_fused") else ""
        self.counts[func._schema.name + step] += 1
        return func(*args, **(kwargs or {}))

    @property
    def fused(self):
        return sum(count for name, count in self.counts.items() if name.startswith("warpnorm::"))


def fused_calls(function, *args, **kwargs):
    with KernelCount() as kernels:
        function(*args, **kwargs)
    return kernels.fused


def memory_of(function):
    """The bytes that the allocator has out when `function` returns, and the most on the way."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        result = function()
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    totals = [0, *accumulate(event.nbytes() for event in events if event.name() == "[memory]")]
    del result
    return totals[-1], max(totals)


def bytes_kept(function):
    return memory_of(function)[0]


def cuda_autocast():
    """For fake tensors. Made without a GPU, it would turn itself off."""
    with mock.patch.multiple(torch.cuda, is_available=lambda: True, is_bf16_supported=lambda: True):
        return torch.autocast("cuda", torch.bfloat16)


def randomised(module):
    """Moves the vectors away from their initial ones and zeros, which hide mistakes."""
    with torch.no_grad():
        for parameter in module.parameters():
            if parameter.ndim == 1:
                parameter.add_(0.3 * torch.randn_like(parameter))
    return module


def with_patched_copy(module):
    twin = copy.deepcopy(randomised(module))
    return module, twin, warpnorm.patch(twin)


def assert_near(got, expected, tolerance=None, floor=0):
    """Relative to the largest expected value, so that zeros cannot pass for small values."""
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    tolerance = tolerance or max(1e-5, 2 * torch.finfo(got.dtype).eps)
    scale = max(floor, expected.abs().max().item())
    assert (got.double() - expected.double()).abs().max() <= tolerance * scale


def assert_all_near(got, expected, tolerance=None):
    """Some gradients, such as a key's bias's, are zero but for the rounding of the others."""
    floor = 0.05 * max(each.abs().max().item() for each in expected)
    for have, want in zip(got, expected, strict=True):
        assert_near(have, want, tolerance, floor)


def assert_same_function(original, patched, input):
    """Outputs, their strides, and in fp32 every gradient."""
    results = []
    for module in (original, patched):
        torch.manual_seed(1)
        x = input.detach().requires_grad_()
        output = module(x)
        wrt = [x, *module.parameters()]
        cotangent = torch.randn(output.shape).to(output)
        results.append([output, *torch.autograd.grad(output, wrt, cotangent, allow_unused=True)])
    expected, got = results
    assert got[0].stride() == expected[0].stride()
    assert_near(got[0], expected[0])
    for have, want in zip(got[1:], expected[1:], strict=True):
        assert (have is None) == (want is None)
        if want is not None and got[0].dtype == input.dtype == want.dtype == torch.float32:
            assert_near(have, want)
