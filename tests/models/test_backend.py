"""`torch.compile(model, backend="warpnorm")` fuses whole models, and changes nothing else."""

import copy
import subprocess

import pytest
import torch
import transformers
from model_support import assert_all_near, assert_near, randomised
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import warpnorm
from probes import ops_run, tensors_saved

pytestmark = pytest.mark.usefixtures("fresh_compiler")

TOKENS = torch.arange(14).view(2, 7)
DECODER = {
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "use_cache": False,
}


def compiled(model, **options):
    return torch.compile(model, backend="warpnorm", **options)


def step(run, model, *args, **kwargs):
    """The first output, and every gradient."""
    torch.manual_seed(1)
    output = run(*args, **kwargs)
    output = output if isinstance(output, torch.Tensor) else output[0]
    cotangent = torch.randn(output.shape).to(output)
    grads = torch.autograd.grad(output, list(model.parameters()), cotangent, allow_unused=True)
    return output, [grad for grad in grads if grad is not None]


def assert_trains_the_same(model, *args, tolerance=2e-5, settings=None, **kwargs):
    twin = copy.deepcopy(randomised(model))
    expected = step(model, model, *args, **kwargs)
    got = step(compiled(twin, **settings or {}), twin, *args, **kwargs)
    assert got[0].stride() == expected[0].stride()
    assert_near(got[0], expected[0], tolerance)
    assert_all_near(got[1], expected[1], tolerance)
    torch.testing.assert_close(list(twin.buffers()), list(model.buffers()))
    assert all("forward" not in vars(module) for module in twin.modules())


class Apply(nn.Module):
    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x):
        return self.function(x, *self.parts)


def transformer(name, **config):
    cls = getattr(transformers, name)
    return cls(cls.config_class(**config))


LANGUAGE_MODELS = {
    "Llama": (
        lambda: transformer("LlamaModel", **DECODER),
        ["1 x (rms_norm)", "4 x (add_rms_norm)", "2 x (gated silu)"],
    ),
    "Gemma 3": (
        lambda: transformer("Gemma3TextModel", **DECODER, head_dim=8),
        [
            "4 x (add_rms_norm, 1 + weight)",
            "4 x (rotary_rms_norm, 1 + weight)",
            "2 x (gated gelu_tanh)",
        ],
    ),
    "Phi-3": (
        lambda: transformer("Phi3Model", **DECODER, pad_token_id=0),
        ["2 x (gated silu, packed)"],
    ),
    "Mixtral": (
        lambda: transformer("MixtralModel", **DECODER, num_local_experts=3),
        ["x (gated silu, packed)"],
    ),
    "GPT-2": (
        lambda: transformer("GPT2Model", vocab_size=32, n_embd=16, n_layer=2, n_head=2),
        ["4 x (add_layer_norm)", "2 x (gelu_tanh)"],
    ),
    "BERT": (
        lambda: transformer("BertModel", **DECODER),
        ["4 x (add_layer_norm)", "2 x (gelu)"],
    ),
    "T5": (
        lambda: transformer(
            "T5EncoderModel",
            **{"vocab_size": 32, "d_model": 16, "d_ff": 24, "d_kv": 8, "num_layers": 2},
            feed_forward_proj="gated-gelu",
        ),
        ["4 x (add_rms_norm)", "2 x (gated gelu_tanh)"],
    ),
}


@pytest.mark.parametrize("name", LANGUAGE_MODELS)
def test_language_models_are_fused_across_layers(name, log):
    make, fusions = LANGUAGE_MODELS[name]
    assert_trains_the_same(make(), TOKENS)
    assert [fusion for fusion in fusions if fusion not in log()] == [], log()


def test_a_diffusion_model_is_fused(log):
    import diffusers

    unet = diffusers.UNet2DConditionModel(
        block_out_channels=(8,),
        down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",),
        layers_per_block=1,
        norm_num_groups=2,
        cross_attention_dim=8,
    )
    inputs = torch.randn(2, 4, 6, 6), torch.tensor([3, 500]), torch.randn(2, 3, 8)
    assert_trains_the_same(unet, *inputs, tolerance=1e-4)
    assert "11 x (group_norm, silu)" in log()
    assert "1 x (gated gelu, packed)" in log()


TIMMS_MODELS = {
    "efficientnet_b0": ["33 x (batch_norm, silu)"],
    "resnet18": ["9 x (batch_norm, relu)"],
    "convnext_atto": ["17 x (channels_first_layer_norm)"],
    "mobilenetv2_035": ["35 x (batch_norm, relu6)"],
    "mobilenetv3_small_050": ["18 x (batch_norm, hardswish)", "5 x (batch_norm, relu)"],
}


@pytest.mark.parametrize("name", TIMMS_MODELS)
def test_timms_models_are_fused(name, log):
    timm = pytest.importorskip("timm")
    model = timm.create_model(name, num_classes=3).double().to(memory_format=torch.channels_last)
    x = torch.randn(4, 3, 64, 64).double().contiguous(memory_format=torch.channels_last)
    assert_trains_the_same(model, x, tolerance=1e-9)
    assert [fusion for fusion in TIMMS_MODELS[name] if fusion not in log()] == [], log()


