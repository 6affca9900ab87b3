"""The modules are drop-ins for torch's, and can be copied and stored."""

import copy
import inspect
import io
import pickle
from functools import partial

import pytest
import torch
from torch.nn.utils import parametrizations, parametrize
from torch.testing import assert_close

import plain
import probes
import warpnorm
from op_table import FUSED_KINDS, KINDS
from warpnorm import nn

TRACKED = {"affine": True, "track_running_stats": True}
# The name that a class has in both libraries, its arguments, and an input shape.
DROP_INS = [
    ("LayerNorm", (7,), {}, (3, 5, 7)),
    ("LayerNorm", ((5, 7), 0.1), {"bias": False}, (3, 5, 7)),
    ("LayerNorm", (torch.Size([7]),), {"elementwise_affine": False}, (7,)),
    ("RMSNorm", (7,), {}, (3, 5, 7)),
    ("RMSNorm", ([5, 7], 0.1, False), {}, (3, 5, 7)),
    ("GELU", (), {}, (3, 7)),
    ("GELU", ("tanh",), {}, (3, 7)),
    ("SiLU", (), {}, (3, 7)),
    ("GroupNorm", (2, 6), {}, (3, 6, 5, 7)),
    ("GroupNorm", (3, 6, 0.1, False), {}, (3, 6, 5)),
    ("InstanceNorm1d", (6,), {}, (3, 6, 5)),
    ("InstanceNorm1d", (6,), TRACKED, (6, 5)),
    ("InstanceNorm2d", (6, 0.1, 0.3), TRACKED, (3, 6, 5, 7)),
    ("InstanceNorm2d", (6,), TRACKED | {"momentum": None}, (6, 5, 7)),
    ("InstanceNorm3d", (6,), TRACKED, (3, 6, 2, 5, 7)),
    ("BatchNorm1d", (6,), {}, (9, 6)),
    ("BatchNorm1d", (6,), {"momentum": None}, (3, 6, 5)),
    ("BatchNorm2d", (6, 0.1, 0.3, False), {}, (3, 6, 5, 7)),
    ("BatchNorm2d", (6,), {"track_running_stats": False, "momentum": None}, (3, 6, 5, 7)),
    ("BatchNorm3d", (6,), {}, (3, 6, 2, 5, 7)),
]
CHANNEL_NORMS = [row for row in DROP_INS if "Norm" in row[0] and row[0][0] in "GIB"]


def over(table):
    return pytest.mark.parametrize(
        ("name", "args", "kwargs", "shape"), table, ids=[row[0] for row in table]
    )


def randomized(module):
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter)
    return module


def assert_same_training(ours, theirs, shape, device="cpu", after=lambda y: y):
    """Three training steps and an evaluation, in double, leave the two alike.

    `theirs` stays on the CPU: some of torch's CUDA kernels, such as weight norm's, round to float.
    """
    ours, theirs = ours.to(device, torch.float64), theirs.double()
    assert_alike = partial(assert_close, check_device=False)
    for training in (True, True, True, False):
        x = torch.randn(shape, dtype=torch.float64, requires_grad=True)
        got, want = ours.train(training)(x.to(device)), after(theirs.train(training)(x))
        grad = torch.randn_like(want)
        assert_alike(got, want)
        assert_alike(
            torch.autograd.grad(got, [x, *ours.parameters()], grad.to(device)),
            torch.autograd.grad(want, [x, *theirs.parameters()], grad),
        )
        assert_alike(ours.state_dict(), theirs.state_dict())


def pair(name, args, kwargs, **additions):
    theirs = randomized(getattr(torch.nn, name)(*args, **kwargs))
    ours = getattr(nn, name)(*args, **kwargs, **additions)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


@over(DROP_INS)
def test_a_module_trains_as_torch_s_does_on_our_kernels(device, name, args, kwargs, shape):
    ours, theirs = pair(name, args, kwargs)
    assert isinstance(ours, type(theirs))
    assert repr(ours) == repr(theirs)
    assert any(
        "warpnorm::" in op for op in probes.ops_run(lambda: copy.deepcopy(ours)(torch.ones(shape)))
    )
    assert_same_training(ours, theirs, shape, device)


@over(DROP_INS)
def test_a_new_module_has_the_state_that_torch_s_has(name, args, kwargs, shape):
    ours, theirs = (getattr(library, name)(*args, **kwargs) for library in (nn, torch.nn))
    assert_close(ours.state_dict(), theirs.state_dict())
    theirs.load_state_dict(randomized(ours).state_dict())
    assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("name", sorted({row[0] for row in DROP_INS}))
