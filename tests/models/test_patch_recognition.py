"""`patch` fuses what it can prove equal, and nothing else."""

import copy
import random

import numpy as np
import pytest
import torch
from model_support import (
    KernelCount,
    assert_near,
    assert_same_function,
    fused_calls,
    with_patched_copy,
)
from torch import nn
from torch.nn import functional as F
from transformers import activations
from transformers.models.cohere.modeling_cohere import CohereLayerNorm
from transformers.models.convnext.modeling_convnext import ConvNextLayerNorm
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.nemotron.modeling_nemotron import NemotronLayerNorm1P
from transformers.models.olmo.modeling_olmo import OlmoLayerNorm
from transformers.models.olmo2.modeling_olmo2 import Olmo2RMSNorm
from transformers.models.t5.modeling_t5 import T5LayerNorm

import warpnorm

WIDTH = 64
F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16


def rms(x, eps=1e-6, dim=-1):
    return x * torch.rsqrt(x.square().mean(dim, keepdim=True) + eps)


def leaf(formula, **attributes):
    """A module of a new class, whose name says nothing about its forward."""

    class Mystery(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.ones(WIDTH))
            for name, value in attributes.items():
                setattr(self, name, value)

        def forward(self, x):
            return formula(self, x)

    return Mystery()


KNOWN = {
    "torch LayerNorm": (lambda: nn.LayerNorm(WIDTH), "layer_norm"),
    "no bias": (lambda: nn.LayerNorm(WIDTH, 1e-12, bias=False), "layer_norm"),
    "two dimensions": (lambda: nn.LayerNorm((5, WIDTH)), "layer_norm"),
    "torch RMSNorm": (lambda: nn.RMSNorm(WIDTH), "rms_norm"),
    "Llama": (lambda: LlamaRMSNorm(WIDTH), "rms_norm"),
    "OLMo 2": (lambda: Olmo2RMSNorm(WIDTH), "rms_norm"),
    "T5": (lambda: T5LayerNorm(WIDTH), "rms_norm"),
    "Gemma": (lambda: GemmaRMSNorm(WIDTH), "rms_norm, 1 + weight"),
    "Cohere": (lambda: CohereLayerNorm(WIDTH), "layer_norm"),
    "OLMo": (lambda: OlmoLayerNorm(WIDTH), "layer_norm"),
    "NumPy's keywords": (
        lambda: leaf(lambda m, x: x / (x * x).mean(axis=-1, keepdims=True).sqrt()),
        "rms_norm",
    ),
    "autocast block": (lambda: NemotronLayerNorm1P(WIDTH), "layer_norm, 1 + weight"),
    "unused weight": (lambda: leaf(lambda m, x: rms(x.float()).type_as(x)), "rms_norm"),
    "width as a number": (
        lambda: leaf(lambda m, x: m.gain * F.rms_norm(x, [int(x.size(-1))])),
        "rms_norm",
    ),
    "own names": (lambda: leaf(lambda m, x: m.gain * rms(x, m.tiny), tiny=1e-3), "rms_norm"),
    "torch GELU": (nn.GELU, "gelu"),
    "torch SiLU": (nn.SiLU, "silu"),
    "GPT-2 GELU": (activations.NewGELUActivation, "gelu_tanh"),
    "partial": (activations.GELUTanh, "gelu_tanh"),
    "bound method": (lambda: activations.GELUActivation(use_gelu_python=True), "gelu"),
    "quick GELU": (activations.QuickGELUActivation, "quick_gelu"),
    "squared ReLU": (activations.ReLUSquaredActivation, "relu2"),
}


@pytest.mark.parametrize("name", KNOWN)
def test_known_formulas_run_fused(name, device):
    make, formula = KNOWN[name]
    original, patched, report = with_patched_copy(make().to(device))
    assert report.fused == {"": formula}
    x = torch.randn(3, 5, WIDTH, device=device) * torch.logspace(-4, 2, 5).to(device)[:, None]
    assert fused_calls(patched, x) == 1
    assert_same_function(original, patched, x)


