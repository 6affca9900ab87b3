"""From no elements to more than 2^31."""

import math
import os
import sys
from functools import partial

import pytest
import torch

import parity
import probes
from op_table import DROPPING, FULL_SIZE, MODULATION, OP, OPS, RUNNING, channels_last, family, rows


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("op", family("row", "channel", "pointwise") + DROPPING)
def test_an_empty_batch_gives_empty_outputs_and_zero_parameter_gradients(backend, op, dtype):
    call = op.call((0, 6, 5), dtype, backend.device)
    statistics = {name: call[name].clone() for name in RUNNING if name in call.tensors}
    results = parity.check(call)
    parity.assert_same_bits({name: call[name] for name in statistics}, statistics)
    assert not any(x.any() for name, x in results.items() if name.startswith("grad_"))


@pytest.mark.parametrize("shape", [(2, 0, 5), (2, 6, 0)])
@pytest.mark.parametrize("op", OPS + DROPPING)
def test_any_other_dimension_may_be_empty(device, op, shape):
    call = op.call(shape, device=device)
    statistics = {name: call[name].clone() for name in RUNNING if name in call.tensors}
    results = parity.run(call)
    assert results["output"].shape == shape
    parity.assert_same_bits({name: call[name] for name in statistics}, statistics)
    for name, tensor in call.differentiable.items():
        assert torch.equal(results[f"grad_{name}"], torch.zeros_like(tensor)), name


MANY = 65536 + 5  # Past the limit of a CUDA grid's second and third dimensions.


@pytest.mark.parametrize("op", rows("add_layer_norm", "rms_norm", "activation", "weight_norm"))
def test_more_than_65535_rows(native_backend, op):
    parity.check(op.call((MANY, 8), device=native_backend.device))


@pytest.mark.parametrize("arrange", [torch.Tensor.contiguous, channels_last])
@pytest.mark.parametrize("shape", [(MANY, 2, 6), (1, 2 * MANY, 6)])
@pytest.mark.parametrize("op", rows("group_norm", "instance_norm", "batch_norm"))
def test_more_than_65535_samples_or_channels(native_backend, op, shape, arrange):
    parity.check(op.call(shape, device=native_backend.device).map(arrange, ["input"]))


@pytest.mark.parametrize("shape", [(MANY, 2, 8), (2, MANY, 8)])
def test_more_than_65535_modulated_samples_or_tokens(native_backend, shape):
    parity.check(OP["modulated_layer_norm"].call(shape, device=native_backend.device))


def test_more_than_65535_samples_with_a_norm_per_position(native_backend):
    parity.check(OP["channels_first_rms_norm"].call((MANY, 8, 2), device=native_backend.device))


@pytest.mark.parametrize("width", [4112, 4104], ids=["whole lines", "rows across lines"])
@pytest.mark.parametrize(
    "op",
    rows("rms_norm", "add_layer_norm", "gated_rms_norm", "activation", "swiglu_packed"),
)
def test_an_output_beyond_the_cache_has_the_bits_of_its_halves(cpu_backend, set_threads, op, width):
    set_threads(1)  # 8 MB for one thread are streamed, and 4 MB are not.
    call = op.call((512, width))
    halves = [call.map(lambda x, i=i: x.chunk(2)[i], FULL_SIZE)() for i in range(2)]
    for whole, *parts in zip(call(), *halves, strict=True):
        assert torch.equal(whole, torch.cat(parts))


@pytest.fixture
def huge_zeros(device, need_gpu_memory):
    """Makes bf16 tensors of up to 6 GB, of which a test may hold four."""
    if device == "cuda":
        need_gpu_memory(25)
        return partial(torch.zeros, dtype=torch.bfloat16, device=device)
    if sys.platform != "linux" or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 12e9:
        pytest.skip("needs Linux and 12 GB of memory")
    return partial(probes.untouched_zeros, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    "op",
    rows("add_layer_norm", "gated_rms_norm", "modulated_rms_norm", "activation", "swiglu_packed"),
)
def test_rows_at_offsets_past_two_to_the_31(device, huge_zeros, op):
    def spread(x):
        return huge_zeros((3, 2**30 + 8))[:, -x.shape[1] :].copy_(x)

    call = op.call((3, 40), torch.bfloat16, device)
    parity.check(
        call.map(spread, FULL_SIZE + MODULATION), [spread(g) for g in parity.random_grads(call)]
    )


@pytest.mark.parametrize(
    ("name", "sample"), [("layer_norm", (4096,)), ("group_norm", (8, 8192)), ("silu", (4096,))]
)
def test_more_than_two_to_the_31_elements(device, huge_zeros, name, sample):
    def at_the_end(x):
        huge = huge_zeros((2**31 // math.prod(sample) + len(x), *sample))
        huge[-len(x) :] = x
        return huge

    small = OP[name].call((3, *sample), torch.bfloat16, device)
    (grad,) = parity.random_grads(small)
    want = parity.check(small, [grad])

    call = small.map(at_the_end, ["input"]).with_leaves()
    (output,) = call()
    torch.testing.assert_close(output[-3:], want["output"])
    result = torch.autograd.graph.get_gradient_edge(output)
    del output  # Hold one full-size tensor at a time.
    leaves = call.differentiable
    found = torch.autograd.grad([result], [*leaves.values()], [at_the_end(grad)])
    for leaf, got in zip(leaves, found, strict=True):
        torch.testing.assert_close(got[-3:] if leaf == "input" else got, want[f"grad_{leaf}"])
