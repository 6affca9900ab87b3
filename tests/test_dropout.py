"""Dropout in the fused adds: the mask itself, and all that must make the same mask again.

The table's tests check values and gradients against the reference, given the mask.
"""

import pytest
import torch
import torch._inductor.config
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import parity
import plain
import probes
import warpnorm
from op_table import DROPPING, DTYPES, FULL_SIZE, OP, channels_last

each_op = pytest.mark.parametrize("op", DROPPING)


def kept(shape, p, device="cpu", dtype=torch.float32):
    ones = torch.ones(shape, dtype=dtype, device=device)
    return warpnorm.add_rms_norm(ones, None, shape[-1:], dropout=p)[1] != 0


def assert_rate(events, chance, dim=None):
    """Within five deviations of what independent draws give."""
    count = events.numel() if dim is None else events.shape[dim]
    deviation = (chance * (1 - chance) / count) ** 0.5
    assert (events.double().mean(dim) - chance).abs().max() < 5 * deviation


def seeded(function, *args):
    torch.manual_seed(7)
    return function(*args)


# ---- The mask ----


@pytest.mark.parametrize("p", [0.001, 0.1, 0.5, 0.9])
def test_each_element_is_dropped_with_the_chance_asked_for(device, p):
    assert_rate(~kept((4096, 1024), p, device), p)


def test_no_row_or_column_is_favoured(device):
    dropped = ~kept((1024, 1031), 0.3, device)
    assert_rate(dropped, 0.3, dim=0)
    assert_rate(dropped, 0.3, dim=1)


def test_elements_rows_calls_and_seeds_are_independent(device):
    mask = seeded(kept, (512, 512), 0.5, device)
    others = [kept((512, 512), 0.5, device)]
    for seed in (8, 7 + 2**31):
        torch.manual_seed(seed)
        others.append(kept((512, 512), 0.5, device))
    for other in others:
        assert_rate(mask == other, 0.5)
    flat = mask.flatten()
    for distance in (1, 2, 3, 4, 8, 16, 32, 64, 128, 256, 511, 512, 513, 1024, 65536):
        assert_rate(flat[distance:] == flat[:-distance], 0.5)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_backend_and_type_gives_the_same_mask(backend, dtype):
    for shape in [(3, 5, 37), (7, 1), (5, 264), (2, 4099)]:
        got = seeded(kept, shape, 0.3, backend.device, dtype)
        previous = torch.ops.warpnorm._cpu_kernels()
        torch.ops.warpnorm._use_cpu_kernels("baseline")
        try:
            want = seeded(kept, shape, 0.3, backend.device)
        finally:
            torch.ops.warpnorm._use_cpu_kernels(previous)
        assert torch.equal(got, want), shape


def test_a_draw_that_is_within_rounding_of_the_chance_falls_alike_in_every_type():
    masks = []
    for dtype in (torch.float32, torch.float64):
        torch.manual_seed(4)  # One of its draws is 0.7 as float rounds it.
        masks.append(kept((2048, 2048), 0.7, dtype=dtype))
    assert torch.equal(*masks)


@each_op
def test_the_mask_does_not_depend_on_the_layout(device, op):
    for dims in (1, 3):
        shape = (2, 6, 5, 7)
        call = op.using(normalized_shape=shape[-dims:]).call(shape, device=device)
        parity.check(call.map(channels_last, FULL_SIZE))


def test_manual_seed_and_the_generator_s_state_repeat_the_masks(device):
    def three():
        return torch.stack([kept((8, 64), 0.5, device) for _ in range(3)])

    assert torch.equal(seeded(three), seeded(three))
    with torch.random.fork_rng():
        want = three()
    assert torch.equal(three(), want)


