"""Code that `patch` cannot follow runs as written, and a child may do anything."""

import copy

import pytest
import torch
from model_support import (
    assert_all_near,
    assert_near,
    cuda_autocast,
    fused_calls,
    with_patched_copy,
)
from test_patch_recognition import WIDTH, leaf, llama, mlp, rms
from test_patterns import Adaptive
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.nemotron.modeling_nemotron import NemotronLayerNorm1P

import warpnorm
from probes import ops_run


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def assert_alike(module, *inputs):
    """Results with their types, and what became of the inputs. Returns the report."""
    original, patched, report = with_patched_copy(module)
    copies = [[each.clone() for each in inputs] for _ in range(2)]
    expected, got = original(*copies[0]), patched(*copies[1])
    torch.testing.assert_close((got, copies[1]), (expected, copies[0]))
    if isinstance(expected, tuple):
        assert [*map(type, got)] == [*map(type, expected)]
    return report


# ---- Values ----


def through_a_list(m, x):
    skips = []
    return m.up(F.silu(m.down(x, skips)), skips)


def through_a_dict(m, x):
    losses = {}
    return m.up(F.silu(m.down(x, losses)), losses)


def through_its_own_list(m, x):
    return m.up(F.silu(m.down(x, m.kept)), m.kept)


@pytest.mark.parametrize("formula", [through_a_list, through_a_dict, through_its_own_list])
def test_a_container_that_a_child_fills_is_the_one_that_the_next_gets(formula):
    def fill(x, container):
        container.append(1) if isinstance(container, list) else container.update(loss=1)
        return x

    module = leaf(formula, down=Calling(fill), up=Calling(lambda x, c: x + len(c)), kept=[])
    module.activation = F.silu  # Which has the report look at it.
    assert assert_alike(module, torch.randn(2, WIDTH)).skipped[""].startswith("hands on a")


def centred_on_a_copy(m, x):
    h = x.float()
    if h is x:
        h = h.clone()
    h -= h.mean(-1, keepdim=True)
    return rms(h)


@pytest.mark.parametrize(
    ("formula", "reason"),
    [
        (centred_on_a_copy, "asks whether a tensor is a tensor"),
        (lambda m, x: F.gelu(x.flip(1) if x.size(1) in {1, 3} else x), "applies contains"),
        (lambda m, x: F.gelu(x.flip(1) if x.size(1) in (1, 3) else x), "applies contains"),
        (lambda m, x: F.gelu(x.flip(1) if (x.size(1), 0) == (3, 0) else x), "applies eq"),
        (lambda m, x: F.gelu(x.flip(1) if type(x.shape) is torch.Size else x), "calls type"),
        (lambda m, x: F.gelu(x.flip(1) if str(x.size(1)) == "3" else x), "calls str"),
        (lambda m, x: F.gelu(x.flip(1) if x.stride(0) < 200 else x), "stride"),
        (lambda m, x: (F.gelu(x), x.shape), "hands on a shape"),
        (lambda m, x: (F.gelu(x), x.shape[1:]), "hands on a shape"),
        (lambda m, x: (F.gelu(x), m.gain.shape), "hands on a shape"),
        (lambda m, x: F.gelu(x).unsqueeze_(0), "reshapes a tensor in place"),
    ],
)
def test_what_a_graph_cannot_say_runs_as_written_with_a_reason(formula, reason):
    module = leaf(formula)
    module.activation = F.gelu  # Which has the report look at it.
    assert reason in assert_alike(module, torch.randn(2, 3, WIDTH)).skipped[""]


def test_results_keep_their_types_when_fused():
    module = leaf(lambda m, x: (F.gelu(x), x.max(-1), x.size(0), None, (x.chunk(2),)))
    assert assert_alike(module, torch.randn(2, WIDTH)).fused


def test_a_quantised_tensor_gets_the_original():
    x = torch.quantize_per_tensor(torch.randn(4, 8), 0.1, 128, torch.quint8)
    original, patched, _ = with_patched_copy(nn.GELU())
    assert torch.equal(patched(x).dequantize(), original(x).dequantize())


@pytest.mark.parametrize(
    ("formula", "shape"),
    [
        (lambda m, x: F.silu((halves := x.chunk(2, -1))[0]) * halves[1], (4, 3)),
        (lambda m, x: F.silu(x[..., ::2]) * x[..., 1::2], (4, 3)),
        (lambda m, x: torch.group_norm(x, 2).relu(), (1, 2)),
        (lambda m, x: F.silu(x) * x.sin(), (0, 4)),
        (lambda m, x: rms(x) * m.gain, (0, WIDTH)),
        (lambda m, x: F.group_norm(x, 2), (0, 4, 3)),
    ],
)
def test_sizes_that_only_torch_takes_still_work(formula, shape):
    assert assert_alike(leaf(formula), torch.randn(shape)).fused