def test_a_constructor_takes_the_parameters_that_torch_s_does(name):
    def positional(cls):
        parameters = inspect.signature(cls).parameters.values()
        return [(p.name, p.default) for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]

    assert positional(getattr(nn, name)) == positional(getattr(torch.nn, name))


@pytest.mark.parametrize("kind", FUSED_KINDS)
@over(CHANNEL_NORMS)
def test_a_fused_activation_follows_the_norm(name, args, kwargs, shape, kind):
    ours, theirs = pair(name, args, kwargs, activation=kind)
    theirs.load_state_dict(ours.state_dict())
    assert ours.activation == kind
    assert kind in repr(ours)
    assert_same_training(ours, theirs, shape, after=plain.ACTIVATIONS[kind])


@pytest.mark.parametrize(
    "build",
    [
        partial(nn.GroupNorm, 2),
        nn.InstanceNorm2d,
        nn.BatchNorm2d,
        nn.FeedForward,
        nn.GatedFeedForward,
    ],
)
def test_an_unknown_activation_is_refused_at_construction(build):
    with pytest.raises(RuntimeError, match="mish"):
        build(4, activation="mish")


def test_silu_in_place_overwrites_its_input_and_has_the_right_gradient():
    x = torch.randn(9, requires_grad=True)
    hidden = x * 1
    assert nn.SiLU(inplace=True)(hidden) is hidden
    want = torch.nn.functional.silu(x)
    assert_close(hidden, want)
    assert_close(torch.autograd.grad(hidden.sum(), x), torch.autograd.grad(want.sum(), x))


# ---- Row norms ----


@pytest.mark.parametrize("cls", [nn.LayerNorm, nn.RMSNorm])
def test_a_row_norm_with_a_residual_returns_normed_and_summed(cls):
    norm = randomized(cls(7, eps=0.1, weight_offset=1.0, out_dtype=torch.bfloat16))
    x, residual = torch.randn(3, 7).bfloat16(), torch.randn(3, 7)
    normed, summed = norm(x, residual)
    assert torch.equal(summed, x + residual)
    assert normed.dtype == torch.bfloat16
    assert_close(normed, norm(summed))


@pytest.mark.parametrize("cls", [nn.LayerNorm, nn.RMSNorm])
def test_a_weight_offset_starts_at_the_same_function(cls):
    norm, x = randomized(cls(7, weight_offset=1.0)), torch.randn(3, 7)
    norm.reset_parameters()
    assert not norm.weight.any()
    assert not cls(7, weight_offset=1.0).weight.any()
    assert torch.equal(norm(x), cls(7)(x))
    assert "weight_offset=1.0" in repr(norm)


def test_rms_norm_passes_on_round_before_scale():
    norm = randomized(nn.RMSNorm(64, round_before_scale=True, dtype=torch.bfloat16))
    x = torch.randn(8, 64).bfloat16()
    assert torch.equal(norm(x), nn.RMSNorm(64, elementwise_affine=False)(x) * norm.weight)


@pytest.mark.parametrize("cls", [nn.LayerNorm, nn.RMSNorm])
def test_a_row_norm_drops_its_input_only_into_a_residual(cls):
    norm, x, residual = cls(7), torch.randn(3, 7), torch.randn(3, 7)
    assert torch.equal(norm(x, residual, dropout=1.0)[1], residual)
    with pytest.raises(ValueError, match="needs a residual"):
        norm(x, dropout=0.5)


# ---- Gated and channels-first norms ----


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"eps": 0.5, "kind": "sigmoid", "groups": 2},
        {"gate_first": True, "round_before_scale": True, "out_dtype": torch.float32},
    ],
    ids=str,
)
def test_a_gated_norm_passes_on_its_options_and_shows_them(options):
    norm = nn.GatedRMSNorm(8, dtype=torch.bfloat16, **options)
    assert torch.equal(norm.weight, torch.ones(8))
    x, gate = torch.randn(2, 5, 8).bfloat16()
    want = warpnorm.gated_rms_norm(x, gate, (8,), randomized(norm).weight, **options)
    assert_close(norm(x, gate), want, rtol=0, atol=0)
    assert all(f"{name}={value!r}" in repr(norm) for name, value in options.items())


@pytest.mark.parametrize("options", [{"kind": "mish"}, {"groups": 3}], ids=str)
def test_a_gated_norm_refuses_a_bad_option_at_construction(options):
    with pytest.raises(RuntimeError, match=str(*options.values())):
        nn.GatedRMSNorm(8, **options)


