"""`patch` takes over the layers that the `kernels` package has replaced, and gives them back."""

import copy
import json
from functools import wraps
from types import MethodType

import pytest
import torch
from model_support import assert_near, randomised
from test_backend import DECODER, transformer
from transformers.integrations import hub_kernels

import warpnorm
from probes import ops_run

kernels = pytest.importorskip("kernels")
TOKENS = torch.arange(12).view(2, 6)

# Each leaves an op in the profile that the model does not have.
LAYERS = """
import torch

class layers:
    class RMSNorm(torch.nn.Module):
        def forward(self, x):
            return self.weight * x / (x.square().mean(-1, True) + self.variance_epsilon).sqrt()

    class SiLU(torch.nn.Module):
        def forward(self, x):
            return x * x.sigmoid()
"""
KERNELS_OPS = {"aten::sqrt", "aten::sigmoid"}


@pytest.fixture
def models(tmp_path, monkeypatch):
    """A stock model, and its copy on local kernels, which transformers chooses again in `train`."""
    (tmp_path / "__init__.py").write_text(LAYERS)
    record = {"name": "local", "id": f"_{tmp_path.name}", "version": 1, "license": "MIT"}
    record |= {"python-depends": [], "backend": {"type": "cpu"}}
    (tmp_path / "metadata.json").write_text(json.dumps(record))
    local = {
        name: {"cpu": kernels.LocalLayerRepository(tmp_path, layer_name=name)}
        for name in ("RMSNorm", "SiLU")
    }
    monkeypatch.setattr(hub_kernels, "register_kernel_mapping_transformers", lambda: None)
    model = copy.deepcopy(stock := randomised(transformer("LlamaForCausalLM", **DECODER)).eval())
    with kernels.use_kernel_mapping(local, inherit_mapping=False):
        model.set_use_kernels(True)
        assert ops_of(model) >= KERNELS_OPS
        yield stock, model


def ops_of(model):
    return ops_run(lambda: model(TOKENS))


def assert_fused(stock, model):
    ops = ops_of(model)
    assert {"warpnorm::rms_norm", "warpnorm::gated_activation"} <= ops and not KERNELS_OPS & ops
    assert_near(model(TOKENS).logits, stock(TOKENS).logits)


def test_patch_takes_them_over_and_unpatch_puts_them_back(models):
    stock, model = models
    before = {name: dict(vars(module)) for name, module in model.named_modules()}
    assert warpnorm.patch(model, dry_run=True) == warpnorm.patch(stock, dry_run=True)
    assert ops_of(model) >= KERNELS_OPS
    for _ in range(2):
        assert len(warpnorm.patch(model, recompute=True).fused) == 10
    assert_fused(stock, model)
    assert_fused(stock, copy.deepcopy(model))
    warpnorm.unpatch(model)
    assert {name: vars(module) for name, module in model.named_modules()} == before


def test_the_patch_outlasts_a_change_of_mode(models):
    stock, model = models
    warpnorm.patch(model)
    assert_fused(stock, model.train())
    warpnorm.unpatch(model)
    assert ops_of(model) >= KERNELS_OPS


def test_unpatch_keeps_a_later_choice_of_kernels(models):
    _, model = models
    warpnorm.patch(model)
    model.set_use_kernels(True)
    warpnorm.unpatch(model)
    assert ops_of(model) >= KERNELS_OPS and "_warpnorm" not in vars(model.model.norm)
    warpnorm.patch(model)
    model.reset_kernels()
    warpnorm.unpatch(model)
    assert not KERNELS_OPS & ops_of(model)


@pytest.mark.parametrize("decorate", [False, True])
def test_a_forward_around_a_kernel_is_left_alone(models, decorate):
    norm = models[1].model.norm
    kernel = norm.forward.__func__

    def forward(self, x):
        return 2 * kernel(self, x)

    norm.forward = own = MethodType(wraps(kernel)(forward) if decorate else forward, norm)
    assert warpnorm.patch(norm).skipped == {"": "has a forward that is already wrapped"}
    assert norm.forward is own
