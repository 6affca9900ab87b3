"""Every op, option, type and kind of shape agrees with the NumPy reference on every backend."""

from itertools import combinations, cycle, islice, product

import pytest
import torch

import parity
from op_table import (
    DROPPING,
    DTYPES,
    FUSED_KINDS,
    HALF_DTYPES,
    KINDS,
    OP,
    OPS,
    RUNNING,
    channels_last,
    family,
    rows,
    taking,
)

FORMATS = pytest.mark.parametrize("arrange", [torch.Tensor.contiguous, channels_last])
CHANNEL_NORMS = rows("group_norm", "instance_norm", "batch_norm", "batch_norm_eval")


def subsets(names):
    """Of more than four names, only those that have at most one or lack at most one."""
    count = len(names)
    sizes = range(count + 1) if count <= 4 else (0, 1, count - 1, count)
    return [list(chosen) for size in sizes for chosen in combinations(names, size)]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("op", OPS + DROPPING)
def test_every_op_in_every_type(backend, op, dtype):
    parity.check(op.call(None, dtype, backend.device))


@pytest.mark.parametrize("half", HALF_DTYPES)
@pytest.mark.parametrize("op", [op for op in OPS + DROPPING if " " in op.tensors])
def test_every_mix_of_a_half_type_with_fp32(backend, op, half):
    names = [name for name in op.tensors.split() if name != "running_var"]
    for narrow in subsets(names)[1:-1]:
        dtypes = dict.fromkeys(narrow, half)
        dtypes["running_var"] = dtypes.get("running_mean", torch.float32)
        parity.check(op.call(None, torch.float32, backend.device, **dtypes))


@pytest.mark.parametrize("op", OPS + DROPPING)
def test_any_subset_of_gradients(backend, op):
    for wrt in subsets(list(op.call().differentiable)):
        parity.check(op.call(None, torch.float32, backend.device), wrt=wrt)


@pytest.mark.parametrize("op", family("row", "channel"))
def test_weight_and_bias_are_each_optional(backend, op):
    for absent in (["weight"], ["bias"], ["weight", "bias"]):
        given = " ".join(name for name in op.tensors.split() if name not in absent)
        parity.check(op.using(given).call(None, torch.float32, backend.device))


@pytest.mark.parametrize("op", family("row", "channel"))
def test_eps_is_added_to_the_variance(backend, op):
    parity.check(op.using(eps=0.75).call(None, torch.float32, backend.device))


# ---- Rows ----

# Either side of each multiple of a vector, a pack and a warp, where a tail begins or ends.
WIDTHS = [1, 3, 4, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 129, 256, 769, 1152, 3420]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "op", rows("layer_norm", "add_rms_norm", "activation", "swiglu_packed", "weight_norm")
)
def test_awkward_widths(backend, op, dtype):
    for width in WIDTHS:
        # Alone in its row, a value near zero has a gradient that is all cancellation.
        call = op.call((5, width), dtype, backend.device)
        parity.check(call.map(lambda x: x.abs() + 1, ["residual", "v"]) if width == 1 else call)


STAGED = rows(
    "gated_rms_norm",
    "gated_rms_norm_first",
    "modulated_layer_norm",
    "modulated_rms_norm",
    "add_layer_norm_dropout",
    "gated_activation_clamped",
)


@pytest.mark.parametrize("op", STAGED)
def test_awkward_widths_with_a_gate_a_modulation_or_dropout(backend, op):
    for width, dtype in zip(WIDTHS[2:], cycle([*DTYPES, torch.bfloat16]), strict=False):
        parity.check(op.call((2, 3, width), dtype, backend.device))


@pytest.mark.parametrize("op", STAGED)
def test_long_rows_and_many_rows_with_a_gate_a_modulation_or_dropout(backend, op):
    shapes = [(1, 2, 4096), (2, 1, 8200), (1, 2, 16385), (3, 67, 24)]
    if backend.name != "host_runner":
        shapes += [(1, 2, 65536), (2, 1031, 24), (3, 43, 1025)]
    for shape, dtype in zip(shapes, cycle([torch.bfloat16, torch.float32]), strict=False):
        parity.check(op.call(shape, dtype, backend.device))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(3, 5120), (2, 16385), (2, 65536), (1031, 24), (131, 1025)])
