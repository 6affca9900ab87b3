"""What only a real GPU can show."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import parity
import warpnorm
from op_table import FLOORED, LOSSES, OP, OPS, QUANTIZED, channels_last

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]

BUSY_CYCLES = 20_000_000  # About 10 ms: long enough for a kernel on the wrong stream to run first.
# Wide rows too, which take more launches and more shared memory than a kernel gets by default.
CALLS = [(op, None) for op in [*OPS, FLOORED, *LOSSES]] + [(OP["layer_norm"], (40, 40000))]
each_call = pytest.mark.parametrize(("op", "shape"), CALLS, ids=str)


def copy_into(target, source):
    for name, tensor in target.tensors.items():
        tensor.copy_(source[name])


@each_call
def test_kernels_run_on_the_current_stream(op, shape):
    source, call = (op.call(shape, device="cuda", seed=seed) for seed in (0, 1))
    grads = parity.random_grads(call)
    want = parity.run(source.map(torch.clone), grads)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # Fill this stream's memory pool first: cudaMalloc may put all streams in order.
        parity.run(call.map(torch.clone), grads)
        torch.cuda._sleep(BUSY_CYCLES)
        copy_into(call, source)
        got = parity.run(call, grads)
    torch.cuda.synchronize()
    parity.assert_same_bits(got, want)


@each_call
def test_a_captured_graph_replays_on_new_values(op, shape):
    """Capture also fails on any synchronisation with the host."""
    source, call = (op.call(shape, device="cuda", seed=seed) for seed in (0, 1))
    grads = parity.random_grads(call)
    want = parity.run(source.map(torch.clone), grads)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = parity.run(call, grads)
    copy_into(call, source)
    graph.replay()
    parity.assert_same_bits(got, want)


@pytest.mark.parametrize("used", [0, 1], ids=["normed", "summed"])
def test_a_replayed_backward_has_the_mask_of_its_own_forward(used):
    x = (torch.rand(64, 256, device="cuda") + 1).requires_grad_()
    grad = torch.rand_like(x) + 1
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = warpnorm.add_rms_norm(x, None, (256,), dropout=0.5)
        (found,) = torch.autograd.grad(outputs[used], x, grad)
    for _ in range(2):
        graph.replay()
        assert (found[outputs[1] == 0] == 0).all()
        assert (found[outputs[1] != 0] != 0).float().mean() > 0.99


def test_a_captured_graph_quantizes_new_values():
    source, call = (QUANTIZED.call(device="cuda", seed=seed) for seed in (0, 1))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = call()
    copy_into(call, source)
    graph.replay()
    parity.assert_same_bits(dict(enumerate(got)), dict(enumerate(source())))


def capture_every_call_before_any_has_run():
    captured = []
    for op, shape in CALLS:
        call = op.call(shape, device="cuda")
        untouched, grads = call.map(torch.clone), parity.random_grads(call)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            got = parity.run(call, grads)
        captured.append((graph, call, got, untouched, grads))
    for graph, _, got, untouched, grads in captured:
        graph.replay()
        parity.assert_same_bits(got, parity.run(untouched, grads))


def test_a_first_call_can_be_captured_with_no_warm_up():
    """In a new process, so the device is queried and kernels are loaded during the capture."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(capture_every_call_before_any_has_run).result()


def use_a_target_out_of_range(name):
    call = OP[name].call(device="cuda")
    call["target"][5] = 2**40
    with pytest.raises(RuntimeError, match="device-side assert"):
        call()[0].item()


@pytest.mark.parametrize("name", ["cross_entropy", "linear_cross_entropy"])
def test_a_target_out_of_range_fails_an_assertion(name):
    """In a new process, which that spoils."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(use_a_target_out_of_range, name).result()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@each_call
def test_a_tensor_on_another_device_is_served_there(op, shape):
    with torch.cuda.device(0):
        results = parity.check(op.call(shape, device="cuda:1"))
        assert torch.cuda.current_device() == 0
    assert {tensor.device.index for tensor in results.values()} == {1}


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "name", ["layer_norm", "rms_norm", "group_norm", "instance_norm", "batch_norm", "gelu", "silu"]
)
def test_autocast_returns_what_torch_returns(name, half):
    call = OP[name].call(device="cuda").map(lambda x: x.to(half), ["input"])
    with torch.autocast("cuda", half):
        (got,) = call.map(torch.clone)()
        want = getattr(F, name)(**call.arguments)
    torch.testing.assert_close(
        got, want, rtol=0, atol=8 * torch.finfo(half).eps * want.abs().max().item()
    )


@pytest.mark.parametrize(
    ("name", "shape", "layout"),
    [
        ("layer_norm", (64, 4096), torch.clone),
        ("rms_norm", (64, 127), torch.clone),
        ("activation", (64, 4096), torch.clone),
        ("silu", (64, 4096), torch.clone),
        ("group_norm_silu", (2, 64, 32, 32), torch.clone),
        ("group_norm_silu", (2, 64, 32, 32), channels_last),
        ("batch_norm", (2, 64, 32, 32), torch.clone),
        ("batch_norm", (2, 64, 32, 32), channels_last),
    ],
)
def test_more_than_two_billion_elements(name, shape, layout, need_gpu_memory):
    """A batch of copies of a small one has the same statistics, so NumPy need only do that one."""
    need_gpu_memory(28)
    small = OP[name].call(shape, torch.bfloat16, "cuda")
    (grad,) = parity.random_grads(small)
    want = parity.check(small.map(torch.clone), [grad])
    copies = 2**31 // small.input.numel() + 2

    def repeated(x):
        return layout(x.repeat(copies, *[1] * (x.dim() - 1)))

    got = parity.run(small.map(repeated, ["input"]), [repeated(grad)])
    for key in got.keys() - {"running_mean", "running_var"}:
        full_size = key in ("output", "grad_input")
        for part in (
            (got[key][: shape[0]], got[key][-shape[0] :])
            if full_size
            else [got[key].double() / copies]
        ):
            error = parity.error(parity.to_numpy(part), parity.to_numpy(want[key]))
            assert error <= 2 * parity.TOLERANCE[torch.bfloat16], key  # Both sides are rounded.


def test_rows_that_lie_past_two_billion_elements(need_gpu_memory):
    need_gpu_memory(7)
    rows = torch.empty(3, 2**30 + 4096, dtype=torch.bfloat16, device="cuda")[:, :4096]
    want = warpnorm.layer_norm(rows.normal_().contiguous(), (4096,))
    assert torch.equal(warpnorm.layer_norm(rows, (4096,)), want)
