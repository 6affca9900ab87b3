"""Under the backend, and under no other, Dynamo leaves less to Python."""

import copy

import pytest
import torch
from model_support import assert_all_near, randomised
from test_backend import DECODER, transformer
from torch import nn
from torch.utils.checkpoint import checkpoint

from probes import ops_run

pytestmark = pytest.mark.usefixtures("fresh_compiler")
needs_undoing = pytest.mark.skipif(
    torch.__version__ < "2.13", reason="an older Dynamo lets no checkpoint set an attribute"
)


def graphs_until_the_limit(backend):
    def scaled(x, case):
        return x * len(case) + torch.compiler.is_dynamo_compiling()

    compiled = torch.compile(scaled, backend=backend)
    return sum(compiled(torch.zeros(()), "." * n).item() for n in range(10))


def test_only_the_backends_default_limit_is_raised():
    assert graphs_until_the_limit("warpnorm") == 10
    torch.compiler.reset()
    assert graphs_until_the_limit("eager") == 8
    torch.compiler.reset()
    with torch._dynamo.config.patch(recompile_limit=3):
        assert graphs_until_the_limit("warpnorm") == 3


@needs_undoing
def test_transformers_checkpointed_layers_are_fused_without_patch(log):
    pytest.importorskip("kernels")  # With it, each attention layer sets an attribute.
    model = copy.deepcopy(stock := randomised(transformer("LlamaForCausalLM", **DECODER)).train())
    model.compile(backend="warpnorm")
    tokens = torch.randint(32, (2, 6))
    for each in (stock, model):
        each.gradient_checkpointing_enable()
        each(tokens, labels=tokens).loss.backward()
    assert_all_near(*([x.grad for x in each.parameters()] for each in (model, stock)))
    ops = ops_run(lambda: model(tokens, labels=tokens).loss.backward())
    assert "warpnorm::add_rms_norm" in ops and not {"aten::rsqrt", "aten::silu"} & ops


class State:
    def __init__(self):
        self.scales = None


@pytest.mark.parametrize("undoes", [pytest.param(True, marks=needs_undoing), False])
def test_a_checkpoint_is_traced_only_if_it_undoes_what_it_sets(undoes):
    state, norm = State(), nn.LayerNorm(4)

    def layer(x):
        before, state.scales = state.scales, {"x": x + 1}
        y = norm(x) * state.scales["x"]
        if undoes:
            state.scales = before
        return y

    def step(x):
        return checkpoint(layer, x, use_reentrant=False)

    x = torch.randn(2, 4, requires_grad=True)
    compiled = torch.compile(step, backend="warpnorm")
    got = compiled(x)
    assert state.scales is None if undoes else state.scales["x"].equal(x + 1)
    expected = step(x)
    assert_all_near(*([y, *torch.autograd.grad(y.sum(), x)] for y in (got, expected)))
    state.scales = None
    assert ("warpnorm::layer_norm" in ops_run(lambda: compiled(x))) == undoes
