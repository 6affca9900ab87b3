"""Gated, modulated, channels-first and quantised norms, clamped gates, and sums in a norm."""

import copy

import pytest
import torch
import transformers
from model_support import assert_all_near, assert_near, fused_calls, randomised, with_patched_copy
from test_backend import DECODER, TOKENS, assert_trains_the_same, compiled, step, transformer
from test_patch_recognition import leaf
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from transformers.models.falcon_h1.modeling_falcon_h1 import FalconH1RMSNormGated
from transformers.models.kimi_linear.modeling_kimi_linear import KimiLinearRMSNormGated
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextRMSNormGated
from transformers.models.vitdet.modeling_vitdet import VitDetLayerNorm
from transformers.models.zamba2.modeling_zamba2 import Zamba2RMSNormGated

import warpnorm
from probes import ops_run

pytestmark = pytest.mark.usefixtures("fresh_compiler")

WIDTH = 24
F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
FP8 = torch.float8_e4m3fn


def assert_same(original, fused, *inputs):
    """The first output and its strides, and in fp32 every gradient."""
    results = []
    for module in (original, fused):
        leaves = [each.detach().requires_grad_() for each in inputs]
        output = module(*leaves)
        output = output[0] if isinstance(output, tuple) else output
        cotangent = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
        wrt = [*leaves, *module.parameters()]
        grads = torch.autograd.grad(output, wrt, cotangent.to(output), materialize_grads=True)
        results.append((output, grads))
    (expected, expected_grads), (got, grads) = results
    assert got.stride() == expected.stride()
    assert_near(got, expected, 2e-5 if got.dtype == F32 else 2**-6)
    if got.dtype == F32:
        assert_all_near(grads, expected_grads, 2e-5)


def runs(op, module, *inputs):
    return f"warpnorm::{op}" in ops_run(lambda: module(*inputs))


# ---- Gated norms ----

GATED = {
    "Qwen3-Next": (lambda: Qwen3NextRMSNormGated(WIDTH), "gated_rms_norm"),
    "a sigmoid by name": (lambda: KimiLinearRMSNormGated(WIDTH), "gated_rms_norm"),
    "Mamba-2": (lambda: Zamba2RMSNormGated(WIDTH, WIDTH), "gated_rms_norm, gate first"),
    "Zamba2": (lambda: Zamba2RMSNormGated(WIDTH, 8), "gated_rms_norm, grouped, gate first"),
    "weight in groups": (
        lambda: FalconH1RMSNormGated(WIDTH, n_groups=3),
        "gated_rms_norm, grouped",
    ),
}


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("name", GATED)
def test_a_gated_norm_is_one_op(name, dtype, log):
    make, formula = GATED[name]
    original, patched, report = with_patched_copy(make().to(dtype))
    x, gate = torch.randn(2, 5, WIDTH).to(dtype), torch.randn(2, 5, 60).to(dtype)[..., :WIDTH]
    assert report.fused == {"": formula}
    assert fused_calls(patched, x, gate) == 1
    for fused in (patched, compiled(original, dynamic=dtype == F32)):
        assert_same(original, fused, x, gate)
    assert log() == f"fused 1 x ({formula})"


def test_an_activation_that_is_looked_up_by_name_is_followed(monkeypatch):
    original, patched, _ = with_patched_copy(Qwen3NextRMSNormGated(WIDTH))
    inputs = torch.randn(2, 3, WIDTH), torch.randn(2, 3, WIDTH)
    for name in ("sigmoid", "tanh", "gelu", "silu"):
        original.activation = patched.activation = name
        assert_same(original, patched, *inputs)
    monkeypatch.setitem(transformers.activations.ACT2FN, "own", nn.Sigmoid)
    original.activation = patched.activation = "own"
    assert runs("gated_rms_norm", patched, *inputs)
    transformers.activations.ACT2FN["own"] = nn.Softplus
    assert_same(original, patched, *inputs)


def test_looking_runs_no_constructor_of_the_users():
    made = []

    class Counted(nn.SiLU):
        def __init__(self):
            super().__init__()
            made.append(self)

    table = {"counted": Counted, "stock": nn.SiLU}
    assert not warpnorm.patch(leaf(lambda m, x: table["counted"]()(x) * x.sin())).fused
    assert warpnorm.patch(leaf(lambda m, x: table["stock"]()(x) * x.sin())).fused
    assert not made


