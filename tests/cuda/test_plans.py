"""The launches that ordinary shapes get on an H100, and what must not depend on them."""

import pytest
import torch

import host_runner
import parity
from host_runner import H100
from op_table import FULL_SIZE, OP, channels_last

pytestmark = [
    pytest.mark.host_runner,
    pytest.mark.skipif(not host_runner.available(), reason="needs g++ and nvcc"),
]

BF16, FP32 = torch.bfloat16, torch.float32


def launches_of(call):
    """Those of forward, and those of backward."""
    with host_runner.load().serving(H100, sample=True) as launches:
        outputs = call.with_leaves()()
        count = len(launches)
        torch.autograd.backward(outputs, outputs)
    return launches[:count], launches[count:]


def passes_over_the_data(call):
    return [launch for part in launches_of(call) for launch in part if launch.data_bytes]


@pytest.mark.parametrize("dtype", [BF16, FP32])
@pytest.mark.parametrize("shape", [(2, 320, 64, 64), (2, 1280, 16, 16)])
def test_a_small_channels_last_group_norm_fills_the_device_with_few_partial_sums(shape, dtype):
    call = OP["group_norm_silu"].using(num_groups=32).call(shape, dtype)
    passes = passes_over_the_data(call.map(channels_last, ["input"]))
    assert len(passes) == 4
    for launch in passes:
        assert launch.blocks >= H100.multiprocessors
        assert launch.blocks * launch.scratch_bytes < 0.05 * call.input.nbytes


@pytest.mark.parametrize("dtype", [BF16, FP32])
@pytest.mark.parametrize(
    "shape",
    [
        (1, 3, 1504),
        (1, 96, 1500),
        (1, 64, 1501),
        (1, 256, 64, 64),
        (32, 768, 7, 7),
        (8, 96, 56, 56),
    ],
)
def test_a_channels_first_norm_fills_the_device_from_1500_positions(shape, dtype):
    passes = passes_over_the_data(OP["channels_first_layer_norm"].call(shape, dtype))
    assert [launch.blocks >= H100.multiprocessors for launch in passes] == [True, True]


@pytest.mark.parametrize("channels", [41, 130, 300])
def test_a_position_has_the_same_bits_in_blocks_of_any_width(channels):
    call = OP["channels_first_layer_norm"].call((6, channels, 48))
    call.input[1] += 100
    (grad,) = parity.random_grads(call)
    with host_runner.load().serving() as launches:
        whole = parity.run(call, [grad])
        part = parity.run(call.map(lambda x: x[2:3, :, :5].clone(), FULL_SIZE), [grad[2:3, :, :5]])
    assert len({launch.threads_x for launch in launches if launch.data_bytes}) == 2
    for name in ("output", "grad_input"):
        assert torch.equal(part[name], whole[name][2:3, :, :5])


@pytest.mark.parametrize("op", ["batch_norm", "batch_norm_residual", "batch_norm_eval"])
@pytest.mark.parametrize("shape", [(8, 512, 7, 7), (32, 256, 14, 14)])
def test_contiguous_batch_norm_reads_small_maps_in_whole_packs(op, shape):
    passes = passes_over_the_data(OP[op].call(shape, BF16))
    assert passes
    assert all("Halves<__nv_bfloat16, true>" in launch.kernel for launch in passes)


@pytest.mark.parametrize("shape", [(2, 64, 7, 7), (32, 256, 14, 14), (8, 64, 56, 56)])
@pytest.mark.parametrize("arrange", [torch.Tensor.contiguous, channels_last])
@pytest.mark.parametrize(("op", "most"), [("batch_norm_eval", 1), ("batch_norm", 3)])
def test_batch_norm_takes_one_launch_to_evaluate_and_three_to_train(op, most, arrange, shape):
    forward, backward = launches_of(OP[op].call(shape, BF16).map(arrange, ["input"]))
    assert 0 < len(forward) <= most
    assert 0 < len(backward) <= 3