def test_a_gated_norm_is_stored_and_built_as_any_module():
    norm, x = randomized(nn.GatedRMSNorm(8, groups=2, gate_first=True)), torch.randn(3, 8)
    with torch.device("meta"):
        deferred = nn.GatedRMSNorm(8, groups=2, gate_first=True)
    assert deferred.weight.is_meta
    deferred.to_empty(device="cpu").load_state_dict(norm.state_dict())
    for twin in (deferred, saved_and_loaded(norm)):
        assert torch.equal(twin(x, x), norm(x, x))
    assert not nn.GatedRMSNorm(8, elementwise_affine=False).state_dict()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("LayerNorm", {}),
        ("LayerNorm", {"eps": 0.5, "bias": False}),
        ("LayerNorm", {"elementwise_affine": False}),
        ("RMSNorm", {}),
        ("RMSNorm", {"eps": 0.5, "elementwise_affine": False}),
    ],
    ids=str,
)
def test_a_channels_first_norm_is_torch_s_between_two_permutations(name, options):
    ours, theirs = (
        getattr(nn, f"ChannelsFirst{name}")(6, **options),
        getattr(torch.nn, name)(6, **options),
    )
    assert_close(ours.state_dict(), theirs.state_dict())
    ours.load_state_dict(randomized(theirs).state_dict())
    x = torch.randn(3, 6, 5, 6)
    assert_close(ours(x), theirs(x.movedim(1, -1)).movedim(-1, 1))
    with pytest.raises(RuntimeError, match=r"\b6\b"):
        ours(x.transpose(1, 2))


# ---- BatchNorm ----


def test_momentum_none_averages_cumulatively():
    norm = nn.BatchNorm1d(1, momentum=None)
    norm(torch.tensor([[0.0], [2.0]]))
    norm(torch.tensor([[4.0], [8.0]]))
    assert (norm.running_mean.item(), norm.running_var.item()) == (3.5, 5.0)


@pytest.mark.parametrize("shape", [(1, 4), (3, 5), (2, 4, 3, 3)])
def test_a_refused_batch_changes_nothing(shape):
    norm = nn.BatchNorm1d(4)
    before = copy.deepcopy(norm.state_dict())
    with pytest.raises((ValueError, RuntimeError)):
        norm(torch.randn(shape))
    assert_close(norm.state_dict(), before)


def test_statistics_frozen_by_clearing_track_running_stats_stay_frozen():
    ours, theirs = pair("BatchNorm1d", (6,), {})
    ours.track_running_stats = theirs.track_running_stats = False
    assert_same_training(ours, theirs, (9, 6))


def test_the_activation_of_a_batch_norm_can_be_changed():
    norm, x = nn.BatchNorm1d(4, activation="silu"), torch.randn(9, 4)
    for kind in ("relu", None, "gelu"):
        norm.activation = kind
        want = plain.ACTIVATIONS[kind](torch.nn.BatchNorm1d(4)(x))
        assert_close(norm(x), want)
        assert_close(torch.nn.SyncBatchNorm.convert_sync_batchnorm(norm)(x), want)


@pytest.mark.parametrize("kind", [None, *FUSED_KINDS])
def test_conversion_to_sync_batch_norm_keeps_a_fused_activation(kind):
    convert = torch.nn.SyncBatchNorm.convert_sync_batchnorm
    model = torch.nn.Sequential(randomized(nn.BatchNorm2d(6, activation=kind)))
    once = convert(copy.deepcopy(model))
    assert type(once[0]) is torch.nn.SyncBatchNorm
    for converted in (once, convert(copy.deepcopy(once)), pickle.loads(pickle.dumps(once))):
        assert_same_training(copy.deepcopy(model), converted, (3, 6, 5, 7))


# ---- Weight norm ----


@pytest.mark.parametrize("dim", [0, 1, 2, -1, -2, None])
def test_weight_norm_trains_as_torch_s_does(device, dim):
    layer = torch.nn.Conv1d(4, 6, 3)
    ours = nn.weight_norm(copy.deepcopy(layer), dim=dim)
    theirs = parametrizations.weight_norm(copy.deepcopy(layer), dim=dim)
    assert_close(ours.weight, layer.weight)
    assert_close(ours.state_dict(), theirs.state_dict())
    theirs.load_state_dict(randomized(ours).state_dict())
    ours.load_state_dict(randomized(theirs).state_dict())
    assert_same_training(ours, theirs, (2, 4, 9), device)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_weight_norm_loads_checkpoints_of_the_hook_based_form():
    theirs = torch.nn.Sequential(randomized(torch.nn.utils.weight_norm(torch.nn.Linear(4, 6))))
    ours = copy.deepcopy(torch.nn.Sequential(nn.weight_norm(torch.nn.Linear(4, 6))))
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(3, 4)
    assert_close(ours(x), theirs(x))