def wide_batch_norm():
    """Its results pass the kinks at 3 and 6."""
    norm = nn.BatchNorm2d(4)
    nn.init.constant_(norm.weight, 6)
    return norm


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    ("layers", "fusion"),
    [
        (lambda: [nn.BatchNorm2d(4), nn.ReLU(inplace=True)], "batch_norm, relu"),
        (lambda: [nn.GroupNorm(2, 4), nn.SiLU(inplace=True)], "group_norm, silu"),
        (lambda: [wide_batch_norm(), nn.ReLU6(inplace=True)], "batch_norm, relu6"),
        (lambda: [wide_batch_norm(), nn.Hardswish(inplace=True)], "batch_norm, hardswish"),
        (
            lambda: [nn.InstanceNorm2d(4, track_running_stats=True), nn.GELU()],
            "instance_norm, gelu",
        ),
        (lambda: [warpnorm.nn.GroupNorm(2, 4), warpnorm.nn.SiLU()], "group_norm, silu"),
    ],
)
def test_a_channel_norm_takes_its_activation(layers, fusion, training, memory_format, log):
    model = nn.Sequential(nn.Conv2d(3, 4, 1, bias=False), *layers()).train(training)
    assert_trains_the_same(model, torch.randn(3, 3, 5, 6).contiguous(memory_format=memory_format))
    assert f"fused 1 x ({fusion})" in log()


def test_frozen_batch_norm_is_fused(log):
    from transformers.models.detr.modeling_detr import DetrFrozenBatchNorm2d

    norm = DetrFrozenBatchNorm2d(4)
    for buffer in norm.buffers():
        buffer.uniform_(0.5, 1.5)
    model = nn.Sequential(nn.Conv2d(3, 4, 1), norm, nn.ReLU(inplace=True))
    assert_trains_the_same(model, torch.randn(3, 3, 5, 6))
    assert "fused 1 x (frozen batch_norm, relu)" in log()


def test_a_patched_model_gains_the_fusions_across_modules(log):
    model = transformer("LlamaModel", **DECODER)
    warpnorm.patch(twin := copy.deepcopy(randomised(model)))
    assert_near(compiled(twin)(TOKENS)[0], model(TOKENS)[0])
    assert "4 x (add_rms_norm)" in log()


def test_one_graph_serves_every_size(log):
    model = randomised(transformer("LlamaModel", **DECODER))
    run = compiled(model, dynamic=True)
    for shape in [(2, 7), (3, 5), (4, 9)]:
        tokens = torch.randint(32, shape)
        assert_near(run(tokens)[0], model(tokens)[0])
    assert log().count("fused") == 1
    assert "4 x (add_rms_norm)" in log()

    model.norm.variance_epsilon = 0.5
    assert_near(run(tokens)[0], model(tokens)[0])


def test_each_side_of_a_graph_break_is_fused(log):
    def function(x, first, second):
        x = F.silu(first(x))
        torch._dynamo.graph_break()
        return second(x + x.sin())

    assert_trains_the_same(Apply(function, nn.LayerNorm(8), nn.RMSNorm(8)), torch.randn(3, 8))
    assert "(silu)" in log() and "(add_rms_norm)" in log()


def test_autocast_keeps_its_types_and_its_regions(log):
    def function(x, linear, norm):
        hidden = norm(x + linear(x))
        with torch.autocast("cpu", enabled=False):
            exact = F.gelu(linear(hidden))
        return exact + F.silu(linear(hidden)) * linear(x)

    with torch.autocast("cpu"):
        model = Apply(function, nn.Linear(8, 8), nn.LayerNorm(8))
        assert_trains_the_same(model, torch.randn(3, 8), tolerance=2**-6)
    assert all(f"({name})" in log() for name in ("add_layer_norm", "gelu", "gated silu"))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_redraws_no_dropout_and_keeps_only_its_input(reentrant, log):
    block = nn.Sequential(nn.LayerNorm(8), nn.Dropout(0.5), nn.Linear(8, 8), nn.GELU())
    model = Apply(lambda x, block: checkpoint(block, x, use_reentrant=reentrant), block)
    x, grads = torch.randn(5, 8, requires_grad=True), []
    for run in (model, compiled(model)):
        torch.manual_seed(1)
        run(x).sum().backward()
        grads.append(x.grad)
        x.grad = None
    assert_near(*grads)
    assert "1 x (layer_norm), 1 x (gelu)" in log()
    assert [t.shape for t in tensors_saved(lambda: run(x)) if t.shape == x.shape] == [x.shape]


