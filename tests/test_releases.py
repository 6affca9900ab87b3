"""Programs written against a release keep working, and what it stored still opens.

released.py wrote the files. test_benchmark.py loads the benchmark's.
"""

import json
from functools import partial

import pytest
import torch
from torch.testing import assert_close

import parity
import probes
import released
from op_table import OP


def stored(pattern):
    paths = sorted(released.DATA.glob(pattern))
    assert paths
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.name)


def fused_ops(function):
    return {name for name in probes.ops_run(function) if name.startswith("warpnorm::_")}


# Each was removed on purpose, and the changelog gives the upgrade step.
REMOVED = {"warpnorm.fold_norm"}


@stored("interface-*.json")
def test_every_call_of_a_released_function_or_class_still_binds(path):
    now = released.interface()["functions"]
    for name, before in json.loads(path.read_text())["functions"].items():
        if name in REMOVED:
            assert name not in now
            continue
        positional = [p for p in before if p[1] == "POSITIONAL_OR_KEYWORD"]
        assert now[name][: len(positional)] == positional, name
        assert all(p in now[name] for p in before), name
        added = [p for p in now[name] if p not in before]
        assert all(default or kind.startswith("VAR_") for _, kind, default in added), name


def described(arguments):
    return [
        (a.name, str(a.real_type), a.default_value, a.kwarg_only, a.is_write) for a in arguments
    ]


@stored("interface-*.json")
def test_every_call_of_a_released_op_still_binds(path):
    for text in json.loads(path.read_text())["schemas"]:
        before = torch._C.parse_schema(text)
        now = torch._C._get_schema(before.name, before.overload_name)
        count = len(before.arguments)
        assert described(now.arguments[:count]) == described(before.arguments), text
        assert all(argument.has_default_value() for argument in now.arguments[count:]), text
        assert len(now.returns) == len(before.returns), text
        assert "::_" in before.name or described(now.returns) == described(before.returns), text


@stored("modules-*.pt")
def test_pickled_modules_give_the_same_results(path):
    for module, x, output in torch.load(path, weights_only=False):
        assert_close(module(x), output)


@stored("state-*.pt")
def test_a_state_dict_loads_into_new_modules(path):
    state, x, output = torch.load(path)
    model, _ = released.own_modules()
    model.load_state_dict(state)
    assert_close(model(x), output)


@stored("states-*.pt")
def test_the_state_dict_of_each_module_loads_into_a_new_one(path):
    states = torch.load(path)
    modules = {type(module).__name__: module for module, _ in released.every_module()}
    for name, (state, x, output) in states.items():
        modules[name].load_state_dict(state)
        assert_close(modules[name](x), output)


@stored("patched-*.pt")
def test_a_pickled_patched_model_gives_the_same_results_and_is_still_fused(path):
    for model, x, output in torch.load(path, weights_only=False):
        assert_close(model(x), output)
        large = x.repeat(64, 1, 1, 1)  # On a few values, the original may be the quicker.
        for layer in model:
            assert fused_ops(partial(layer, large)), layer


@stored("graphs-*.pt")
def test_pickled_fx_graphs_give_the_same_results_and_leave_the_same_statistics(path):
    for graph, x, results in torch.load(path, weights_only=False):
        assert_close(released.seeded(graph, x), results)


loads_programs = pytest.mark.skipif(
    torch.__version__ < "2.13", reason="torch cannot load a later one's programs"
)


@loads_programs
@stored("steps-*.pt2")
def test_an_exported_program_of_every_step_gives_the_same_results(path):
    inputs, results = torch.load(path.with_name(f"steps-{path.stem.rpartition('-')[2]}.pt"))
    assert_close(released.seeded(torch.export.load(path).module(), inputs), results)


@loads_programs
@stored("[pd]*.pt2")
def test_an_exported_program_gives_the_same_results_on_the_fused_ops(path):
    _, x, output = torch.load(path.with_name(f"state-{path.stem.partition('-')[2]}.pt"))
    module = torch.export.load(path).module()
    assert_close(module(x), output)
    assert "warpnorm::_fused" in fused_ops(lambda: module(x))


def test_the_released_backward_op_gives_the_gradients():
    call = OP["modulated_layer_norm"].call()
    (grad,) = parity.random_grads(call)
    names = ("input", "weight", "bias", "scale", "shift")
    operands = ["modulated", *(call[name] for name in names)]
    settings = ["centered", 1, "identity", 1e-5, [0] * 4, torch.float32]
    *_, stats = torch.ops.warpnorm._fused(*operands, None, *settings, True)
    got = torch.ops.warpnorm._fused_backward(*operands, grad, None, stats, *settings, [True] * 5)
    want = parity.run(call, [grad])
    assert_close(got, [want[f"grad_{name}"] for name in names])
