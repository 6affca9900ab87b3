"""`fold_norms` leaves the model's function as it was, and all else that it does not report."""

import copy
import random

import pytest
import torch
from model_support import assert_near, randomised
from test_backend import DECODER, transformer
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.pytorch_utils import Conv1D

import warpnorm

WIDTH = 8
TOKENS = torch.arange(12).view(2, 6)


class Block(nn.Module):
    """`function(self, norm(x), x)`, with a layer and any other attributes."""

    def __init__(self, function, norm=None, linear=None, **others):
        super().__init__()
        self.function, self.norm = function, randomised(norm or nn.LayerNorm(WIDTH))
        self.linear = linear or nn.Linear(WIDTH, WIDTH)
        for name, value in others.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.function(self, self.norm(x), x)


def plain(block, y, x):
    return block.linear(y)


def rows():
    return torch.randn(2, WIDTH, WIDTH)


def folded(model):
    """The report, once the function is seen to be the same on another input."""
    x = rows()
    before = model(x).detach()
    report = warpnorm.fold_norms(model, rows())
    assert_near(model(x), before)
    return report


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
        lambda: warpnorm.nn.LayerNorm(WIDTH, weight_offset=1.0),
        lambda: warpnorm.nn.RMSNorm(WIDTH, weight_offset=1.0),
    ],
)
def test_the_function_stays_and_the_norm_only_normalises(make):
    model = Block(lambda m, y, x: m.linear(y) * m.conv(y), make(), conv=Conv1D(WIDTH, WIDTH))
    assert folded(model).folded == {"norm": ("linear", "conv")}
    x = rows()
    assert torch.equal(model.norm(x), make()(x))


FOLLOWED = {
    "rows": lambda m, y, x: m.linear(y[:, -1]) + m.linear(y.flatten(0, 1))[:2],
    "a copy": lambda m, y, x: m.linear(y.transpose(0, 1).contiguous()),
    "a transpose": lambda m, y, x: m.linear(y.transpose(0, 1)),
    "casts": lambda m, y, x: F.linear(y.double(), m.linear.weight.double(), m.linear.bias.double()),
    "picked rows": lambda m, y, x: m.linear(y[:, torch.tensor([3, 0])]),
    "idle dropout": lambda m, y, x: m.linear(F.dropout(y, 0.0)),
    "only its type": lambda m, y, x: m.linear(y) + torch.ones_like(y) + x.type_as(y),
}


@pytest.mark.parametrize("function", FOLLOWED)
def test_a_result_is_followed_through_what_keeps_its_rows(function):
    assert folded(Block(FOLLOWED[function])).folded == {"norm": ("linear",)}


def keeps(block, y, x):
    block.seen.append(y[0])
    return block.linear(y)


class Doubling(warpnorm.nn.LayerNorm):
    def forward(self, x):
        return super().forward(x).square()


class ByRank(nn.LayerNorm):
    def forward(self, x):
        y = super().forward(x)
        return y.tanh() if x.dim() == 2 else y


class Clipped(nn.Linear):
    def forward(self, x):
        return super().forward(x.clamp(-1, 1))


def hooked(name):
    block = Block(plain)
    getattr(block, name).register_forward_hook(lambda module, args, output: None)
    return block


def tied(name):
    block = Block(plain, other=nn.Module())
    block.other.alias = block.get_parameter(name)
    return block


def overflowing():
    block = Block(
        lambda m, y, x: m.linear(y.half()).clamp(-1, 1), linear=nn.Linear(WIDTH, 3).half()
    )
    nn.init.constant_(block.linear.weight, 65504)
    return block


def twice(function):
    return Block(function, other=randomised(nn.LayerNorm(WIDTH)))


STAYS = {
    "a residual": (lambda: Block(lambda m, y, x: y + m.linear(y)), "is read by add in the model"),
    "a view's reader": (lambda: Block(lambda m, y, x: m.linear(y) * y[0, 0]), "read by mul"),
    "a write": (lambda: Block(lambda m, y, x: m.linear(y.relu_())), "read by relu_"),
    "NumPy": (
        lambda: Block(lambda m, y, x: m.linear(y) * y.detach().numpy()[0, 0, 0].item()),
        "numpy",
    ),
    "columns": (lambda: Block(lambda m, y, x: m.linear(y.mT)), "is read by"),
    "shifted rows": (lambda: Block(lambda m, y, x: m.linear(y.flatten()[1:9])), "is read by"),
    "picked features": (
        lambda: Block(lambda m, y, x: m.linear(y[..., torch.arange(WIDTH).flip(0)])),
        "read by index",
    ),
    "a returned view": (lambda: Block(lambda m, y, x: (m.linear(y), y[0])[1]), "returns"),
    "a kept view": (lambda: Block(keeps, seen=[]), "kept after the call"),
    "a hook on the norm": (lambda: hooked("norm"), "hook on norm"),
    "a hook on the layer": (lambda: hooked("linear"), "hook on linear"),
    "a tied matrix": (lambda: tied("linear.weight"), "tied"),
    "a tied bias": (lambda: tied("linear.bias"), "tied"),
    "a tied scale": (lambda: tied("norm.weight"), "tied"),
    "another input": (lambda: Block(lambda m, y, x: m.linear(y) + m.linear(x)), "something else"),
    "another norm": (lambda: twice(lambda m, y, x: m.linear(y) + m.linear(m.other(x))), "another"),
    "a read scale": (lambda: Block(lambda m, y, x: m.linear(y) * m.norm.weight), "something else"),
    "an idle layer": (lambda: Block(plain, head=nn.Linear(WIDTH, 2)), "may be read by head.weight"),
    "dropout, in training": (
        lambda: Block(lambda m, y, x: m.linear(F.dropout(y, training=False))),
        "that dropout drops",
    ),
    "no bias": (lambda: Block(plain, linear=nn.Linear(WIDTH, 3, bias=False)), "has a bias"),
    "its own forward": (lambda: Block(plain, Doubling(WIDTH)), "not a plain LayerNorm"),
    "another branch": (
        lambda: Block(lambda m, y, x: m.linear(y) + m.linear(m.norm(x[0])), ByRank(WIDTH)),
        "in this call",
    ),
    "channels first": (
        lambda: Block(plain, warpnorm.nn.ChannelsFirstLayerNorm(WIDTH)),
        "not a plain LayerNorm",
    ),
    "two dimensions": (lambda: Block(plain, nn.LayerNorm((WIDTH, WIDTH))), "not one vector"),
    "a layer's own forward": (lambda: Block(plain, linear=Clipped(WIDTH, 3)), "clamp in linear"),
    "a parametrization": (
        lambda: Block(plain, linear=nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, 3))),
        "is read by",
    ),
    "an overflow": (overflowing, "not finite in torch.float16"),
}


