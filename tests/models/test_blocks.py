"""The residual stack and the LSTM cell, against plain PyTorch."""

from functools import partial

import pytest
import torch
from model_support import KernelCount, assert_near, randomised
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn import functional as F

import warpnorm
from warpnorm.nn import LayerNormLSTMCell, ResidualStack

WIDTH = 12
placements = pytest.mark.parametrize("placement", ["pre", "post"])


def plain_norm(module, x):
    if isinstance(module, nn.RMSNorm):
        return F.rms_norm(x, x.shape[-1:], module.weight, module.eps)
    return F.layer_norm(x, x.shape[-1:], module.weight, module.bias, module.eps)


def plain_stack(stack, x):
    scales = getattr(stack, "layer_scales", [1] * len(stack.sublayers))
    for sublayer, scale, norm in zip(stack.sublayers, scales, stack.norms, strict=False):
        if stack.placement == "pre":
            x = x + scale * sublayer(plain_norm(norm, x))
        else:
            x = plain_norm(norm, x + scale * sublayer(x))
    return plain_norm(stack.norms[-1], x) if stack.placement == "pre" else x


def assert_same_with_gradients(got, expected, wrt):
    assert_near(got, expected)
    cotangent = torch.randn_like(got)
    gradients = (torch.autograd.grad(output, wrt, cotangent) for output in (got, expected))
    for have, want in zip(*gradients, strict=True):
        assert_near(have, want)


def make_stack(depth=3, **options):
    sublayers = [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(depth)]
    return randomised(ResidualStack(sublayers, WIDTH, **options))


@placements
@pytest.mark.parametrize("norm", ["layer", "rms"])
def test_the_stack_matches_plain_pytorch(placement, norm, device):
    stack = make_stack(placement=placement, norm=norm).to(device)
    assert isinstance(stack.norms[0], {"layer": nn.LayerNorm, "rms": nn.RMSNorm}[norm])
    x = torch.randn(2, 5, WIDTH, device=device, requires_grad=True)
    assert_same_with_gradients(stack(x), plain_stack(stack, x), [x, *stack.parameters()])


@placements
@pytest.mark.parametrize("norm", ["layer", "rms"])
def test_layer_scale_is_learned_inside_each_add(placement, norm):
    stack = make_stack(placement=placement, norm=norm, layer_scale=0.1)
    x = torch.randn(2, 5, WIDTH, requires_grad=True)
    with KernelCount() as kernels:
        got = stack(x)
    assert (kernels.fused, kernels.counts["aten::mul"]) == (len(stack.norms), 0)
    assert torch.equal(torch.fx.symbolic_trace(stack)(x), got)
    assert_same_with_gradients(got, plain_stack(stack, x), [x, *stack.parameters()])


def test_layer_scales_start_at_the_given_value_even_if_that_is_zero():
    for value in (0.0, 0.25):
        stack = ResidualStack([nn.Tanh(), nn.Tanh()], WIDTH, layer_scale=value)
        assert [scale.tolist() for scale in stack.layer_scales] == [[value] * WIDTH] * 2
        assert f"layer_scale={value}" in repr(stack)


@placements
def test_every_residual_add_is_fused(placement):
    stack, x = make_stack(placement=placement), torch.randn(5, WIDTH)
    with KernelCount() as kernels:
        stack(x)
    assert (kernels.fused, kernels.counts["aten::add"]) == (len(stack.norms), 0)


@placements
@pytest.mark.parametrize("norm", ["layer", "rms"])
def test_in_training_each_update_is_dropped_inside_its_add(placement, norm):
    def dropped(module, args, update):
        ones = torch.ones_like(update)
        return update * warpnorm.add_rms_norm(ones, None, (WIDTH,), dropout=0.3)[1]

    stack = make_stack(placement=placement, norm=norm, dropout=0.3).train()
    x = torch.randn(2, 5, WIDTH, requires_grad=True)
    assert_near(stack.eval()(x), plain_stack(stack, x))
    with torch.random.fork_rng(), KernelCount() as kernels:
        got = stack.train()(x)
    assert (kernels.counts["aten::add"], kernels.counts["aten::mul"]) == (0, 0)
    for sublayer in stack.sublayers:
        sublayer.register_forward_hook(dropped)
    assert_same_with_gradients(got, plain_stack(stack, x), [x, *stack.parameters()])


def test_a_traced_stack_keeps_its_dropout():
    stack, x, outputs = make_stack(dropout=0.5).train(), torch.randn(5, WIDTH), []
    for model in (stack, torch.fx.symbolic_trace(stack)):
        with torch.random.fork_rng():
            outputs.append(model(x))
    assert torch.equal(*outputs)


def test_a_stack_that_was_pickled_without_the_newer_options_trains_without_them():
    stack, x = make_stack().train(), torch.randn(5, WIDTH)
    del stack.__dict__["dropout"], stack.__dict__["layer_scale"]
    assert_near(stack(x), plain_stack(stack, x))
    assert "dropout" not in repr(stack)


class Nudge(nn.Module):
    """An update too small for a bf16 stream to hold."""

    def forward(self, x):
        self.dtype = x.dtype
        return torch.linspace(-1e-3, 1e-3, WIDTH).to(x).expand_as(x)


@placements
def test_an_fp32_stream_keeps_updates_that_bf16_loses(placement):
    x, nudge = torch.randn(8, WIDTH).bfloat16(), Nudge()

    def error(fp32_residual):
        stack = ResidualStack(
            [nudge] * 200, WIDTH, placement=placement, fp32_residual=fp32_residual
        )
        expected = plain_stack(stack, x.float())
        got = stack.bfloat16()(x)
        assert got.dtype == nudge.dtype == torch.bfloat16
        return (got - expected).abs().max()

    assert error(True) < 2**-6 < 2**-4 < error(False)


