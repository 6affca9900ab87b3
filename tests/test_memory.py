"""Ops write only to their results, and keep little for backward."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F

import parity
import plain
import probes
from op_table import (
    DROPPING,
    FULL_SIZE,
    KINDS,
    MODULATION,
    OP,
    OPS,
    RUNNING,
    channels_last,
    rows,
    taking,
)

SHAPE = (4, 16, 32, 64)


@pytest.mark.parametrize("arrange", [torch.Tensor.contiguous, channels_last])
@pytest.mark.parametrize("op", OPS + DROPPING)
def test_inputs_saved_tensors_and_incoming_gradients_are_never_written(backend, op, arrange):
    call = op.call(device=backend.device).map(arrange, FULL_SIZE).with_leaves()
    grads = [arrange(grad) for grad in parity.random_grads(call)]
    watched = dict(call.tensors if op.name.endswith("_eval") else call.differentiable)
    watched |= {f"grad {i}": grad for i, grad in enumerate(grads)}
    before = {name: x.clone() for name, x in watched.items()}

    outputs = []
    saved = probes.tensors_saved(lambda: outputs.extend(call()))
    kept = {f"kept {i}": x for i, x in enumerate(saved + outputs)}
    before |= {name: x.clone() for name, x in kept.items()}
    torch.autograd.backward(outputs, grads)
    parity.assert_same_bits(watched | kept, before)


@pytest.mark.parametrize("op", OPS + DROPPING)
def test_accumulated_gradients_share_no_memory(device, op):
    call = op.call(device=device).with_leaves()
    grads = parity.random_grads(call)
    once = parity.run(call, grads)
    outputs = call()
    for _ in range(2):
        torch.autograd.backward(outputs, grads, retain_graph=True)
    for name, leaf in call.differentiable.items():
        assert torch.equal(leaf.grad, 2 * once[f"grad_{name}"]), name


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("op", OPS + DROPPING)
def test_only_inputs_and_statistics_are_saved(device, op, dtype):
    # Enough channels that a norm over them has small statistics.
    call = op.call((2, 64, 32, 64), dtype, device).with_leaves()
    outputs = []
    saved = probes.tensors_saved(lambda: outputs.extend(call()))
    allowed = [x for name, x in call.tensors.items() if name in FULL_SIZE + MODULATION]
    allowed = outputs[1:] or allowed  # A fused add keeps the sum in place of its two terms.
    if call.adds:
        allowed += [x for name, x in call.tensors.items() if name in MODULATION]
        allowed += [call.input] * ("branch_scale" in call.tensors)
    extra = probes.storage_bytes(saved + allowed) - probes.storage_bytes(allowed)
    assert saved
    assert extra < outputs[0].nbytes / 8


@pytest.mark.parametrize("kind", KINDS)
def test_a_gated_activation_saves_at_most_two_thirds_of_what_eager_does(kind):
    call = OP["gated_activation"].using(kind=kind).call(SHAPE).with_leaves()
    ours = probes.storage_bytes(probes.tensors_saved(call))
    assert ours == call["gate"].nbytes + call["up"].nbytes
    activation = {"gelu": F.gelu, "silu": F.silu}.get(kind, plain.ACTIVATIONS[kind])
    eager = probes.storage_bytes(
        probes.tensors_saved(lambda: activation(call["gate"]) * call["up"])
    )
    saves_its_output = kind in ("relu", "sigmoid")
    assert ours <= (eager if saves_its_output else eager * 2 / 3)


@pytest.mark.parametrize("op", taking("activation"))
def test_a_fused_activation_saves_nothing_but_inputs(device, op):
    def saved(activation):
        call = op.using(activation=activation).call(SHAPE, device=device).with_leaves()
        return probes.storage_bytes(probes.tensors_saved(call))

    # The activation's slope depends on the bias and the residual.
    terms = [x for name, x in op.call(SHAPE).tensors.items() if name in ("bias", "residual")]
    assert saved("silu") <= saved(None) + probes.storage_bytes(terms)


@pytest.mark.parametrize("op", OPS)
def test_nothing_is_saved_when_no_gradient_is_needed(device, op):
    call = op.call(device=device)
    assert not probes.tensors_saved(call)
    with torch.no_grad():
        assert not probes.tensors_saved(call.with_leaves())


@pytest.mark.parametrize("op", OPS)
def test_an_unused_graph_is_freed_without_the_collector(device, op):
    call = op.call(device=device).with_leaves()
    gc.disable()
    try:
        storages = [weakref.ref(output.untyped_storage()) for output in call()]
        assert all(storage() is None for storage in storages)
    finally:
        gc.enable()


@pytest.mark.parametrize("op", [op for op in OPS if not op.function.startswith("add_")])
def test_changing_a_saved_input_is_caught(device, op):
    call = op.call(device=device).with_leaves()
    (output,) = call()
    call.input.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


@pytest.mark.parametrize("op", OPS)
def test_an_output_may_be_changed_in_place(device, op):
    call = op.call(device=device).with_leaves()
    grads = parity.random_grads(call)
    want = parity.run(call, [2 * grads[0], *grads[1:]])
    outputs = call()
    outputs[0].mul_(2)
    torch.autograd.backward(outputs, grads)
    for name, leaf in call.differentiable.items():
        assert torch.equal(leaf.grad, want[f"grad_{name}"]), name


@pytest.mark.parametrize("op", rows("batch_norm", "instance_norm", "batch_norm_eval"))
def test_backward_is_right_after_a_later_batch_has_updated_the_statistics(device, op):
    call = op.call(device=device).with_leaves()
    grads = parity.random_grads(call)
    want = parity.run(call.map(torch.clone, RUNNING), grads)
    outputs = call()
    OP["batch_norm"].call(device=device, seed=1).replace(**{name: call[name] for name in RUNNING})()
    torch.autograd.backward(outputs, grads)
    for name, leaf in call.differentiable.items():
        assert torch.equal(leaf.grad, want[f"grad_{name}"]), name