@pytest.mark.parametrize("op", rows("add_layer_norm", "rms_norm", "activation", "swiglu"))
def test_long_rows_and_many_rows(native_backend, op, shape, dtype):
    parity.check(op.call(shape, dtype, native_backend.device))


@pytest.mark.parametrize("op", taking("normalized_shape") + DROPPING)
def test_any_number_of_trailing_dimensions(backend, op):
    shape = (2, 3, 4, 5)
    for count in range(1, 5):
        parity.check(op.using(normalized_shape=shape[-count:]).call(shape, device=backend.device))
    parity.check(op.call((19,), device=backend.device))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("op", taking("weight_offset"))
def test_weight_offset(backend, op, dtype):
    parity.check(op.using(weight_offset=1.0).call(None, dtype, backend.device))


def test_weight_offset_is_added_in_fp32(backend):
    op = OP["rms_norm"].using(weight_offset=1.0, out_dtype=torch.float32)
    call = op.call(None, torch.bfloat16, backend.device)
    parity.check(call.replace(weight=call["weight"] / 1024))  # 1 + weight is 1 in bfloat16.


def test_weight_offset_does_nothing_without_a_weight(backend):
    call = OP["layer_norm"].using("input bias").call(device=backend.device)
    parity.assert_same_bits(parity.run(call.replace(weight_offset=1.0)), parity.run(call))


@pytest.mark.parametrize("half", HALF_DTYPES)
@pytest.mark.parametrize("op", family("row"))
def test_out_dtype(backend, op, half):
    for dtype, out_dtype in product([half, torch.float32], repeat=2):
        parity.check(op.using(out_dtype=out_dtype).call(None, dtype, backend.device))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("op", taking("round_before_scale"))
def test_round_before_scale_keeps_its_accuracy(backend, op, dtype):
    parity.check(op.using(round_before_scale=True).call(None, dtype, backend.device))


@pytest.mark.parametrize("half", HALF_DTYPES)
@pytest.mark.parametrize(
    "wide", [[], ["weight"], ["weight", "out_dtype"], ["input", "out_dtype"]], ids=str
)
def test_round_before_scale_rounds_where_llama_does(backend, half, wide):
    dtypes = dict.fromkeys(wide, torch.float32)
    call = OP["rms_norm"].call((8, 75), half, backend.device, **dtypes)
    out_dtype = dtypes.get("out_dtype", half)

    (xhat,) = call.replace(weight=None, out_dtype=torch.float32)()
    want = (xhat.to(half).float() * call["weight"].float()).to(out_dtype)
    assert torch.equal(call.replace(out_dtype=out_dtype, round_before_scale=True)()[0], want)
    assert not torch.equal(call.replace(out_dtype=out_dtype)()[0], want)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "op", rows("rms_norm", "gated_rms_norm", "modulated_rms_norm", "channels_first_rms_norm")
)
def test_rms_norm_takes_its_default_eps_from_the_accumulator_type(backend, op, dtype):
    size = 1e-8 if dtype == torch.float64 else 3e-4  # A mean square about as large as eps.
    call = op.call(None, dtype, backend.device)
    parity.check(call.replace(input=call["input"] * size), wrt=[])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("op", rows("add_layer_norm", "add_rms_norm"))
def test_the_norm_sees_the_sum_as_stored(backend, op, dtype):
    call = op.call(None, dtype, backend.device)
    normed, summed = call()
    assert torch.equal(summed, call["input"] + call["residual"])
    unfused = OP[op.name.removeprefix("add_")].call(None, dtype, backend.device)
    unfused = unfused.replace(**{name: call[name] for name in unfused.tensors})
    want, _ = parity.expect(unfused.replace(input=summed))
    assert parity.error(parity.to_numpy(normed), want["output"]) <= parity.TOLERANCE[dtype]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("op", rows("add_layer_norm", "add_rms_norm"))