@placements
def test_the_stream_stays_fp32_under_autocast(placement):
    stack, x = make_stack(placement=placement), torch.randn(5, WIDTH)
    with torch.autocast("cpu", torch.bfloat16):
        assert_near(stack(x), plain_stack(stack, x), 2**-6)


def test_keyword_arguments_reach_the_sublayers_that_name_them():
    stack, x = ResidualStack([Masked(), nn.Identity()], WIDTH), torch.randn(5, WIDTH)
    expected = plain_stack(ResidualStack([nn.Identity()], WIDTH), x)
    assert_near(stack(x, mask=0.0), expected)
    with pytest.raises(TypeError, match="'maks'"):
        stack(x, maks=0.0)


class Masked(nn.Module):
    def forward(self, x, mask: torch.Tensor | None = None):
        return x if mask is None else x * mask


class Open(nn.Module):
    def __init__(self):
        super().__init__()
        self.child = nn.Identity()

    def forward(self, x, **options):
        return self.child(x) * options.get("mask", 1.0)


class PassThrough(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *args, **kwargs):
        return self.inner(*args, **kwargs)


def stack_of(*sublayers):
    return ResidualStack(sublayers, WIDTH)


WRAPPERS = [checkpoint_wrapper, partial(torch.compile, backend="eager"), torch.jit.script, stack_of]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("wrap", [*WRAPPERS, PassThrough, lambda _: Open()])
def test_a_keyword_reaches_a_sublayer_whose_signature_does_not_show_it(wrap):
    x, mask, hidden = torch.randn(5, WIDTH), torch.randn(WIDTH), wrap(Masked())
    stack = stack_of(Masked(), hidden)
    h = x + mask * plain_norm(stack.norms[0], x)
    h = h + hidden(plain_norm(stack.norms[1], h), mask=mask)
    assert_near(stack(x, mask=mask), plain_norm(stack.norms[2], h))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("wrap", WRAPPERS)
def test_a_keyword_is_kept_from_a_wrapped_sublayer_that_does_not_take_it(wrap):
    x, other = torch.randn(5, WIDTH), wrap(nn.Linear(WIDTH, WIDTH))
    assert_near(stack_of(Masked(), other)(x, mask=0.0), stack_of(other)(x))


def test_a_sublayer_that_replaces_another_gets_its_own_keywords():
    stack, x = stack_of(Masked(), nn.Linear(WIDTH, WIDTH)), torch.randn(5, WIDTH)
    stack.sublayers[0], stack.sublayers[1] = nn.Tanh(), Masked()
    assert_near(stack(x, mask=0.0), stack_of(nn.Tanh())(x))


def test_a_keyword_that_a_sequential_would_cut_off_is_refused():
    stack = stack_of(Masked(), nn.Sequential(Masked(), nn.Dropout()))
    with pytest.raises(TypeError, match=r"Masked takes 'mask'.*Sequential"):
        stack(torch.randn(5, WIDTH), mask=0.0)


def test_a_compiled_stack_passes_keywords_on():
    stack = stack_of(checkpoint_wrapper(Masked()), nn.Linear(WIDTH, WIDTH), Open())
    x, mask = torch.randn(5, WIDTH), torch.randn(WIDTH)
    compiled = torch.compile(stack, backend="eager", fullgraph=True)
    assert_near(compiled(x, mask=mask), stack(x, mask=mask))


@pytest.mark.parametrize("options", [{"placement": "middle"}, {"norm": "batch"}, {"dropout": 1.5}])
def test_an_unknown_option_is_named(options):
    with pytest.raises(ValueError, match=str(*options.values())):
        make_stack(**options)


def test_the_stack_compiles_whole():
    stack, x = make_stack(), torch.randn(5, WIDTH)
    assert_near(torch.compile(stack, backend="eager", fullgraph=True)(x), stack(x))


def plain_cell(cell, x, h, c):
    gates = plain_norm(cell.input_norm, x @ cell.input_proj.weight.T)
    gates = gates + plain_norm(cell.hidden_norm, h @ cell.hidden_proj.weight.T)
    i, f, g, o = gates.split(WIDTH, -1)
    c = torch.sigmoid(f) * c + torch.sigmoid(i) * torch.tanh(g)
    return torch.sigmoid(o) * torch.tanh(plain_norm(cell.cell_norm, c)), c


@pytest.mark.parametrize("batch", [(3,), ()])
def test_the_lstm_cell_matches_plain_pytorch_over_a_sequence(batch, device):
    cell = randomised(LayerNormLSTMCell(5, WIDTH, device=device))
    sequence = torch.randn(4, *batch, 5, device=device, requires_grad=True)
    got, expected = None, (torch.zeros(*batch, WIDTH, device=device),) * 2
    for x in sequence:
        got, expected = cell(x, got), plain_cell(cell, x, *expected)
    wrt = [sequence, *cell.parameters()]
    assert_same_with_gradients(torch.stack(got), torch.stack(expected), wrt)


def test_the_lstm_cell_refuses_a_state_of_another_batch():
    with pytest.raises(RuntimeError, match=rf"\(3, {WIDTH}\), but got \(1, {WIDTH}\)"):
        LayerNormLSTMCell(5, WIDTH)(torch.randn(3, 5), (torch.zeros(1, WIDTH),) * 2)