def test_mamba_2_is_fused(log):
    sizes = {"num_heads": 4, "head_dim": 8, "n_groups": 2, "state_size": 4, "chunk_size": 4}
    model = transformer("Mamba2Model", vocab_size=32, hidden_size=16, num_hidden_layers=1, **sizes)
    assert_trains_the_same(model, TOKENS, tolerance=1e-4, use_cache=False)
    assert "x (gated_rms_norm" in log()


# ---- Modulated norms ----


class Adaptive(nn.Module):
    def __init__(self, norm, outputs=2 * WIDTH):
        super().__init__()
        self.norm, self.linear = norm, nn.Linear(6, outputs)

    def forward(self, x, condition):
        scale, shift = self.linear(condition).chunk(2, dim=1)
        return self.norm(x) * (1 + scale)[:, None] + shift[:, None]


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize(
    ("make", "op"),
    [
        (lambda: nn.LayerNorm(WIDTH, elementwise_affine=False), "modulated_layer_norm"),
        (lambda: nn.LayerNorm(WIDTH), "modulated_layer_norm"),
        (lambda: LlamaRMSNorm(WIDTH), "modulated_rms_norm"),
    ],
)
def test_an_adaptive_norm_takes_in_its_child(make, op, dtype):
    original, patched, report = with_patched_copy(Adaptive(make()).to(dtype))
    assert report.fused[""] == op
    for batch in (1, 3):
        inputs = torch.randn(batch, 5, WIDTH).to(dtype), torch.randn(batch, 6).to(dtype)
        assert runs(op, patched, *inputs) and fused_calls(patched, *inputs) == 1
        assert_same(original, patched, *inputs)


def test_a_scale_and_a_shift_may_be_arguments():
    class Modulating(nn.LayerNorm):
        def forward(self, x, scale, shift):
            return super().forward(x) * (1 + scale.unsqueeze(1)) + shift.unsqueeze(1)

    original, patched, report = with_patched_copy(Modulating(WIDTH))
    inputs = torch.randn(3, 5, WIDTH), *torch.randn(2, 3, WIDTH)
    assert report.fused == {"": "modulated_layer_norm"}
    assert runs("modulated_layer_norm", patched, *inputs)
    assert_same(original, patched, *inputs)


def hooked(module):
    module.norm.register_forward_hook(lambda module, args, output: output.sin())


def wrapped(module):
    module.norm.forward = torch.cos


@pytest.mark.parametrize(
    "change",
    [
        hooked,
        wrapped,
        lambda module: setattr(module.norm, "eps", 0.5),
        lambda module: setattr(module, "norm", nn.RMSNorm(WIDTH)),
        lambda module: setattr(module, "norm", nn.GroupNorm(1, 5)),
        lambda module: module.linear.register_forward_hook(lambda *call: call[2][:, :2]),
        lambda module: module.linear.register_forward_hook(lambda *call: call[2].double()),
        lambda module: module.linear.register_forward_hook(lambda *call: call[2][:, None].mT),
    ],
)
def test_an_adaptive_norm_follows_its_children(change):
    original, patched, _ = with_patched_copy(Adaptive(nn.LayerNorm(WIDTH)))
    inputs = torch.randn(1, 5, WIDTH), torch.randn(1, 6)
    patched(*inputs)
    for module in (original, patched):
        change(module)
    try:
        original(*inputs)
    except RuntimeError:
        with pytest.raises(RuntimeError, match="must match the size"):
            patched(*inputs)
    else:
        assert_same(original, patched, *inputs)


def test_a_hook_on_a_child_norm_in_one_pass_of_checkpointing_changes_no_gradient():
    original, patched, _ = with_patched_copy(Adaptive(nn.LayerNorm(WIDTH)))
    inputs = torch.randn(2, 5, WIDTH), torch.randn(2, 6)
    with patched.norm.register_forward_hook(lambda *_: None):
        output = checkpoint(patched, *inputs, use_reentrant=False)
    (output + original(*inputs)).sin().sum().backward()
    assert_all_near(*([p.grad for p in each.parameters()] for each in (patched, original)))


