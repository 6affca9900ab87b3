"""Any strides and storage offset work, for inputs, parameters and incoming gradients."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import parity
import probes
import warpnorm
from op_table import (
    ANGLES,
    DROPPING,
    DTYPES,
    FULL_SIZE,
    MODULATION,
    OPS,
    RUNNING,
    channels_last,
    family,
    rows,
)


def scatter(x, order, steps, pads, offset):
    """x's values in a field of NaN, with the dimensions in `order` from innermost to outermost."""
    strides, extent = [0] * x.dim(), 1
    for dim in order:
        strides[dim] = extent * steps[dim]
        extent = strides[dim] * x.shape[dim] + pads[dim]
    field = x.new_full((offset + extent + 64,), torch.nan)
    return field.as_strided(x.shape, strides, offset).copy_(x)


def _scattered(x, order=None, step=1, pad=0, offset=0):
    order = reversed(range(x.dim())) if order is None else order
    return scatter(x, order, [step] * x.dim(), [pad] * x.dim(), offset)


def offset(x):
    return _scattered(x, offset=1)


def padded(x):
    return _scattered(x, pad=3, offset=5)


def stepped(x):
    return _scattered(x, step=2)


def transposed(x):
    return _scattered(x, order=range(x.dim()))


def swapped_rows(x):
    return _scattered(x, order=[x.dim() - 1, *range(x.dim() - 1)])


def channels_innermost(x):
    return channels_last(x) if x.dim() > 1 else x


def repeated_rows(x):
    return x[:1].expand_as(x)


def negated_view(x):
    return torch._neg_view(-x)


LAYOUTS = [
    offset,
    padded,
    stepped,
    transposed,
    swapped_rows,
    channels_innermost,
    repeated_rows,
    negated_view,
]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("op", OPS + DROPPING[:1])
def test_each_tensor_in_any_layout(backend, op, layout):
    def fresh():
        return op.call(None, torch.bfloat16, backend.device)

    grads = parity.random_grads(fresh())
    # Running statistics are written, which these two kinds of view do not allow.
    read_only = layout in (repeated_rows, negated_view)
    names = list(fresh().differentiable if read_only else fresh().tensors)
    parity.check(fresh().map(layout, names), [layout(grad) for grad in grads])
    parity.check(fresh().map(layout, names[:1]), grads)
    parity.check(fresh().map(layout, names[1:]), grads)


@pytest.mark.parametrize("op", OPS)
def test_the_gradient_of_a_sum_which_has_stride_zero(backend, op):
    call = op.call(device=backend.device)
    parity.check(call, [grad.new_ones(()).expand_as(grad) for grad in parity.random_grads(call)])


def random_layout(draw, x):
    def per_dimension(values):
        return draw(st.lists(st.sampled_from(values), min_size=x.dim(), max_size=x.dim()))

    dims = list(reversed(range(x.dim())))
    if draw(st.booleans()):  # Keep the rows whole half the time, as they are then read in place.
        order = dims[:1] + draw(st.permutations(dims[1:]))
    else:
        order = draw(st.permutations(dims))
    steps, pads = per_dimension([1, 1, 1, 1, 2]), per_dimension([0, 0, 0, 1, 8])
    return scatter(x, order, steps, pads, draw(st.sampled_from([0, 1, 8])))


@pytest.mark.parametrize("name", ["row", "channel", "weight", "pointwise"])
@given(data=st.data())
def test_random_shapes_in_random_layouts(backend, name, data):
    op = data.draw(st.sampled_from(family(name)))
    middle = data.draw(st.lists(st.integers(1, 3), max_size=3))
    last = data.draw(st.integers(8, 40))
    shape = (data.draw(st.integers(1, 3)), 2 * data.draw(st.integers(1, 3)), *middle, last)
    if op.function.startswith("channels_first"):  # A few channels are often nearly equal.
        shape = (shape[0], last, *middle, shape[1])
    if op.takes("normalized_shape"):
        op = op.using(normalized_shape=shape[-data.draw(st.integers(1, 3)) :])
    call = op.call(shape, data.draw(st.sampled_from(DTYPES)), backend.device)
    grads = [random_layout(data.draw, grad) for grad in parity.random_grads(call)]
    parity.check(call.map(lambda x: random_layout(data.draw, x)), grads)


@pytest.mark.parametrize("op", rows("batch_norm", "instance_norm"))
def test_strided_running_statistics_are_updated_and_their_neighbours_are_not(backend, op):
    call = op.call(device=backend.device).map(stepped, RUNNING)
    parity.check(call)
    for name in RUNNING:
        assert call[name].as_strided(call[name].shape, (2,), 1).isnan().all()


@pytest.mark.parametrize("shape", [(2, 6, 5, 7), (2, 6, 3, 5, 7)])
@pytest.mark.parametrize("op", [op for op in OPS + DROPPING if not op.packed])
@pytest.mark.parametrize("arrange", [torch.Tensor.contiguous, channels_last])
def test_memory_formats_are_kept(device, op, shape, arrange):
    call = op.call(shape, device=device).map(arrange, FULL_SIZE)
    results = parity.run(call, [arrange(grad) for grad in parity.random_grads(call)])
    assert results["output"].stride() == call.input.stride()
    if op.family == "channel":
        assert results["grad_input"].stride() == call.input.stride()


@pytest.mark.parametrize("function", [warpnorm.relu, warpnorm.gelu, warpnorm.silu])
def test_activations_keep_any_dense_layout(device, function):
    x = torch.randn(3, 4, 5, device=device).permute(2, 0, 1)
    assert function(x).stride() == x.stride()


def slice_of_qkv(x):
    return torch.cat([x, x, x], -1).chunk(3, -1)[1]


def heads_of_qkv(x):
    """[batch, heads, tokens, width], as a view of a packed [batch, tokens, 3, heads, width]."""
    return torch.stack([x.transpose(1, 2)] * 3, 2)[:, :, 1].transpose(1, 2)


IN_PLACE = [
    *[
        (op, layout)
        for op in family("row", "pointwise") + DROPPING
        for layout in (torch.Tensor.contiguous, offset, slice_of_qkv, heads_of_qkv)
    ],
    *[
        (op, layout)
        for op in family("channel", "weight")
        for layout in (torch.Tensor.contiguous, offset)
    ],
    *[(op, channels_last) for op in family("channel") + rows("relu", "gelu", "silu", "swiglu")],
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("op", "layout"), IN_PLACE)
def test_read_in_place_with_no_full_size_temporary(device, op, layout, dtype):
    call = op.call((4, 16, 96, 64), dtype, device).map(layout, FULL_SIZE + MODULATION)
    grads = [layout(grad) for grad in parity.random_grads(call)]
    results = {}
    wrt = [name for name in call.differentiable if name not in ANGLES]
    allocated = probes.bytes_allocated(lambda: results.update(parity.run(call, grads, wrt)))
    returned = probes.storage_bytes(x for name, x in results.items() if name not in RUNNING)
    assert returned <= allocated < returned + 0.75 * results["output"].nbytes