def test_without_a_residual_the_sum_is_a_copy_of_the_input(backend, op, dtype):
    call = op.call(None, dtype, backend.device).replace(residual=None)
    parity.check(call)
    for each in (call, call.with_leaves()):
        _, summed = each()
        assert torch.equal(summed, call.input)
        assert summed.untyped_storage().data_ptr() != call.input.untyped_storage().data_ptr()


@pytest.mark.parametrize("used", [0, 1], ids=["normed", "summed"])
@pytest.mark.parametrize("op", rows("add_layer_norm", "add_rms_norm") + DROPPING)
def test_either_result_of_a_fused_add_may_go_unused(backend, op, used):
    call = op.call(None, torch.bfloat16, backend.device, residual=torch.float32).with_leaves()
    grads = parity.random_grads(call)
    grads[1 - used].zero_()
    want = parity.check(call, grads)
    leaves = call.differentiable
    got = torch.autograd.grad(call()[used], [*leaves.values()], grads[used], materialize_grads=True)
    for name, grad in zip(leaves, got, strict=True):
        torch.testing.assert_close(grad, want[f"grad_{name}"])


# ---- Channels ----

CHANNEL_SHAPES = [
    (1, 2, 3),
    (3, 6, 33),
    (2, 34, 3, 5),
    (2, 64, 4, 4),
    (2, 130, 1, 5),
    (1, 4, 37, 29),
    (2, 10, 3, 4, 5),
    (2, 4, 2, 3, 1, 3),
]


@FORMATS
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("op", CHANNEL_NORMS)
def test_channel_norms_of_any_rank(backend, op, dtype, arrange):
    for shape in CHANNEL_SHAPES:
        parity.check(op.call(shape, dtype, backend.device).map(arrange, ["input"]))


@pytest.mark.parametrize("shape", [(9, 38), (9, 38, 1), (70, 6, 1, 1)])
@pytest.mark.parametrize("op", rows("group_norm_silu", "batch_norm", "batch_norm_eval"))
def test_channel_norms_with_one_position(backend, op, shape):
    parity.check(op.call(shape, device=backend.device))


@FORMATS
@pytest.mark.parametrize("groups", [1, 3, 8, 32, 96])
def test_any_number_of_groups(backend, groups, arrange):
    call = OP["group_norm"].using(num_groups=groups).call((2, 96, 3, 3), device=backend.device)
    parity.check(call.map(arrange, ["input"]))


@FORMATS
@pytest.mark.parametrize("kind", FUSED_KINDS)
@pytest.mark.parametrize("op", [*CHANNEL_NORMS, OP["instance_norm_eval"]])
def test_fused_activations(backend, op, kind, arrange):
    for dtype in DTYPES:
        call = op.using(activation=kind).call((2, 18, 5, 7), dtype, backend.device)
        parity.check(call.map(arrange, ["input"]))


@FORMATS
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(1, 6, 181, 183), (37, 40, 9, 9), (2, 1100, 7, 7)])
@pytest.mark.parametrize("op", rows("group_norm_silu", "instance_norm", "batch_norm"))
def test_channel_norms_that_are_split_between_workers(native_backend, op, shape, dtype, arrange):
    parity.check(op.call(shape, dtype, native_backend.device).map(arrange, ["input"]))


@FORMATS
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("kind", [None, *FUSED_KINDS])
def test_batch_norm_adds_a_residual_before_its_activation(backend, kind, training, arrange):
    op = OP["batch_norm_residual"].using(activation=kind, training=training)
    shapes = [(2, 18, 5, 7), (2, 64, 4, 4), (9, 38), (2, 10, 3, 4, 5)]
    for shape, dtype in zip(shapes, DTYPES, strict=True):
        parity.check(op.call(shape, dtype, backend.device).map(arrange, ["input", "residual"]))