@pytest.mark.parametrize(
    "name", ["torch LayerNorm", "Llama", "T5", "Gemma", "GPT-2 GELU", "autocast block"]
)
@pytest.mark.parametrize(
    ("input_dtype", "weight_dtype", "autocast"),
    [(BF16, BF16, False), (F16, F16, False), (BF16, F32, True), (F32, F32, True)],
)
def test_a_later_change_of_dtype_keeps_the_output_dtype(
    name, input_dtype, weight_dtype, autocast, device
):
    original, patched, _ = with_patched_copy(KNOWN[name][0]())
    original, patched = original.to(device, weight_dtype), patched.to(device, weight_dtype)
    x = torch.randn(3, 5, WIDTH).to(device, input_dtype)
    with torch.autocast(device, BF16, enabled=autocast):
        assert fused_calls(patched, x) == 1
        assert_near(patched(x), original(x), 2**-6 if input_dtype == BF16 else None)


@pytest.mark.parametrize("name", ["Llama", "OLMo 2", "T5", "Gemma"])
@pytest.mark.parametrize("input_dtype", [BF16, F32])
def test_each_family_keeps_its_own_rounding(name, input_dtype):
    original, patched, _ = with_patched_copy(KNOWN[name][0]().bfloat16())
    x = torch.randn(4, 32, WIDTH).to(input_dtype)
    assert fused_calls(patched, x) == 1
    got, expected = patched(x), original(x)
    assert got.dtype == expected.dtype
    # The wrong rounding changes about a quarter of the elements.
    assert torch.isclose(got, expected, rtol=1e-5, atol=0).float().mean() > 0.99


LAYOUTS = {
    "vector": lambda: torch.randn(WIDTH),
    "transposed heads": lambda: torch.randn(2, 5, 3, WIDTH).transpose(1, 2),
    "packed slice": lambda: torch.randn(2, 5, 3 * WIDTH)[..., WIDTH : 2 * WIDTH],
    "transposed rows": lambda: torch.randn(2, WIDTH, 5).transpose(1, 2),
    "channels last": lambda: torch.randn(2, 5, WIDTH, 3).permute(0, 3, 1, 2),
    "expanded": lambda: torch.randn(1, 5, WIDTH).expand(3, -1, -1),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["torch LayerNorm", "torch RMSNorm", "Llama", "torch GELU"])
def test_outputs_keep_their_strides(name, layout):
    original, patched, _ = with_patched_copy(KNOWN[name][0]())
    assert_same_function(original, patched, LAYOUTS[layout]())


@pytest.mark.parametrize("layout", ["transposed heads", "packed slice"])
def test_heads_and_slices_run_fused(layout):
    _, patched, _ = with_patched_copy(LlamaRMSNorm(WIDTH))
    assert fused_calls(patched, LAYOUTS[layout]()) == 1


def test_channels_first_is_not_mistaken_for_channels_last():
    original, patched, _ = with_patched_copy(ConvNextLayerNorm(8, data_format="channels_first"))
    x = torch.randn(8, 8, 8, 8)
    for data_format in ("channels_first", "channels_last"):
        original.data_format = patched.data_format = data_format
        assert fused_calls(patched, x) == 1
        assert_same_function(original, patched, x)


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return rms(x)

    @staticmethod
    def backward(ctx, grad):
        return grad


def counting(module, x):
    module.calls += 1
    return rms(x)


def logging(module, x):
    module.log.append(x)
    return rms(x)


def frozen_scale(module, x):
    with torch.no_grad():
        scale = x.square().mean(-1, keepdim=True).rsqrt()
    return x * scale


def in_place(module, x):
    x *= torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)
    return x


def forgiving(module, x):
    try:
        return rms(x)
    except RuntimeError:
        return x


SHARED_GAIN = nn.Parameter(torch.ones(()))
SEEN = []
EPS = 1e-6

