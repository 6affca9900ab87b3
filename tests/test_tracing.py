"""torch.fx records every function and module, and treats a drop-in as it does torch's module."""

import copy
from functools import partial

import pytest
import torch
from torch.fx import symbolic_trace
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import warpnorm
from op_table import OP
from shipping import MODULES, module_and_input
from warpnorm import nn


@pytest.mark.parametrize("op", OP.values())
def test_a_function_is_recorded_as_its_op(op):
    call, twin = op.call(), op.call()
    traced = symbolic_trace(lambda xs: call.replace(**{k: xs[k] for k in call.tensors})())
    assert f"warpnorm.{op.function}" in traced.code
    torch.manual_seed(0)
    got = tree_leaves(traced(call.tensors))
    torch.manual_seed(0)
    assert_close((got, call.tensors), (list(twin()), twin.tensors))


@pytest.mark.parametrize("root", [False, True], ids=["child", "root"])
@pytest.mark.parametrize("name", MODULES)
def test_a_traced_module_trains_as_it_did_and_tracing_changes_nothing(name, root):
    module, x = module_and_input(name)
    eager = module if root else torch.nn.Sequential(module)
    traced = symbolic_trace(copy.deepcopy(eager))
    for _ in range(2):
        assert_close(traced(x.clone()), eager(x.clone()))
    for key, buffer in eager.named_buffers():
        if "Instance" not in name or "running" in key:  # Its counter is never used.
            assert_close(traced.get_buffer(key), buffer)


@pytest.mark.parametrize("name", [name for name in MODULES if hasattr(torch.nn, name)])
def test_a_drop_in_stays_a_module_whose_mode_can_change(name):
    module, x = module_and_input(name)
    traced = symbolic_trace(torch.nn.Sequential(copy.deepcopy(module)))
    assert [node.op for node in traced.graph.nodes] == ["placeholder", "call_module", "output"]
    assert_close(traced.eval()(x.clone()), module.eval()(x.clone()))


class Doubled(nn.BatchNorm1d):
    def forward(self, input):
        return 2 * super().forward(input)


def hooked(features):
    norm = nn.BatchNorm1d(features)
    norm.register_forward_hook(lambda module, args, output: 2 * output)
    return norm


@pytest.mark.parametrize("build", [Doubled, hooked])
def test_a_subclass_s_code_or_a_hook_runs_once(build):
    x = torch.randn(5, 4)
    assert_close(symbolic_trace(torch.nn.Sequential(build(4)))(x), build(4)(x))


def test_a_traced_stack_never_drops_a_keyword():
    traced = symbolic_trace(nn.ResidualStack([torch.nn.Identity()], 4))
    with pytest.raises(TypeError, match="mask"):
        traced(torch.randn(4), mask=None)


@pytest.mark.filterwarnings("ignore")
def test_fx_quantisation_leaves_a_drop_in_in_floating_point():
    from torch.ao.quantization import get_default_qconfig_mapping, quantize_fx

    conv = partial(torch.nn.Conv2d, 4, 4, 1)
    model = torch.nn.Sequential(
        conv(), warpnorm.nn.BatchNorm2d(4, activation="silu"), conv()
    ).eval()
    x = torch.randn(8, 4, 5, 5)
    prepared = quantize_fx.prepare_fx(copy.deepcopy(model), get_default_qconfig_mapping(), (x,))
    prepared(x)
    quantised = quantize_fx.convert_fx(prepared)
    assert quantised.get_submodule("0").weight().is_quantized
    assert_close(quantised(x), model(x), rtol=0, atol=0.05)
