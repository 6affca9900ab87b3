"""`patch` and `unpatch` take a pipeline whole."""

import copy
from types import SimpleNamespace

import pytest
import torch
from model_support import assert_near, fused_calls, randomised
from torch import nn

import warpnorm
from probes import ops_run


def latent_diffusion():
    diffusers = pytest.importorskip("diffusers")
    blocks = {"block_out_channels": [8], "norm_num_groups": 2, "layers_per_block": 1}
    transformer = diffusers.DiTTransformer2DModel(
        2, 4, out_channels=4, num_layers=1, sample_size=4, num_embeds_ada_norm=1000
    )
    vae = diffusers.AutoencoderKL(**blocks)
    parts = (randomised(part).eval() for part in (transformer, vae))
    pipeline = diffusers.DiTPipeline(*parts, diffusers.DDIMScheduler())
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def image_of(pipeline):
    generator = torch.Generator().manual_seed(0)
    return torch.from_numpy(pipeline([1], 4.0, generator, 2, output_type="np").images)


def test_a_diffusers_pipeline_is_fused_from_the_denoiser_to_the_decoder():
    pipeline = latent_diffusion()
    expected = image_of(pipeline)
    report = warpnorm.patch(pipeline, recompute=True)
    assert report.fused["vae.decoder.conv_norm_out"] == "group_norm"
    assert report.fused["transformer.norm_out"] == "layer_norm"
    assert_near(image_of(pipeline), expected, 1e-4)
    ops = ops_run(lambda: image_of(pipeline))
    assert "warpnorm::group_norm" in ops and "aten::native_group_norm" not in ops
    warpnorm.unpatch(pipeline)
    assert fused_calls(image_of, pipeline) == 0 and image_of(pipeline).equal(expected)


def test_the_backend_reaches_a_vaes_decode_through_its_decoder(fresh_compiler):
    pipeline = latent_diffusion()
    expected = image_of(pipeline)
    warpnorm.patch(pipeline)
    pipeline.vae.decoder.compile(backend="warpnorm")
    assert_near(image_of(pipeline), expected, 1e-4)
    with torch.no_grad():
        ops = ops_run(lambda: pipeline.vae.decode(torch.randn(1, 4, 4, 4)))
    assert "warpnorm::group_norm" in ops and not {"warpnorm::activation", "aten::silu"} & ops


def test_any_object_that_holds_models_will_do():
    norm, x = nn.LayerNorm(8), torch.randn(2, 8)
    held = SimpleNamespace(type=norm, others=nn.ModuleList([copy.deepcopy(norm)]), steps=3)
    before = dict(vars(held))
    assert warpnorm.patch(held, exclude="others.*", recompute=True).fused == {"type": "layer_norm"}
    assert vars(held) == before
    assert (fused_calls(norm, x), fused_calls(held.others[0], x)) == (1, 0)
    assert norm._warpnorm.recomputes


@pytest.mark.parametrize("function", [warpnorm.patch, warpnorm.unpatch])
@pytest.mark.parametrize("given", ["gpt2", [nn.LayerNorm(8)], SimpleNamespace(steps=3)])
def test_what_holds_no_model_is_refused(function, given):
    with pytest.raises(TypeError, match=f"Module, but got {type(given).__name__}, which has none"):
        function(given)