IMPOSTORS = {
    "eps outside the root": lambda m, x: x / (x.square().mean(-1, keepdim=True).sqrt() + 1e-12),
    "unbiased variance": lambda m, x: (
        (x - x.mean(-1, True)) / (x.var(-1, keepdim=True) + 1e-5).sqrt()
    ),
    "centred variance only": lambda m, x: x / (x.var(-1, False, keepdim=True) + 1e-5).sqrt(),
    "L2 norm": lambda m, x: x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6),
    "scale only": lambda m, x: torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6),
    "over the batch": lambda m, x: rms(x, dim=(0, -1)),
    "long sequences": lambda m, x: rms(x) if x.shape[1] < 4096 else x,
    "many elements": lambda m, x: rms(x) if x.numel() < 2**20 else x,
    "branch on values": lambda m, x: rms(x) if x.mean() < 1e20 else x,
    "branch on requires_grad": lambda m, x: x if x.requires_grad else rms(x),
    "detached scale": lambda m, x: x * torch.rsqrt(x.detach().square().mean(-1, True) + 1e-6),
    "frozen scale": frozen_scale,
    "own backward": lambda m, x: StraightThrough.apply(x),
    "Python's random": lambda m, x: rms(x) if random.random() < 2 else x,
    "NumPy's random": lambda m, x: rms(x) if np.random.rand() < 2 else x,
    "try block": forgiving,
    "rank that depends on the batch": lambda m, x: rms(x) if x.squeeze(0).dim() > 2 else x,
    "counter": counting,
    "log": logging,
    "global log": lambda m, x: SEEN.append(x) or rms(x),
    "rounding": lambda m, x: x * torch.sigmoid((x + 2**23) - 2**23),
    "nested setting": lambda m, x: rms(x, m.settings["eps"]),
    "type of weight": lambda m, x: x if isinstance(m.gain, nn.Parameter) else rms(x),
    "in place": in_place,
    "other slope": lambda m, x: x * torch.sigmoid(1.7 * x),
    "in-place SiLU": lambda m, x: F.silu(x, inplace=True),
}


# A fused formula with more around it. The rest runs as written.
EXTENDED = {
    "distant clamp": lambda m, x: rms(x.clamp(-1e30, 1e30)),
    "soft cap": lambda m, x: 1e5 * torch.tanh(rms(x) / 1e5),
    "weight first": lambda m, x: rms(x * m.gain),
    "weight squared": lambda m, x: rms(x) * m.gain.square(),
    "slightly scaled": lambda m, x: rms(x) * 1.0001,
    "dropout": lambda m, x: F.dropout(rms(x), 0.5),
    "nested in a tuple": lambda m, x: (rms(x), None)[0],
    "outside parameter": lambda m, x: rms(x) * SHARED_GAIN,
    "clipped GELU": lambda m, x: F.gelu(x).clamp(max=1),
}


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("name", IMPOSTORS)
def test_impostors_are_left_alone_and_looking_leaves_no_trace(name, dtype):
    module = leaf(IMPOSTORS[name], calls=0, log=[], settings={"eps": 1e-6}).to(dtype)
    python, numpy, tensor = random.getstate(), np.random.get_state(), torch.get_rng_state()
    assert not warpnorm.patch(module).fused
    assert "forward" not in vars(module)
    assert (module.calls, module.log, module.gain.grad, SEEN) == (0, [], None, [])
    assert (module.gain == 1).all()
    assert random.getstate() == python
    np.testing.assert_equal(np.random.get_state(), numpy)
    assert torch.equal(torch.get_rng_state(), tensor)


@pytest.mark.parametrize("name", EXTENDED)
def test_what_surrounds_a_formula_runs_as_written(name):
    original, patched, _ = with_patched_copy(leaf(EXTENDED[name]))
    x = torch.randn(3, 5, WIDTH)
    assert fused_calls(patched, x) == 1
    assert_same_function(original, patched, x)


def test_no_term_is_dropped_for_being_small():
    shifted, guarded = (
        with_patched_copy(leaf(formula))[1]
        for formula in (
            lambda m, x: F.relu(x) ** 2 + 1e-6,
            lambda m, x: x / (x.square().mean(-1, keepdim=True).sqrt() + 1e-20),
        )
    )
    assert torch.equal(shifted(-torch.ones(2, WIDTH)), torch.full((2, WIDTH), 1e-6))
    assert torch.equal(guarded(torch.zeros(2, WIDTH)), torch.zeros(2, WIDTH))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*")