def test_an_excluded_norm_is_not_taken_in():
    report = warpnorm.patch(Adaptive(nn.LayerNorm(WIDTH)), exclude="norm")
    assert report.skipped[""] == "has an excluded norm" and not report.fused


@pytest.mark.parametrize("backend", ["aot_eager", "warpnorm"])
def test_a_patched_adaptive_or_gated_norm_compiles_whole(backend):
    for module, shape in (
        (Adaptive(nn.LayerNorm(WIDTH)), (2, 6)),
        (Qwen3NextRMSNormGated(WIDTH), (2, 5, WIDTH)),
    ):
        original, patched, _ = with_patched_copy(module)
        whole = torch.compile(patched, backend=backend, fullgraph=True, dynamic=True)
        assert_same(original, whole, torch.randn(2, 5, WIDTH), torch.randn(shape))


def test_a_scale_that_was_rounded_with_its_one_stays_rounded(log):
    def function(x, scale):
        return F.layer_norm(x, [WIDTH]) * (1 + scale)

    x, scale = torch.randn(2, 5, WIDTH), torch.randn(2, 1, WIDTH).bfloat16() / 50
    assert_near(compiled(function)(x, scale), function(x, scale))
    assert "modulated_layer_norm" in log()


def test_a_small_factor_is_not_lost_to_a_one():
    def function(x, factor):
        return F.layer_norm(x, [WIDTH]) * factor

    x, factor = torch.randn(2, 5, WIDTH), torch.randn(2, 1, WIDTH) * 1e-9
    assert_near(compiled(function)(x, factor), function(x, factor))


def test_a_diffusion_transformer_is_fused(log):
    import diffusers

    sizes = {"num_attention_heads": 2, "attention_head_dim": 4, "num_layers": 1, "sample_size": 4}
    model = diffusers.DiTTransformer2DModel(**sizes, num_embeds_ada_norm=5).eval()
    inputs = torch.randn(2, 4, 4, 4), torch.tensor([3, 500]), torch.tensor([1, 2])
    assert_trains_the_same(model, *inputs, tolerance=1e-4)
    assert "1 x (modulated_layer_norm), 2 x (add_modulated_layer_norm, scaled branch)" in log()
    warpnorm.patch(twin := copy.deepcopy(model))
    assert runs("modulated_layer_norm", twin, *inputs)
    assert_near(twin(*inputs)[0], model(*inputs)[0], 1e-4)


# ---- Channels first ----


class Permuting(nn.LayerNorm):
    def __init__(self, then=lambda x: x):
        super().__init__(WIDTH)
        self.then = then

    def forward(self, x):
        return self.then(super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2))


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    "make", [lambda: VitDetLayerNorm(WIDTH), Permuting, lambda: Permuting(lambda x: x.contiguous())]
)
def test_a_channels_first_norm_is_one_op_and_keeps_its_strides(make, memory_format):
    original, patched, report = with_patched_copy(make())
    x = torch.randn(2, WIDTH, 3, WIDTH).contiguous(memory_format=memory_format)
    assert report.fused == {"": "channels_first_layer_norm"}
    assert runs("channels_first_layer_norm", patched, x) and fused_calls(patched, x) == 1
    assert_same(original, patched, x)


@pytest.mark.parametrize("dtype", [F32, BF16, F16])
def test_a_clamped_length_stays_clamped(dtype):
    from diffusers.models.autoencoders.autoencoder_kl_wan import WanRMS_norm

    original, patched, _ = with_patched_copy(WanRMS_norm(WIDTH).to(dtype))
    sizes = torch.tensor([0, 1e-14, 2e-13, 1e-11, 1e-7, 1, 1e3])
    x = (torch.randn(2, WIDTH, 3, 7) * sizes).to(dtype)
    assert runs("channels_first_rms_norm", patched, x)
    for got, expected in zip(patched(x).unbind(-1), original(x).unbind(-1), strict=True):
        assert_near(got, expected)
    assert_same(original, patched, x[..., 1:3].contiguous(memory_format=torch.channels_last))


def test_an_affine_step_that_is_no_batch_norm_is_not_called_one(log):
    compiled(lambda x, a, b: x * a + b)(torch.randn(2, 3, 4, 4), *torch.randn(2, 3, 1, 1))
    assert log() == "fused 1 x (scale and shift)"


# ---- Gates ----