@FORMATS
@pytest.mark.parametrize(
    "op",
    rows("channels_first_layer_norm", "channels_first_rms_norm", "channels_first_rms_norm_floor"),
)
def test_channels_first_norms_of_any_rank_and_width(backend, op, arrange):
    shapes = [(9, 38), (3, 6, 33), (2, 96, 8, 8), (2, 130, 1, 5), (1, 8, 37, 29), (1, 1536, 2, 3)]
    shapes += [(2, 10, 3, 4, 5), (2, 7, 2, 3, 1, 3), (2, 384, 1, 1), (1, 5000, 3)]
    for i, shape in enumerate(shapes):
        for dtype in (DTYPES[i % 2], DTYPES[2 + i % 2]):
            parity.check(op.call(shape, dtype, backend.device).map(arrange, ["input"]))


@FORMATS
@pytest.mark.parametrize(
    "op", rows("channels_first_layer_norm", "channels_first_rms_norm", "batch_norm_residual")
)
def test_large_images_with_a_residual_or_a_norm_per_position(native_backend, op, arrange):
    op = op.using(activation="relu") if op.takes("activation") else op
    for shape, dtype in [((1, 6, 181, 183), torch.float32), ((37, 40, 9, 9), torch.bfloat16)]:
        call = op.call(shape, dtype, native_backend.device)
        parity.check(call.map(arrange, ["input", "residual"]))


@FORMATS
def test_the_floor_of_f_normalize_holds_only_below_itself(backend, arrange):
    call = OP["channels_first_rms_norm_floor"].using(eps=1e-24 / 6).call(device=backend.device)
    for magnitude in (0, 1e-25, 1e-15, 3e-13, 1e-9, 1e15):
        parity.check(call.replace(input=arrange(call.input * magnitude)), floor=0)


@pytest.mark.parametrize("momentum", [0.0, 0.3, 1.0])
@pytest.mark.parametrize("op", rows("batch_norm", "instance_norm"))
def test_momentum(backend, op, momentum):
    parity.check(op.using(momentum=momentum).call(device=backend.device))


@pytest.mark.parametrize("op", rows("batch_norm", "instance_norm"))
def test_training_without_running_statistics(backend, op):
    parity.check(op.call(device=backend.device).replace(**dict.fromkeys(RUNNING)))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(33,), (5, 70), (4, 3, 9), (3, 4, 2, 5)])
def test_weight_norm_along_any_dimension(backend, shape, dtype):
    for dim in [None, *range(-len(shape), len(shape))]:
        call = OP["weight_norm"].using(dim=dim).call(shape, dtype, backend.device)
        parity.check(call.map(lambda v: v + v.sign(), ["v"]))  # A length near zero is ill-posed.


@pytest.mark.parametrize("dim", [0, 1, 2, None])
def test_a_large_weight_norm(native_backend, dim):
    parity.check(OP["weight_norm"].using(dim=dim).call((130, 257, 7), device=native_backend.device))


# ---- Pointwise ----


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_plain_biased_gated_and_packed(backend, kind, dtype):
    for op in (OP["activation"], OP["gated_activation"]):
        for tensors in (op.tensors, op.tensors.split()[0]):
            parity.check(op.using(tensors, kind=kind).call(None, dtype, backend.device))


@pytest.mark.parametrize("kind", KINDS)
def test_a_limit_an_offset_and_interleaving_work_alone_and_together(backend, kind):
    op = OP["gated_activation"].using(kind=kind)
    variants = [
        op.using(limit=0.75),
        op.using(up_offset=-2.0),
        op.using("gate", interleaved=True),
        op.using("gate", limit=2.0, up_offset=1.0),
        op.using("gate", limit=1.0, up_offset=0.5, interleaved=True),
    ]
    for variant, dtype in zip(
        variants, islice(cycle(DTYPES), KINDS.index(kind), None), strict=False
    ):
        parity.check(variant.call((3, 72), dtype, backend.device))


@pytest.mark.parametrize("op", [*rows("gelu", "geglu"), OP["geglu"].using("gate")])
def test_approximate_selects_the_tanh_form(backend, op):
    parity.check(op.using(approximate="tanh").call(device=backend.device))


@pytest.mark.parametrize("op", rows("relu", "gelu", "swiglu"))
def test_activations_of_any_rank(backend, op):
    for shape in [(), (1,), (2, 1, 3, 2, 1, 2, 3)]:
        parity.check(op.call(shape, device=backend.device))