# ---- Children ----


def test_a_child_may_return_none():
    def optional(m, x):
        return F.silu(x) if (extra := m.child(x)) is None else F.silu(x) + extra

    assert_alike(leaf(optional, child=Calling(lambda x: None)), torch.randn(2, WIDTH))
    weighted = leaf(
        lambda m, x: F.layer_norm(x, [WIDTH], m.child(x)), child=Calling(lambda x: None)
    )
    assert_alike(weighted, torch.randn(2, WIDTH))


def test_a_gate_is_read_before_the_next_child_overwrites_it():
    aliasing = mlp(llama, a=nn.Identity(), b=nn.ReLU(inplace=True), out=nn.Identity())
    assert assert_alike(aliasing, torch.randn(4, 8)).fused[""] == "gated silu"

    buffer = torch.empty(4, 8)
    a, b = Calling(lambda x: buffer.copy_(x)), Calling(lambda x: buffer.copy_(3 * x))
    assert assert_alike(mlp(llama, a=a, b=b, out=nn.Identity()), torch.randn(4, 8)).fused[""]


def test_a_gate_between_linear_layers_is_not_copied():
    _, patched, _ = with_patched_copy(mlp(llama))
    patched(x := torch.randn(4, 8))
    ops = ops_run(lambda: patched(x))
    assert "warpnorm::gated_activation" in ops and "aten::clone" not in ops


def test_a_write_to_the_input_may_reach_what_a_child_returned():
    def formula(m, x):
        gate = F.silu(m.child(x))
        return gate * x.mul_(2).sin()

    assert_alike(leaf(formula, child=nn.Identity()), torch.randn(2, WIDTH))