def test_a_scripted_helper_keeps_its_own_gradient():
    @torch.jit.script
    def helper(x):
        return x * torch.sigmoid(x).detach()

    _, patched, _ = with_patched_copy(leaf(lambda m, x: helper(x)))
    x = torch.tensor([-2.0, 2.0], requires_grad=True)
    patched(x).sum().backward()
    assert x.grad.tolist() == pytest.approx([0.119, 0.881], abs=1e-3)


def test_further_arguments_are_followed():
    class GatedNorm(nn.Module):
        def forward(self, x, gate=None):
            return rms(x if gate is None else x * F.silu(gate))

    original, patched, _ = with_patched_copy(GatedNorm())
    x, gate = torch.randn(2, 3, WIDTH)
    for args, kwargs, kernels in [
        ((x,), {}, 1),
        ((x, gate), {}, 1),
        ((x,), {"gate": gate}, 1),
        ((x, None), {}, 1),
        ((x, gate[0]), {}, 1),
    ]:
        assert fused_calls(patched, *args, **kwargs) == kernels
        assert_near(patched(*args, **kwargs), original(*args, **kwargs))


def test_unusual_classes_work():
    class Relative(nn.LayerNorm):
        def forward(self, x):
            return super(self.__class__, self).forward(x)

    class Starred(nn.GroupNorm):
        def forward(*args):
            return nn.GroupNorm.forward(*args)

    for module in (Relative(WIDTH), Starred(1, 3)):
        original, patched, _ = with_patched_copy(module)
        x = torch.randn(2, 3, WIDTH)
        assert fused_calls(patched, x) == 1
        assert_same_function(original, patched, x)


def test_a_global_setting_is_followed(monkeypatch):
    original, patched, _ = with_patched_copy(leaf(lambda m, x: rms(x, EPS)))
    monkeypatch.setitem(globals(), "EPS", 0.5)
    x = torch.randn(2, WIDTH)
    assert fused_calls(patched, x) == 1
    assert_same_function(original, patched, x)


def test_a_formula_that_holds_at_one_width_is_left_alone():
    class SumNorm(nn.Module):
        def forward(self, x):
            return x * torch.rsqrt(x.square().sum(-1, keepdim=True) / 48 + 1e-6)

    assert not warpnorm.patch(SumNorm()).fused


CHAMELEONS = {
    "rank": lambda m, x: rms(x, dim=2),
    "rank test": lambda m, x: rms(x) if x.dim() == 3 else x * 2,
    "dtype": lambda m, x: rms(x, 0.5 if x.dtype == BF16 else 1e-6),
    "training": lambda m, x: rms(x) * (1.0 if m.training else 0.9),
    "grad mode": lambda m, x: rms(x) * (1.0 if torch.is_grad_enabled() else 0.9),
    "autocast": lambda m, x: rms(x) * (0.9 if torch.is_autocast_enabled("cpu") else 1.0),
    "limit": lambda m, x: rms(x) if m.limit is None else rms(x).clamp(max=m.limit),
    "absent attribute": lambda m, x: rms(x) * getattr(m, "boost", 1.0),
    "eps": lambda m, x: rms(x, m.eps),
    "identity": lambda m, x: rms(x) if F.gelu is torch.nn.functional.gelu else rms(x) * 2,
}


@pytest.mark.parametrize("name", CHAMELEONS)
def test_a_module_that_changes_its_behaviour_stays_right(name):
    original, patched, report = with_patched_copy(leaf(CHAMELEONS[name], limit=None, eps=1e-6))
    assert report.fused

    def check(x):
        assert_near(patched(x), original(x))

    x = torch.randn(2, 3, WIDTH)
    for input in (x, x.bfloat16(), torch.randn(2, 3, WIDTH, WIDTH)):
        check(input)
    for context in (torch.no_grad(), torch.autocast("cpu")):
        with context:
            check(x)
    for attribute, value in {"training": False, "limit": 0.5, "boost": 2.0, "eps": 0.5}.items():
        for module in (original, patched):
            setattr(module, attribute, value)
        check(x)


