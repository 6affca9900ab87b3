"""`explain` says what the backend does, by module name, and leaves no trace."""

import copy
import gc
import random
import weakref

import pytest
import torch
import torch.nn.functional as F
from test_backend import DECODER, transformer
from torch import nn
from torch.utils.checkpoint import checkpoint

import warpnorm

pytestmark = pytest.mark.usefixtures("fresh_compiler")


class Block(nn.Module):
    def __init__(self, between=lambda: None):
        super().__init__()
        self.first, self.second = nn.LayerNorm(8), nn.RMSNorm(8)
        self.between = between

    def forward(self, x):
        y = F.gelu(self.first(x))
        self.between()
        return self.second(x + y).tanh()


class Stack(nn.Module):
    def __init__(self, *blocks, call=lambda block, x: block(x)):
        super().__init__()
        self.blocks, self.call = nn.ModuleList(blocks), call

    def forward(self, x):
        for block in self.blocks:
            x = self.call(block, x)
        return x


def checkpointed(block, x):
    return checkpoint(block, x, use_reentrant=False)


def pause():
    torch._dynamo.graph_break()


def of_two_blocks(outcomes):
    return {f"blocks.{i}{name}": text for i in range(2) for name, text in outcomes.items()}


FUSED = of_two_blocks({"": "gelu", ".first": "layer_norm", ".second": "add_rms_norm"})
SKIPPED = of_two_blocks({"": "tanh has no fused op"})
X = torch.randn(2, 8, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("prepare", ["stock", "patched", "compiled", "checkpointed"])
def test_it_names_each_module_with_its_formula_or_reason(prepare):
    model = Stack(Block(), Block())
    if prepare == "patched":
        warpnorm.patch(model, recompute=True)
    elif prepare == "compiled":
        model.compile(backend="eager")
        model(X)
    elif prepare == "checkpointed":
        model.call = checkpointed
    report = warpnorm.explain(model, X)
    assert (report.fused, report.skipped, report.graph_breaks) == (FUSED, SKIPPED, [])
    assert "fused    2      RMSNorm    blocks.0.second  add_rms_norm" in str(report)


def test_layers_that_share_a_graph_after_a_break_are_each_named():
    model = Stack(Block(pause), Block(pause))
    for _ in range(2):
        report = warpnorm.explain(model, X.clone().requires_grad_())
        assert (report.fused, report.skipped) == (FUSED, SKIPPED)
        ((place, reason),) = report.graph_breaks
        assert place == f"{__file__}:{pause.__code__.co_firstlineno + 1} in pause"
        assert "graph_break" in reason and f"Graph break at {place}" in str(report)


def test_norms_that_dynamo_leaves_to_python_are_reported():
    model = Stack(Block(pause), call=checkpointed)
    report = warpnorm.explain(model, X)
    assert not report.fused and "is in no graph" in report.skipped["blocks.0.first"]
    warpnorm.patch(model.blocks[0].first)
    assert warpnorm.explain(model, X).fused["blocks.0.first"] == "layer_norm, by patch"


def test_a_residual_block_that_recomputes_is_explained():
    class Residual(nn.Conv2d):
        def forward(self, x):
            return F.relu(x + F.silu(super().forward(x)))

    warpnorm.patch(model := Residual(2, 2, 1), recompute=True)
    assert warpnorm.explain(model, torch.randn(2, 2, 3, 3)).fused == {"": "silu"}


@pytest.mark.parametrize("norm", [nn.GroupNorm(2, 4), nn.BatchNorm2d(4)])
def test_patching_first_loses_no_fusion_across_modules(norm):
    model, x = nn.Sequential(norm, nn.SiLU()), torch.randn(2, 4, 3, 3)
    alone = warpnorm.explain(model, x).fused
    warpnorm.patch(model)
    assert warpnorm.explain(model, x).fused == alone and alone["0"].endswith("_norm, silu")


def test_a_declined_formula_has_its_reason():
    class Leaky(nn.Module):
        def forward(self, x):
            rstd = (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
            return x * rstd, rstd

    reason = "rsqrt has an intermediate value that is also used elsewhere"
    assert warpnorm.explain(Leaky(), X).skipped == {"": reason}


def test_every_module_that_an_op_takes_in_is_named():
    report = warpnorm.explain(transformer("LlamaModel", **DECODER), torch.arange(6)[None])
    assert report.fused["layers.1.mlp"] == report.fused["layers.1.mlp.act_fn"] == "gated silu"
    assert report.fused["layers.0.input_layernorm"] == "rms_norm"
    assert report.fused["norm"] == "add_rms_norm" and not report.skipped


class Restless(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.calls = nn.BatchNorm1d(8), 0
        self.written, self.replaced = nn.Parameter(torch.ones(8)), nn.Parameter(torch.ones(8))

    @torch.compiler.disable
    def draw(self):
        return random.random()

    def forward(self, x, fails):
        self.calls += 1
        with torch.no_grad():
            self.written.mul_(2)
            self.written[:2].add_(1)
        self.replaced.data = torch.zeros(8)
        F.dropout(self.norm(x) * self.draw()).sum().backward()
        assert not fails


@pytest.mark.parametrize("fails", [False, True])
def test_the_model_its_gradients_and_the_generators_stay_as_they_were(fails):
    model = Restless()
    model.norm.weight.grad = grad = torch.ones(8)
    state, generators = (
        copy.deepcopy(model.state_dict()),
        (torch.get_rng_state(), random.getstate()),
    )
    if fails:
        with pytest.raises(AssertionError):
            warpnorm.explain(model, X, fails=True)
    else:
        assert warpnorm.explain(model, X, fails=False).fused == {"norm": "batch_norm"}
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert model.calls == 0 and model.norm.bias.grad is None
    assert model.norm.weight.grad is grad and grad.eq(1).all()
    assert torch.get_rng_state().equal(generators[0]) and random.getstate() == generators[1]


@torch._dynamo.config.patch(recompile_limit=2)
def test_the_users_graphs_and_dynamos_limit_stay_as_they_were():
    inputs = []

    def backend(module, _):
        inputs.extend(
            node.meta["example_value"] for node in module.graph.find_nodes(op="placeholder")
        )
        return module.forward

    model = Block(pause)
    model.compile(backend=backend)
    fused = warpnorm.explain(model, torch.randn(5, 8)).fused
    model(X)
    assert inputs and not any(isinstance(each, torch.SymInt) for each in inputs)
    for _ in range(2):
        assert warpnorm.explain(model, X).fused == fused
    with torch.compiler.set_stance("fail_on_recompile"):
        model(X)
    inputs.clear()
    model(X[0])  # The second graph of two.
    assert inputs
    model(X[None])  # Dynamo gives up here.
    assert warpnorm.explain(model, X).fused == fused


def test_nothing_keeps_the_model_alive():
    model = Stack(Block(pause))
    warpnorm.explain(model, X)
    weight, model = weakref.ref(model.blocks[0].first.weight), None
    gc.collect()
    assert weight() is None


def test_bad_models_are_refused():
    with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module, but got function"):
        warpnorm.explain(pause)
    with pytest.raises(ValueError, match="lazy modules: call it once first"):
        warpnorm.explain(nn.LazyLinear(2), X)
