"""`fold_norm` leaves the function unchanged, or everything unchanged."""

import pytest
import torch
from model_support import assert_near, randomised
from torch import nn
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.pytorch_utils import Conv1D

import warpnorm

WIDTH = 8


def patched(module):
    warpnorm.patch(module)
    return module


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LayerNorm(WIDTH),
        lambda: nn.RMSNorm(WIDTH),
        lambda: GemmaRMSNorm(WIDTH),
        lambda: patched(nn.LayerNorm(WIDTH)),
        lambda: warpnorm.nn.LayerNorm(WIDTH),
        lambda: warpnorm.nn.RMSNorm(WIDTH, weight_offset=1.0),
    ],
)
def test_the_function_stays_and_the_norm_only_normalises(make):
    fresh, norm, x = make(), randomised(make()), torch.randn(5, WIDTH)
    linears = [nn.Linear(WIDTH, 3), nn.Linear(WIDTH, WIDTH), Conv1D(WIDTH, WIDTH)]
    before = [linear(norm(x)) for linear in linears]
    warpnorm.fold_norm(norm, *linears)
    for linear, expected in zip(linears, before, strict=True):
        assert_near(linear(norm(x)), expected)
    assert torch.equal(norm(x), fresh(x))


def test_a_tied_embedding_keeps_its_values():
    embedding, head = nn.Embedding(5, WIDTH), nn.Linear(WIDTH, 5, bias=False)
    head.weight = embedding.weight.requires_grad_(False)
    model = nn.Sequential(embedding, randomised(nn.RMSNorm(WIDTH)), head)
    before = model(torch.arange(5))
    warpnorm.fold_norm(model[1], head)
    assert_near(model(torch.arange(5)), before)
    assert not head.weight.requires_grad


class ClippedLinear(nn.Linear):
    def forward(self, x):
        return super().forward(x.clamp(-1, 1))


def hooked():
    linear = nn.Linear(WIDTH, 3)
    linear.register_forward_pre_hook(lambda module, args: args[0] + 1)
    return linear


def overflowing():
    linear = nn.Linear(WIDTH, 3).half()
    nn.init.constant_(linear.weight, 65504)
    return linear


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.Linear(WIDTH + 1, 3), "reads 9 features"),
        (lambda: nn.Linear(WIDTH, 3, bias=False), "give it a bias"),
        (lambda: nn.Linear(WIDTH, 3, device="meta"), "not a plain floating-point parameter"),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, 3)), "parametrized"),
        (lambda: ClippedLinear(WIDTH, 3), "not a plain linear layer"),
        (hooked, "hooks"),
        (overflowing, "not finite in torch.float16"),
    ],
)
def test_a_refused_linear_leaves_everything_unchanged(make, message):
    model = nn.Sequential(randomised(nn.LayerNorm(WIDTH)), nn.Linear(WIDTH, 3))
    before = {name: value.clone() for name, value in model.state_dict().items()}
    with pytest.raises(ValueError, match=message):
        warpnorm.fold_norm(*model, make())
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)


def test_other_mistakes_are_refused():
    norm, linear = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3)
    for arguments, message in [
        ((nn.GroupNorm(2, WIDTH), linear), "not a LayerNorm or RMSNorm"),
        ((nn.LayerNorm((2, WIDTH)), linear), r"over \(2, 8\)"),
        ((norm,), "at least one"),
        ((norm, linear, linear), "twice"),
    ]:
        with pytest.raises(ValueError, match=message):
            warpnorm.fold_norm(*arguments)
    with pytest.raises(TypeError, match="but got list"):
        warpnorm.fold_norm(norm, [linear])