def test_weight_norm_takes_any_name_and_can_be_assigned_and_removed():
    cell = nn.weight_norm(torch.nn.RNNCell(4, 6), "weight_hh")
    cell.weight_hh = weight = torch.randn(6, 6)
    parametrize.remove_parametrizations(cell, "weight_hh")
    assert type(cell) is torch.nn.RNNCell
    assert_close(cell.weight_hh, weight)


# ---- Feed-forward blocks ----


@pytest.mark.parametrize("kind", KINDS)
def test_feed_forward_blocks_compute_their_formulas(kind):
    x, f = torch.randn(3, 5, 8), plain.ACTIVATIONS[kind]
    block = nn.FeedForward(8, 12, kind)
    assert_close(block(x), block.down_proj(f(block.up_proj(x))))
    block = nn.GatedFeedForward(8, 12, kind)
    assert_close(block(x), block.down_proj(f(block.gate_proj(x)) * block.up_proj(x)))


def test_swiglu_is_the_gated_block_with_silu():
    swiglu, gated, x = nn.SwiGLU(8, 12), nn.GatedFeedForward(8, 12, "silu"), torch.randn(3, 8)
    gated.load_state_dict(swiglu.state_dict())
    assert torch.equal(swiglu(x), gated(x))


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("hidden", [1, 5, 64, 100, 768, 4096])
def test_a_gated_block_defaults_to_the_parameter_count_of_a_plain_one(hidden, bias):
    def count(cls, size=None):
        return sum(p.numel() for p in cls(hidden, size, bias=bias, device="meta").parameters())

    target = count(nn.FeedForward, 4 * hidden)
    assert count(nn.FeedForward) == target
    size = nn.SwiGLU(hidden, bias=bias, device="meta").intermediate_size
    gaps = [abs(count(nn.SwiGLU, size + step) - target) for step in (0, -1, 1)]
    assert gaps[0] == min(gaps)


# ---- Copying, storing and deferred construction ----

# Each takes an input of shape [2, 4, ...] and this rank, whose sizes are all 4.
BUILDERS = {
    "LayerNorm": (partial(nn.LayerNorm, 4, weight_offset=1.0), 2),
    "RMSNorm": (partial(nn.RMSNorm, 4, weight_offset=1.0, round_before_scale=True), 2),
    "GELU": (partial(nn.GELU, "tanh"), 2),
    "SiLU": (nn.SiLU, 2),
    "FeedForward": (partial(nn.FeedForward, 4, 3, "relu2"), 2),
    "GatedFeedForward": (partial(nn.GatedFeedForward, 4, 3, "gelu"), 2),
    "SwiGLU": (partial(nn.SwiGLU, 4, 3), 2),
    "GroupNorm": (partial(nn.GroupNorm, 2, 4, activation="silu"), 3),
    "ChannelsFirstLayerNorm": (partial(nn.ChannelsFirstLayerNorm, 4), 4),
    "ChannelsFirstRMSNorm": (partial(nn.ChannelsFirstRMSNorm, 4), 3),
    **{
        f"{kind}{n}d": (partial(getattr(nn, f"{kind}{n}d"), 4, activation="gelu", **TRACKED), n + 2)
        for kind in ("InstanceNorm", "BatchNorm")
        for n in (1, 2, 3)
    },
}


def example(name):
    build, rank = BUILDERS[name]
    return randomized(build()), torch.randn(2, *[4] * (rank - 1))


def saved_and_loaded(module):
    file = io.BytesIO()
    torch.save(module, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
@pytest.mark.parametrize("name", BUILDERS)
def test_deepcopy_and_pickle(name, duplicate):
    module, x = example(name)
    twin = duplicate(module)
    assert repr(twin) == repr(module)
    assert torch.equal(twin(x), module(x))


@pytest.mark.parametrize("name", BUILDERS)
def test_construction_on_the_meta_device(name):
    module, x = example(name)
    with torch.device("meta"):
        deferred = BUILDERS[name][0]()
    assert all(tensor.is_meta for tensor in deferred.state_dict().values())
    assert deferred(x.to("meta")).shape == x.shape
    deferred.to_empty(device="cpu").load_state_dict(module.state_dict())
    assert torch.equal(deferred(x), module(x))


@pytest.mark.parametrize("name", [name for name in BUILDERS if name not in ("GELU", "SiLU")])
def test_device_and_dtype_reach_every_tensor(name):
    module = BUILDERS[name][0](device="meta", dtype=torch.bfloat16)
    tensors = [x for x in module.state_dict().values() if x.is_floating_point()]
    assert {(x.device.type, x.dtype) for x in tensors} == {("meta", torch.bfloat16)}