class Clamped(nn.Module):
    def __init__(self, cut, limit=1.5):
        super().__init__()
        self.both, self.cut, self.limit = nn.Linear(8, 2 * WIDTH), cut, limit

    def forward(self, x):
        gate, up = self.cut(3 * self.both(x))
        gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        return (up + 1) * (gate * torch.sigmoid(gate * 1.702))


@pytest.mark.parametrize(
    ("cut", "layout"),
    [
        (lambda x: (x[..., ::2], x[..., 1::2]), ", interleaved"),
        (lambda x: (x[..., 1::2], x[..., ::2]), ", packed"),
        (lambda x: x.chunk(2, -1), ", packed"),
        (lambda x: (x[:1000, ..., ::2], x[:1000, ..., 1::2]), ", packed"),
    ],
)
def test_a_clamped_gate_is_one_op(cut, layout, log):
    original, patched, report = with_patched_copy(Clamped(cut))
    assert report.fused == {"": "gated quick_gelu, clamped, 1 + up" + layout}
    x = torch.randn(1001, 2, 8)
    assert not ops_run(lambda: patched(x)) & {"aten::clamp", "aten::sigmoid"}
    for fused in (patched, compiled(original, dynamic=True)):
        assert_same(original, fused, x)
    assert "gated quick_gelu, clamped, 1 + up" in log()


def test_a_limit_that_a_half_type_would_round_is_left_to_torch():
    block = Clamped(lambda x: x.chunk(2, -1), limit=1.51)
    assert "clamped" in warpnorm.patch(block).fused[""]
    assert "clamped" not in warpnorm.patch(block.bfloat16()).fused[""]


def test_gpt_oss_is_fused(log):
    model = transformer("GptOssModel", **DECODER, num_local_experts=3, num_experts_per_tok=2)
    assert_trains_the_same(model, TOKENS, tolerance=1e-4)
    assert "(gated quick_gelu, clamped, 1 + up, interleaved)" in log()


@pytest.mark.parametrize("dim", [-1, 1])
def test_a_glu_is_a_sigmoid_gate(dim):
    original, patched, report = with_patched_copy(nn.GLU(dim))
    assert report.fused == {"": "gated sigmoid, packed"}
    x = torch.randn(3, 4, 6)
    assert fused_calls(patched, x) == 1
    assert_same(original, patched, x)


# ---- A sum in a norm ----


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("training", [True, False])
def test_a_resnet_block_ends_in_one_op(training, recompute, log):
    sizes = {"embedding_size": 4, "hidden_sizes": [8], "depths": [2]}
    model = transformer("ResNetModel", **sizes).train(training).double()
    x = torch.randn(3, 3, 12, 12).double().contiguous(memory_format=torch.channels_last)
    assert_trains_the_same(model, x, settings={"options": {"recompute": recompute}})
    assert "2 x (batch_norm, residual, relu)" in log()


class Dropping(nn.Module):
    def __init__(self):
        super().__init__()
        self.drop, self.norm = nn.Dropout(0.25), nn.LayerNorm(WIDTH)

    def forward(self, x, residual):
        summed = residual + self.drop(x)
        return self.norm(summed), summed - residual


def test_dropout_keeps_torchs_mask_unless_asked(log):
    model, inputs, results = Dropping(), torch.randn(2, 50, WIDTH, requires_grad=True), []
    for run in (model, compiled(model)):
        torch.manual_seed(1)
        results.append(run(*inputs)[0])
    assert_near(*results)
    assert log() == "fused 1 x (add_layer_norm)"


def test_dropout_is_fused_on_request_and_only_in_training(log):
    model = randomised(Dropping())
    x, residual = torch.rand(2, 200, WIDTH) + 1
    run = compiled(model, options={"dropout": True})
    normed, dropped = run(x.requires_grad_(), residual)
    assert log() == "fused 1 x (add_layer_norm, dropout)"
    kept = dropped != 0
    assert kept.float().mean().item() == pytest.approx(0.75, abs=0.03)
    expected = model.norm(residual + x * kept / 0.75)
    assert_near(normed, expected)
    assert_near(*(torch.autograd.grad(y.sin().sum(), x)[0] for y in (normed, expected)))
    assert_near(run.eval()(x, residual)[0], model.norm(x + residual))