@pytest.mark.parametrize(
    ("module", "shapes"),
    [(mlp(llama), [(4, 8)]), (Adaptive(nn.LayerNorm(WIDTH), 2 * WIDTH), [(2, 5, WIDTH), (2, 6)])],
)
def test_hooks_fire_in_their_order(module, shapes):
    original, patched, report = with_patched_copy(module)
    inputs, fired = [torch.randn(shape) for shape in shapes], []
    for each in (original, patched):
        for name, child in each.named_children():
            child.register_forward_hook(lambda *_, name=name: fired.append(name))
        each(*inputs)
    assert report.fused[""] and fired[: len(fired) // 2] == fired[len(fired) // 2 :]


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_childs_hook_gathers_its_weight_before_that_is_read(checkpointed):
    original, patched, report = with_patched_copy(Adaptive(nn.LayerNorm(WIDTH), 2 * WIDTH))
    weight, inputs = patched.norm.weight.data, (torch.randn(2, 5, WIDTH), torch.randn(2, 6))

    def gather(*_):
        if not weight.untyped_storage().size():
            weight.untyped_storage().resize_(4 * WIDTH)
            weight.copy_(original.norm.weight.data)

    def release(*_):
        weight.untyped_storage().resize_(0)

    release()
    patched.norm.register_forward_pre_hook(gather)
    patched.norm.register_forward_hook(release)
    got = checkpoint(patched, *inputs, use_reentrant=False) if checkpointed else patched(*inputs)
    assert report.fused[""] == "modulated_layer_norm"
    assert_near(got, original(*inputs))


@pytest.mark.parametrize("hooked_in", ["forward", "backward"])
def test_a_hook_in_one_pass_of_checkpointing_changes_no_gradient_where_a_guess_fails(hooked_in):
    original, patched, _ = with_patched_copy(mlp(llama, b=nn.Linear(8, 1)))
    x, hook = torch.randn(4, 8), lambda: patched.act.register_forward_hook(lambda *_: None)
    handle = hook() if hooked_in == "forward" else None
    output = checkpoint(patched, x, use_reentrant=False)
    handle.remove() if handle else hook()
    (output + original(x)).sin().sum().backward()
    assert_all_near(*([each.a.weight.grad, each.b.weight.grad] for each in (patched, original)))


def test_a_tensor_that_a_child_replaces_is_read_afterwards():
    module = leaf(
        lambda m, x: F.silu(m.child(x)) + m.seen, child=nn.Identity(), seen=torch.zeros(3)
    )
    assert warpnorm.patch(module).fused
    module.child.register_forward_hook(lambda *_: setattr(module, "seen", torch.ones(3)))
    assert torch.equal(module(torch.zeros(2, 3)), torch.ones(2, 3))


def offset_after_a_child(m, x):
    return F.silu(m.child(x)) + m.offset


@pytest.mark.parametrize("by", ["its code", "a hook"])
@pytest.mark.parametrize("rows", [1, 2])
def test_a_setting_that_a_child_changes_is_read_afterwards(by, rows):
    module, x = leaf(offset_after_a_child, child=nn.Identity(), offset=0.0), torch.zeros(rows, 3)
    assert warpnorm.patch(module).fused
    if by == "a hook":
        module.child.register_forward_hook(lambda *_: setattr(module, "offset", 1.0))
    else:
        module.child = Calling(lambda x: setattr(module, "offset", 1.0) or x)
    assert torch.equal(module(x), x + 1)


def test_a_setting_that_a_hook_changes_in_a_checkpoint_is_never_used_stale():
    module = leaf(offset_after_a_child, child=nn.Identity(), offset=0.0)
    warpnorm.patch(module)
    module.child.register_forward_hook(lambda *_: setattr(module, "offset", 1.0))
    with pytest.raises(RuntimeError, match=r"changed self\.offset during a checkpointed call"):
        checkpoint(module, torch.zeros(2, 3), use_reentrant=False)


@pytest.mark.parametrize("hooked", [False, True])
def test_the_checks_around_children_compile_whole(hooked):
    def formula(m, x):
        return llama(m, x) + m.offset

    for module in (mlp(llama, b=nn.Sequential(nn.Linear(8, 12))), mlp(formula, offset=1)):
        original, patched, report = with_patched_copy(module)
        for each in (original, patched) if hooked else ():
            each.act.register_forward_hook(lambda *call: call[2] + 1)
        torch.compiler.reset()
        whole = torch.compile(patched, backend="eager", fullgraph=True, dynamic=True)
        assert report.fused[""] == "gated silu"
        assert_near(whole(x := torch.randn(4, 8)), original(x))


# ---- States that pass ----


@pytest.mark.parametrize("make", [nn.LayerNorm, LlamaRMSNorm])
def test_a_norm_that_is_patched_while_its_weight_is_empty_is_fused_once_it_is_gathered(make):
    original, x = make(WIDTH), torch.randn(2, WIDTH)
    sharded = copy.deepcopy(original)
    for parameter in sharded.parameters():
        parameter.data = torch.empty(0)
    assert warpnorm.patch(sharded).fused
    for parameter, whole in zip(sharded.parameters(), original.parameters(), strict=True):
        parameter.data = whole.data
    assert fused_calls(sharded, x) == 1
    assert_near(sharded(x), original(x))


def test_a_restless_instance_costs_the_others_nothing_and_is_fused_again_when_it_settles():
    restless, other, x = nn.LayerNorm(9), nn.LayerNorm(9, eps=0.25), torch.randn(2, 9)
    warpnorm.patch(nn.ModuleList([restless, other]))
    for step in range(2100):
        restless.eps = 1 + step / 1000
        output = restless(x)
    assert_near(output, F.layer_norm(x, [9], eps=restless.eps))
    assert fused_calls(other, x) == 1
    assert [fused_calls(restless, x) for _ in range(64)][-1] == 1


@pytest.mark.parametrize(
    "first_call",
    [
        lambda norm, x: torch.func.grad(lambda x: norm(x).sum())(x),
        lambda norm, x: torch.inference_mode()(torch.enable_grad()(norm))(x),
    ],
)
def test_where_the_first_call_was_made_decides_nothing(first_call):
    norm, x = leaf(lambda m, x: rms(x)), torch.randn(2, WIDTH)
    warpnorm.patch(norm)
    first_call(norm, x)
    assert fused_calls(norm, x) == 1


def test_a_norm_that_casts_its_own_arguments_is_fused_under_cuda_autocast():
    with FakeTensorMode(), torch.no_grad():
        norm, x = NemotronLayerNorm1P(8, device="cuda"), torch.empty(2, 3, 8, device="cuda")
        with cuda_autocast():
            dtype = norm(x).dtype
            warpnorm.patch(norm)
            assert fused_calls(norm, x) == 1
            assert norm(x).dtype == dtype


@pytest.mark.parametrize(
    "make",
    [
        nn.SiLU,
        lambda: nn.LayerNorm(8),
        lambda: nn.GroupNorm(2, 8),
        lambda: nn.BatchNorm1d(8).eval(),
        lambda: mlp(llama),
    ],
)
def test_one_token_gets_torchs_op_where_that_is_quicker(make):
    original, patched, _ = with_patched_copy(make())
    x = torch.randn(2, 8)
    assert [fused_calls(patched, each) for each in (x[:1], x, x[:1])] == [0, 1, 0]
    assert torch.equal(patched(x[:1]), original(x[:1]))