def test_a_changed_eps_or_parameter_is_followed_and_still_fused():
    original, patched, _ = with_patched_copy(nn.LayerNorm(WIDTH))
    x = torch.randn(3, WIDTH)
    for name, value in (("eps", 0.5), ("bias", None), ("weight", nn.Parameter(x[0].clone()))):
        for module in (original, patched):
            setattr(module, name, value)
        assert fused_calls(patched, x) == 1
        assert_same_function(original, patched, x)


def test_unusual_inputs_get_the_original_forward():
    original, patched, _ = with_patched_copy(LlamaRMSNorm(WIDTH))
    for x in (torch.randn(3, 1), torch.randn(()), torch.arange(WIDTH)):  # The first two broadcast.
        assert torch.equal(patched(x), original(x))
    with pytest.raises(RuntimeError, match="must match the size"):
        patched(torch.randn(3, WIDTH + 1))
    assert patched.to("meta")(torch.empty(3, WIDTH, device="meta")).is_meta


def mlp(formula, **children):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.both = nn.Linear(8, 12), nn.Linear(8, 12), nn.Linear(8, 24)
            self.act, self.drop, self.out = nn.SiLU(), nn.Dropout(0.5), nn.Linear(12, 8)
            self.limit = None
            for name, child in children.items():
                setattr(self, name, child)

        def forward(self, x):
            return formula(self, x)

    return Block()


def llama(m, x):
    gate = m.a(x) if m.limit is None else m.a(x).clamp(max=m.limit)
    return m.out(m.act(gate) * m.b(x))


def packed(gate_index):
    def formula(m, x):
        halves = m.both(x).chunk(2, dim=-1)
        return m.out(halves[1 - gate_index] * m.act(halves[gate_index]))

    return formula


GATED = {
    "separate": (llama, "gated silu"),
    "up first": (lambda m, x: m.out(m.b(x) * m.act(m.a(x))), "gated silu"),
    "function": (
        lambda m, x: m.out(F.gelu(m.a(x), approximate="tanh") * m.b(x)),
        "gated gelu_tanh",
    ),
    "dropout": (lambda m, x: m.out(m.drop(F.silu(m.a(x)) * m.b(x))), "gated silu"),
    "packed": (packed(0), "gated silu, packed"),
    "packed, gate last": (packed(1), "gated silu, packed"),
}


@pytest.mark.parametrize("name", GATED)
def test_gated_mlps_run_fused(name, device):
    formula, expected = GATED[name]
    original, patched, report = with_patched_copy(mlp(formula).to(device))
    assert report.fused[""] == expected
    x = torch.randn(2, 5, 8, device=device)
    with KernelCount() as kernels:
        patched.eval()(x)
    assert (kernels.fused, kernels.counts["aten::mul"]) == (1, 0)
    assert_same_function(original, patched.train(), x)


@pytest.mark.parametrize(
    "formula",
    [
        lambda m, x: m.out(m.act(m.a(x).clamp(max=0.1)) * m.b(x)),
        lambda m, x: m.out(m.act(m.a(x)) * (m.b(x) + 1)),
        lambda m, x: m.out(m.act(m.a(x)) * m.b(x) * 2),
        lambda m, x: m.out(m.act(m.a(x)) * m.act(m.b(x))),
        lambda m, x: m.out(m.act(m.a(x)) * m.b(m.drop(x))),
        lambda m, x: torch.mul(m.act((halves := m.both(x).chunk(2, 0))[0]), halves[1]),
        lambda m, x: torch.mul(m.act((halves := m.both(x).chunk(2, 2))[0]), halves[1]),
    ],
)
def test_gates_in_other_mlps_are_fused_rightly(formula):
    original, patched, report = with_patched_copy(mlp(formula))
    assert report.fused[""].startswith("gated silu")
    for shape in ((4, 5, 8), (4, 5, 6, 8)):
        assert_same_function(original, patched, torch.randn(shape))


def without_autocast(m, x):
    with torch.autocast("cpu", enabled=False):
        return llama(m, x)