# ---- Values ----


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_kept_element_is_scaled_and_a_dropped_one_leaves_the_residual(backend, dtype):
    call = OP["add_rms_norm"].call(None, dtype, backend.device).replace(dropout=0.75)
    mask = seeded(kept, call.input.shape, 0.75, backend.device)
    results = seeded(parity.run, call)
    assert torch.equal(results["summed"], 4 * call.input * mask + call["residual"])
    assert torch.equal(results["grad_input"], 4 * results["grad_residual"] * mask)


@pytest.mark.parametrize("p", [1e-3, 0.1, 0.999])
def test_the_scale_is_one_over_the_chance_of_being_kept(backend, p):
    for dtype in (torch.float32, torch.float64):
        ones = torch.ones(64, 256, dtype=dtype, device=backend.device, requires_grad=True)
        _, summed = warpnorm.add_rms_norm(ones, None, (256,), dropout=p)
        assert summed.any()
        want = (summed != 0).to(dtype) / (1 - p)
        (grad,) = torch.autograd.grad(summed.sum(), ones)
        assert_close((summed, grad), (want, want), rtol=4 * torch.finfo(dtype).eps, atol=0)


@each_op
def test_a_chance_of_zero_changes_nothing_and_draws_nothing(device, op):
    call = op.call(device=device)
    del call.arguments["dropout"]
    want = parity.run(call), seeded(kept, (8, 64), 0.5, device)
    parity.assert_same_bits(seeded(parity.run, call.replace(dropout=0.0)), want[0])
    assert torch.equal(kept((8, 64), 0.5, device), want[1])


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_chance_of_one_drops_everything(backend, create_graph):
    call = OP["add_layer_norm"].call(device=backend.device).with_leaves()
    grads, wrt = parity.random_grads(call), [call.input, call["residual"]]
    want = parity.run(call.map(torch.zeros_like, ["input"]), grads)
    outputs = call.replace(dropout=1.0)()
    assert_close(outputs, (want["output"], want["summed"]), rtol=0, atol=0)
    found = torch.autograd.grad(outputs, wrt, grads, create_graph=create_graph)
    assert not found[0].any()
    assert_close(found[1], want["grad_residual"])


def test_one_tensor_may_be_both_the_input_and_the_residual(device):
    x = torch.randn(4, 37, device=device, requires_grad=True)
    factors = 1 + 2 * seeded(kept, x.shape, 0.5, device)
    _, summed = seeded(lambda: warpnorm.add_rms_norm(x, x, (37,), dropout=0.5))
    assert_close(summed, x * factors)
    assert_close(torch.autograd.grad(summed.sum(), x)[0], factors.float())


# ---- Backward ----


@each_op
def test_no_mask_is_saved(device, op):
    call = op.call((64, 1024), device=device).with_leaves()
    dropping, keeping = (
        probes.storage_bytes(probes.tensors_saved(each)) for each in (call, call.replace(dropout=0))
    )
    assert 0 < dropping - keeping <= 16


@each_op
def test_backward_has_its_own_call_s_mask_and_draws_nothing(device, op):
    call = op.call(device=device).with_leaves()
    grads = parity.random_grads(call)
    want = parity.run(call, grads)
    outputs = call()
    call()
    following = seeded(kept, (8, 64), 0.5, device)
    (got,) = seeded(torch.autograd.grad, outputs, call.input, grads)
    assert torch.equal(got, want["grad_input"])
    assert torch.equal(kept((8, 64), 0.5, device), following)