@pytest.mark.parametrize("case", STAYS)
def test_a_norm_that_cannot_be_folded_stays_with_its_reason(case):
    make, reason = STAYS[case]
    model = make()
    before = copy.deepcopy(model.state_dict())
    report = warpnorm.fold_norms(model, rows())
    assert not report.folded
    assert reason in report.skipped["norm"]
    assert reason in repr(report)
    assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_an_optimiser_that_was_made_earlier_still_trains_the_model():
    model, x = Block(plain), rows()
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
    assert warpnorm.fold_norms(model, x).folded
    before = copy.deepcopy(model)
    model(x).square().mean().backward()
    optimiser.step()
    assert not any(map(torch.equal, model.parameters(), before.parameters()))


@pytest.mark.parametrize("fails", [False, True])
def test_the_run_leaves_no_trace(fails):
    def function(block, y, x):
        block.calls += 1
        block.buffer = block.statistics.running_mean + random.random()
        block.count.add_(torch.rand((), generator=block.generator))
        block.last = F.dropout(block.statistics(block.linear(y)))
        return block.last[99 * fails]

    model = Block(function, statistics=nn.BatchNorm1d(WIDTH), calls=0, generator=torch.Generator())
    model.count, x = nn.Parameter(torch.zeros(())), rows()

    def state():
        untouched = model if fails else model.statistics
        tensors = [*untouched.state_dict().values(), model.count, model.generator.get_state()]
        hooks = [
            len(each._forward_hooks) + len(each._forward_pre_hooks) for each in model.modules()
        ]
        values = [each.tolist() for each in (*tensors, torch.get_rng_state())]
        return values, hooks, random.getstate(), model.calls, model.training, set(vars(model))

    before = state()
    if fails:
        with pytest.raises(IndexError):
            warpnorm.fold_norms(model, x)
    else:
        assert list(warpnorm.fold_norms(model, x).folded) == ["norm"]
    assert state() == before


def test_a_model_is_folded_under_autocast():
    model, x = Block(plain), rows()
    with torch.autocast("cpu"):
        before = model(x)
        assert warpnorm.fold_norms(model, x).folded
        assert_near(model(x), before)


@pytest.mark.parametrize(("placement", "count"), [("pre", 2), ("post", 0)])
def test_a_residual_stack_and_an_encoder_layer(placement, count):
    sublayers = [warpnorm.nn.SwiGLU(WIDTH), warpnorm.nn.FeedForward(WIDTH)]
    stack = warpnorm.nn.ResidualStack(sublayers, WIDTH, placement=placement)
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 16, batch_first=True, norm_first=bool(count))
    for model in (stack, layer):
        assert len(folded(randomised(model).eval()).folded) == count


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("name", "options", "counts"),
    [
        ("LlamaForCausalLM", {"tie_word_embeddings": False}, (5, 0)),
        ("LlamaForCausalLM", {"tie_word_embeddings": True}, (4, 1)),
        ("GPT2LMHeadModel", {}, (4, 1)),
        ("BertForMaskedLM", {}, (1, 5)),  # Only the head reads the last layer's.
    ],
)
@pytest.mark.parametrize("prepare", [lambda model: model, patched], ids=["stock", "patched"])
def test_transformers_keep_their_logits_when_their_weights_are_tied_again(
    name, options, counts, prepare
):
    model = prepare(randomised(transformer(name, **DECODER | options)).eval())
    before = model(TOKENS + 7).logits
    report = warpnorm.fold_norms(model, TOKENS)
    model.tie_weights()
    assert (len(report.folded), len(report.skipped)) == counts
    assert_near(model(TOKENS + 7).logits, before)


def test_what_cannot_be_run_without_a_change_is_refused():
    with pytest.raises(TypeError, match="but got list"):
        warpnorm.fold_norms([nn.LayerNorm(WIDTH)], rows())
    with pytest.raises(ValueError, match="lazy"):
        warpnorm.fold_norms(Block(plain, linear=nn.LazyLinear(3)), rows())