@pytest.mark.parametrize(
    "formula",
    [
        lambda m, x: m.out(m.drop(m.a(x)) * m.b(x)),
        lambda m, x: m.out(m.act(F.linear(x, m.a.weight)) * m.b(x)),
        lambda m, x: (m.both(x), m.out(m.act(m.a(x)) * m.b(x)))[1],
        lambda m, x: m.out(m.act(m.a(x)) * m.b(x)) if x.size(0) < 100 else x,
        lambda m, x: x if isinstance(m.act, nn.SiLU) else m.out(m.act(m.a(x)) * m.b(x)),
        lambda m, x: m.out((hidden := m.act(m.a(x))) * m.b(x) + hidden),
        without_autocast,
    ],
)
def test_other_mlps_are_left_alone(formula):
    assert "" not in warpnorm.patch(mlp(formula)).fused


def test_an_activation_with_its_own_call_keeps_it():
    class Doubled(nn.SiLU):
        def __call__(self, x):
            return 2 * super().__call__(x)

    original, patched, _ = with_patched_copy(mlp(llama, act=Doubled()))
    assert_same_function(original, patched, torch.randn(4, 8))


def test_projections_are_called_in_their_order_and_never_read():
    def noisy():  # It has no `weight`, and its result depends on when it is called.
        return nn.Sequential(nn.Dropout(0.5), nn.Linear(8, 12))

    for name in ("separate", "up first"):
        original, patched, report = with_patched_copy(mlp(GATED[name][0], a=noisy(), b=noisy()))
        assert "" in report.fused
        assert_same_function(original, patched, torch.randn(4, 8))


@pytest.mark.parametrize(
    ("name", "value"),
    [("act", nn.GELU()), ("act", nn.Tanh()), ("limit", 0.1), ("a", nn.Linear(8, 1))],
)
def test_an_mlp_follows_later_changes(name, value):
    original, patched, _ = with_patched_copy(mlp(llama))
    for module in (original, patched):
        setattr(module, name, copy.deepcopy(value))
    assert_same_function(original, patched, torch.randn(4, 8))


def test_a_hook_on_an_mlps_activation_still_acts():
    original, patched, _ = with_patched_copy(mlp(llama))
    for module in (original, patched):
        module.act.register_forward_hook(lambda module, args, output: output + 1)
    assert_same_function(original, patched, torch.randn(4, 8))


class UpcastGroupNorm(nn.GroupNorm):
    def forward(self, x):
        return super().forward(x.float()).to(x.dtype) * 2


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    ("make", "formula"),
    [
        (lambda: nn.GroupNorm(2, 6), "group_norm"),
        (lambda: UpcastGroupNorm(2, 6), "group_norm"),
        (lambda: nn.BatchNorm2d(6, momentum=None), "batch_norm"),
        (lambda: nn.InstanceNorm2d(6, affine=True, track_running_stats=True), "instance_norm"),
    ],
)
def test_channel_norms_run_fused_in_both_modes(make, formula, memory_format):
    original, patched, report = with_patched_copy(make())
    assert report.fused == {"": formula}
    for training in (True, True, False):
        x = torch.randn(4, 6, 5, 3).contiguous(memory_format=memory_format)
        assert_same_function(original.train(training), patched.train(training), x)
    torch.testing.assert_close(patched.state_dict(), original.state_dict())
    assert fused_calls(patched, x) == 1


def test_a_loop_over_chunks_sees_them_all():
    def tiled(m, x):
        return torch.cat([llama(m, part) for part in x.chunk(64, 1)], 1)

    original, patched, _ = with_patched_copy(mlp(tiled))
    for length in (1, 128):
        assert_same_function(original, patched, torch.randn(2, length, 8))


def test_a_returned_sum_has_its_whole_gradient():
    original, patched, _ = with_patched_copy(leaf(lambda m, x: (rms(h := x + x.sin()), h)))
    x = torch.randn(2, 3, WIDTH, requires_grad=True)
    assert_near(*(torch.autograd.grad(y.sin().sum(), h)[0] for y, h in (patched(x), original(x))))