@each_op
def test_higher_and_forward_derivatives_have_the_kernel_s_mask(device, op):
    ours, theirs, tensors = plain.as_functions(
        op.call((2, 4, 5), torch.float64, device).with_leaves()
    )

    def again(*tensors):
        return seeded(ours, *tensors)

    assert torch.autograd.gradcheck(again, tensors, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(again, tensors, fast_mode=True)

    def loss(function):
        return lambda *tensors: sum(output.sin().sum() for output in function(*tensors))

    got, want = (seeded(torch.func.grad(loss(ours)), *tensors), seeded(loss(theirs), *tensors))
    assert_close(got, torch.autograd.grad(want, tensors[0])[0])


def test_vmap_s_rules_for_randomness_hold():
    def masks(randomness):
        def summed(x):
            return warpnorm.add_rms_norm(x, None, (256,), dropout=0.5)[1]

        return torch.vmap(summed, randomness=randomness)(torch.ones(2, 4, 256))

    assert torch.equal(*masks("same"))
    assert_rate(torch.eq(*masks("different")), 0.5)
    with pytest.raises(RuntimeError, match="randomness"):
        masks("error")


# ---- Checkpointing and compilers ----


def two_layers(x, weight):
    """The calls are alike, so a compiler must not take one for the other."""
    first, _ = warpnorm.add_rms_norm(x, None, weight.shape, weight, dropout=0.5)
    second, _ = warpnorm.add_rms_norm(x, None, weight.shape, weight, dropout=0.5)
    return first, second


def checkpointed(x, weight):
    return checkpoint(two_layers, x, weight, use_reentrant=False)


def train(function, device, rows=8):
    x = torch.linspace(1, 2, rows * 64, device=device).view(rows, 64).requires_grad_()
    outputs = function(x, torch.ones(64, device=device))
    (grad,) = torch.autograd.grad(sum(output.sin().sum() for output in outputs), x)
    return *outputs, grad


@pytest.mark.parametrize("function", [two_layers, checkpointed])
@torch._inductor.config.patch(fallback_random=True)
def test_a_traced_graph_draws_the_masks_that_eager_does(device, function):
    """Without `fallback_random`, torch gives a checkpoint on CUDA generators of its own."""
    torch.compiler.reset()
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    train(compiled, device)
    for rows in (8, 11):
        got, want = (seeded(train, f, device, rows) for f in (compiled, two_layers))
        assert_close(got, want, rtol=0, atol=0)


def test_inductor_draws_new_masks_follows_the_seed_and_keeps_them_for_backward(device):
    """Inductor draws the key in its own way, so the masks are not eager's."""
    torch.compiler.reset()
    compiled = torch.compile(two_layers, fullgraph=True)
    first, second, grad = train(compiled, device)
    assert_rate((first != 0) == (second != 0), 0.5)
    assert_rate((first != 0) == (train(compiled, device)[0] != 0), 0.5)
    assert_close(seeded(train, compiled, device), seeded(train, compiled, device), rtol=0, atol=0)
    assert_backward_had_those_masks(first, second, grad)


def test_a_traced_checkpoint_draws_new_masks_and_the_same_again_for_backward(device):
    torch.compiler.reset()
    compiled = torch.compile(checkpointed, backend="aot_eager", fullgraph=True)
    earlier, later = (train(compiled, device) for _ in range(2))
    assert_rate((earlier[0] != 0) == (later[0] != 0), 0.5)
    assert_backward_had_those_masks(*later)


def assert_backward_had_those_masks(first, second, grad):
    def with_those_masks(x, weight):
        return [warpnorm.rms_norm(2 * x * (y != 0), (64,), weight) for y in (first, second)]

    assert_close((first, second, grad), train(with_those_masks, grad.device))


def test_an_exported_program_draws_a_mask_at_each_call():
    class Model(torch.nn.Module):
        def forward(self, x, weight):
            return two_layers(x, weight)

    program = torch.export.export(Model(), (torch.ones(8, 64), torch.ones(64)))
    for each in (program, program.run_decompositions({})):
        module = each.module()
        got = seeded(train, module, "cpu")
        assert_close(got, seeded(train, two_layers, "cpu"), rtol=0, atol=0)
        assert not torch.equal(train(module, "cpu")[0], got[0])


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_each_replay_of_a_cuda_graph_has_a_new_mask():
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        mask = kept((64, 256), 0.5, "cuda")
    graph.replay()
    first = mask.clone()
    graph.replay()
    assert_rate(first == mask, 0.5)