def test_a_value_that_backward_needs_is_not_left_to_be_overwritten(log):
    def function(x, linear):
        hidden = linear(x)
        wide = hidden.float()
        hidden += (wide * wide.square().mean(-1, keepdim=True).rsqrt()).bfloat16()
        return hidden

    model = Apply(function, nn.Linear(8, 8)).bfloat16()
    assert_trains_the_same(model, torch.randn(3, 8).bfloat16(), tolerance=2**-5)


def test_a_returned_sum_has_its_whole_gradient():
    def function(x):
        return F.layer_norm(summed := x + x.sin(), [8]), summed

    x = torch.randn(3, 8, requires_grad=True)
    results = (run(x) for run in (compiled(function), function))
    assert_near(*(torch.autograd.grad(y.sin().sum(), summed)[0] for y, summed in results))


def test_a_sum_in_place_keeps_its_type_when_recomputing():
    def function(x, conv, norm):
        hidden = norm(conv(x))
        hidden += x
        return hidden.relu()

    model = Apply(function, nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4))
    with torch.autocast("cpu"):
        output = compiled(model, options={"recompute": True})(torch.randn(2, 4, 3, 3))
    assert output.dtype == torch.bfloat16


def test_inference_runs_no_stock_norm_and_no_compiler(monkeypatch):
    model = transformer("LlamaModel", **DECODER).eval()
    monkeypatch.delattr(subprocess, "Popen")
    with torch.inference_mode():
        run = compiled(model)
        assert_near(run(TOKENS)[0], model(TOKENS)[0])
        ops = ops_run(lambda: run(TOKENS))
    assert {"warpnorm::add_rms_norm", "warpnorm::gated_activation"} <= ops
    assert not {"aten::rsqrt", "aten::silu"} & ops


@pytest.mark.parametrize("recompute", [False, True])
def test_inductor_takes_the_rest(recompute, monkeypatch):
    monkeypatch.setattr("warpnorm._fusing.inductor._FEWEST_ELEMENTS", 0)

    def function(x, linear, norm, conv, batch_norm):
        hidden = norm(x + linear(x)).sin()
        return batch_norm(conv(F.silu(hidden) * x)).relu()

    parts = nn.Linear(8, 8), nn.LayerNorm(8), nn.Conv1d(3, 3, 1, bias=False), nn.BatchNorm1d(3)
    model, x = Apply(function, *parts), torch.randn(4, 3, 8)
    settings = {"options": {"inductor": True, "recompute": recompute}}
    assert_trains_the_same(model, x, settings=settings)
    ops = ops_run(lambda: compiled(model, **settings)(x))
    assert "warpnorm::_fused" in ops
    assert "aten::sin" not in ops


def repeated(x):
    return x[:, :, None].expand(-1, -1, 3, -1, -1).reshape(2, 6, 5, 8)


def overwritten(x):
    copy = repeated(x)
    x.zero_()
    return copy


@pytest.mark.parametrize(
    ("repeat", "is_shared"),
    [
        (repeated, True),
        (lambda x: x.unsqueeze(2).expand(2, 2, 3, 5, 8).flatten(1, 2), True),
        (lambda x: x[:, None].expand(-1, 3, -1, -1, -1).reshape(2, 6, 5, 8), False),
        (lambda x: x[:, [[1], [0]]].expand(-1, -1, 3, -1, -1).reshape(2, 6, 5, 8), False),
        (overwritten, False),
    ],
    ids=["indexed", "unsqueezed", "tiled", "gathered", "overwritten"],
)
@torch.no_grad()
def test_attention_reads_shared_heads_in_place(repeat, is_shared):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, repeat(k + 1), repeat(v + 1), q[0, 0, :, :5])

    run, operands = compiled(attend), [torch.randn(2, heads, 5, 8) for heads in (6, 2, 2)]
    got, expected = run(*operands), attend(*operands)
    assert_near(got, expected)
    assert got.stride() == expected.stride()
    assert ("aten::clone" not in ops_run(lambda: run(*operands))) == is_shared


def test_the_log_says_what_was_left_and_why(log):
    def function(x):
        scale = x.square().mean(-1, keepdim=True).rsqrt()
        return F.mish(x * scale), scale

    compiled(function)(torch.randn(3, 8))
    assert log().splitlines() == [
        "fused nothing",
        "left 1 x rsqrt: it has an intermediate value that is also used elsewhere",
        "left 1 x mish: it has no fused op",
    ]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"options": {"inducter": True}},
            r"unknown option 'inducter'.*\['inductor', 'recompute', 'dropout'\]",
        ),
        ({"options": {"recompute": "no"}}, "'recompute' must be True or False, but is 'no'"),
        ({"mode": "fastest"}, "Unrecognized mode=fastest"),
        ({"options": {"freezing": "yes"}}, "Unexpected type of attr freezing"),
        ({"options": {"inductor": False, "freezing": True}}, "'freezing' is Inductor's"),
    ],
)
def test_a_bad_option_is_an_error_that_names_it(settings, message):
    with pytest.raises(Exception, match=message):
        compiled(nn.LayerNorm(8), **settings)(torch.randn(2, 8))