def test_every_dropout_before_a_sum_is_fused_and_recomputing_keeps_its_mask(log):
    sizes = {"vocab_size": 32, "d_model": 16, "d_ff": 24, "d_kv": 8, "num_layers": 1}
    model = transformer("T5EncoderModel", **sizes)
    both = (compiled(model, options={"dropout": True, "recompute": flag}) for flag in (False, True))
    torch.testing.assert_close(*(step(run, model, TOKENS) for run in both), rtol=0, atol=0)
    assert log().count("2 x (add_rms_norm, dropout)") == 2


# ---- Quantised norms ----


def to_fp8(y):
    scale = y.abs().amax(-1, keepdim=True) / 448
    return (y / scale).clamp(-448, 448).to(FP8), scale


def to_int8(y):
    scale = (y.abs().max(dim=-1, keepdim=True).values / 127).clamp(min=torch.finfo(F32).tiny)
    return (y / scale).round().clamp(-128, 127).to(torch.int8), scale


class Quantising(nn.RMSNorm):
    def __init__(self, quantise):
        super().__init__(WIDTH)
        self.quantise = quantise

    def forward(self, x, residual=None):
        x = x if residual is None else x + residual
        return *self.quantise(super().forward(x).float()), x.sin()


def assert_same_quantised(got, expected):
    assert got[0].dtype == expected[0].dtype
    assert (got[0].float() == expected[0].float()).float().mean() > 0.99  # But for ties.
    torch.testing.assert_close(got[1:], expected[1:], rtol=1e-5, atol=0)


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("quantise", [to_fp8, to_int8])
def test_a_quantised_norm_is_one_op(quantise, count, log):
    original, patched, _ = with_patched_copy(Quantising(quantise))
    inputs = torch.randn(count, 3, 5, WIDTH)
    with torch.no_grad():
        assert runs("quantized_rms_norm", patched, *inputs) and fused_calls(patched, *inputs) == 1
        for fused in (patched, compiled(original)):
            assert_same_quantised(fused(*inputs), original(*inputs))
    assert log() == f"fused 1 x (quantized_rms_norm{', residual' * (count - 1)})"
    for fused in (patched, compiled(original)):  # The scale has a gradient, and the op has none.
        assert fused(*inputs)[1].requires_grad


def peak(y):
    return y.abs().amax(-1, keepdim=True)


@pytest.mark.parametrize(
    ("scaled", "count"),
    [(lambda y: peak(y).clamp(min=1e-4) / 448, 1), (lambda y: (peak(y) / 448).clamp_min(1e-12), 2)],
)
def test_a_floor_under_the_scale_holds_for_tiny_rows(scaled, count):
    def quantise(y):
        return (y / (scale := scaled(y))).to(FP8), scale

    original, patched, _ = with_patched_copy(Quantising(quantise))
    usual = torch.randn(count, 4, WIDTH)
    tiny = usual * torch.tensor([0, 1e-15, 1e-9, 1])[:, None]
    with torch.no_grad():
        for fused in (patched, compiled(original), compiled(patched, fullgraph=True)):
            for inputs in (usual, tiny):
                assert_same_quantised(fused(*inputs), original(*inputs))
        for fused in (patched, compiled(original)):
            assert "aten::amax" not in ops_run(lambda fused=fused: fused(*usual))


@pytest.mark.parametrize(
    ("scaled", "rounded"),
    [
        (lambda y: peak(y) / 127, lambda q: q),
        (lambda y: peak(y) / 128, torch.round),
        (lambda y: peak(y) / 127, lambda q: q.round().clamp(-100, 127)),
        (lambda y: peak(y) / 127 + 1e-9, torch.round),
        (lambda y: (peak(y) / 127).clamp(min=1), torch.round),
        (lambda y: y.abs().amax(0, keepdim=True) / 127, torch.round),
        (lambda y: peak(2 * y) / 127, torch.round),
    ],
)
def test_another_way_of_quantising_is_left_alone(scaled, rounded):
    def quantise(y):
        return rounded(y / (scale := scaled(y))).to(torch.int8), scale

    original, patched, _ = with_patched_copy(Quantising(quantise))
    x = torch.randn(8, WIDTH) * torch.logspace(-16, 0, 8)[:, None]
    with torch.no_grad():
        assert not runs("quantized_rms_norm", patched, x)
        assert_same_quantised(patched(x), original(x))
