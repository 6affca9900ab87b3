"""The backend finds its formulas in the libraries' own models."""

import pytest
import torch
from test_backend import (
    DECODER,
    LANGUAGE_MODELS,
    TOKENS,
    assert_trains_the_same,
    compiled,
    transformer,
)

import warpnorm

pytestmark = pytest.mark.usefixtures("fresh_compiler")

ONE_LAYER = DECODER | {"num_hidden_layers": 1}
LINEAR_ATTENTION = ONE_LAYER | {
    "layer_types": ["linear_attention"],
    "linear_key_head_dim": 4,
    "linear_value_head_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
LATENTS, STEPS, TEXT = (2, 4, 4, 4), torch.tensor([3, 500]), (2, 3, 8)
ATTENTION = {"num_attention_heads": 2, "attention_head_dim": 8, "in_channels": 4}


def mamba2():
    sizes = {"num_heads": 4, "head_dim": 8, "n_groups": 1, "state_size": 4, "chunk_size": 8}
    return transformer("Mamba2Model", **ONE_LAYER, **sizes), [TOKENS]


def qwen3_next():
    return transformer("Qwen3NextModel", **LINEAR_ATTENTION, mlp_only_layers=[0]), [TOKENS]


def qwen3_5():
    return transformer("Qwen3_5TextModel", **LINEAR_ATTENTION), [TOKENS]


def gpt_oss():
    sizes = {"head_dim": 8, "num_local_experts": 2, "num_experts_per_tok": 2}
    return transformer("GptOssModel", **ONE_LAYER, **sizes), [TOKENS]


def llama():
    return transformer("LlamaModel", **ONE_LAYER), [TOKENS]


def qwen3():
    return transformer("Qwen3Model", **ONE_LAYER, head_dim=8), [TOKENS]


def gpt_neox():
    return transformer("GPTNeoXModel", **ONE_LAYER | {"hidden_size": 32}), [TOKENS]


def dinov2():
    sizes = {"image_size": 4, "patch_size": 2, "drop_path_rate": 0.25}
    return transformer("Dinov2Model", **ONE_LAYER, **sizes), [torch.randn(4, 3, 4, 4)]


def convnext():
    sizes = {"num_stages": 2, "hidden_sizes": [4, 8], "depths": [1, 1]}
    return transformer("ConvNextModel", **sizes), [torch.randn(2, 3, 16, 16)]


def sam():
    sizes = {"image_size": 8, "patch_size": 2, "output_channels": 4, "mlp_dim": 8}
    model = transformer("SamVisionModel", **ONE_LAYER, **sizes, initializer_range=0.2)
    return model, [torch.randn(2, 3, 8, 8)]


def resnet():
    sizes = {"embedding_size": 4, "hidden_sizes": [8], "depths": [2]}
    return transformer("ResNetModel", **sizes), [torch.randn(2, 3, 16, 16)]


def dit():
    from diffusers import DiTTransformer2DModel

    model = DiTTransformer2DModel(**ATTENTION, num_layers=1, sample_size=4)
    return model.eval(), [torch.randn(LATENTS), STEPS, torch.tensor([1, 2])]


def sd3():
    from diffusers import SD3Transformer2DModel

    sizes = {"joint_attention_dim": 8, "caption_projection_dim": 16, "pooled_projection_dim": 8}
    model = SD3Transformer2DModel(**ATTENTION, **sizes, num_layers=2, sample_size=4)
    return model, [torch.randn(LATENTS), torch.randn(TEXT), torch.randn(2, 8), STEPS]


def flux():
    from diffusers import FluxTransformer2DModel

    sizes = {"joint_attention_dim": 8, "pooled_projection_dim": 8, "axes_dims_rope": (2, 2, 4)}
    model = FluxTransformer2DModel(**ATTENTION, **sizes, num_layers=1, num_single_layers=1)
    inputs = [torch.randn(2, 5, 4), torch.randn(TEXT), torch.randn(2, 8), STEPS / 1000]
    return model, [*inputs, torch.zeros(5, 3), torch.zeros(3, 3)]


def wan_vae():
    from diffusers.models.autoencoders.autoencoder_kl_wan import WanResidualBlock

    return WanResidualBlock(4, 8), [torch.randn(2, 4, 3, 4, 4)]


FUSIONS = {
    mamba2: "1 x (gated_rms_norm, gate first)",
    qwen3_next: "1 x (gated_rms_norm)",
    qwen3_5: "1 x (gated_rms_norm)",
    llama: "2 x (rotary)",
    qwen3: "2 x (rotary_rms_norm)",
    gpt_neox: "2 x (rotary)",
    dinov2: "2 x (add_layer_norm, scaled branch)",
    gpt_oss: "1 x (gated quick_gelu, clamped, 1 + up, interleaved)",
    convnext: "2 x (channels_first_layer_norm)",
    sam: "2 x (channels_first_layer_norm)",
    resnet: "2 x (batch_norm, residual, relu)",
    dit: "2 x (add_modulated_layer_norm, scaled branch)",
    sd3: "6 x (add_modulated_layer_norm, scaled branch)",
    flux: "2 x (rotary_rms_norm, interleaved)",
    wan_vae: "2 x (channels_first_rms_norm)",
}
NO_NORM = "scaled residual is not followed by a fused row norm"
LEFT = {
    convnext: dict.fromkeys(("encoder.stages.0.layers.0", "encoder.stages.1.layers.0"), NO_NORM),
    flux: dict.fromkeys(("transformer_blocks.0", "single_transformer_blocks.0"), NO_NORM),
}


@pytest.mark.parametrize("make", FUSIONS)
def test_a_model_gets_its_fusion_and_trains_the_same(make, log):
    model, inputs = make()
    assert_trains_the_same(model, *inputs, tolerance=1e-4)
    assert FUSIONS[make] in log()


@pytest.mark.parametrize("make", [llama, qwen3, gpt_neox, dinov2, convnext, dit, sd3, flux])
def test_all_of_a_model_is_fused_but_sums_that_no_norm_follows(make):
    model, inputs = make()
    assert warpnorm.explain(model, *inputs).skipped == LEFT.get(make, {})


@pytest.mark.parametrize("make", [dit, flux])
def test_patching_first_loses_no_fusion_across_modules(make):
    model, inputs = make()
    alone = warpnorm.explain(model, *inputs).fused
    warpnorm.patch(model)
    patched = warpnorm.explain(model, *inputs).fused
    # An adaptive norm's child, `norm`, is not called once its parent is patched.
    names = [name for name in alone if "norm" in name and not name.endswith(".norm")]
    norms = [[each[name].split(" and ")[-1] for name in names] for each in (patched, alone)]
    assert norms[0] == norms[1]


@pytest.mark.parametrize(
    ("name", "op"),
    [("BERT", "add_layer_norm"), ("GPT-2", "add_layer_norm"), ("T5", "add_rms_norm")],
)
def test_dropout_is_taken_in_on_request(name, op, log):
    compiled(LANGUAGE_MODELS[name][0]().train(), options={"dropout": True})(TOKENS)
    assert f"4 x ({op}, dropout)" in log()
