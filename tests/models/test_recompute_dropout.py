"""Under `recompute`, a dropout costs backward one bit an element, and changes no gradient."""

import contextlib
import copy
import gc
from functools import partial
from unittest import mock

import pytest
import torch
from model_support import bytes_kept
from test_backend import DECODER, transformer
from test_recompute import CHANGED, CHANGES, gradients, llama, loss_of, same_bits
from torch import nn
from torch.autograd.graph import save_on_cpu
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import warpnorm
from probes import ops_run
from warpnorm._recomputing import dropped

SHAPE = (3, 21, 65)  # Not a whole number of bytes.


def assert_same_bits(run):
    results = []
    for context in (contextlib.nullcontext, warpnorm.recompute):
        torch.manual_seed(0)
        results.append(run(context))
    same_bits(*results)


def step(body, context, dtype=torch.float32, device="cpu"):
    """The gradient of `probe` is the body's result, as backward sees it."""
    x = torch.randn(SHAPE).to(device, dtype).requires_grad_()
    with context():
        result = body(x)
        probe = torch.ones_like(result, requires_grad=True)
        return (result * probe).sum(), [x, probe]


def gradients_of(body, context, **where):
    return torch.autograd.grad(*step(body, context, **where))


def results_kept(body):
    """Besides the input and the probe, in tensors of the input's size."""
    return bytes_kept(lambda: step(body, warpnorm.recompute)) / torch.empty(SHAPE).nbytes - 2


def norm(x):
    return warpnorm.rms_norm(x, x.shape[-1:])


def as_on_a_gpu(x):
    return torch.native_dropout(x, 0.25, True)[0]


# A body, and how many full tensors it must still keep.
BODIES = {
    "after a norm": (lambda x: F.dropout(norm(x), 0.1), 0),
    "twice": (lambda x: F.dropout(F.dropout(norm(x), 0.1), 0.3), 0),
    "between casts": (lambda x: F.dropout(norm(x).double(), 0.1).float(), 0),
    "transposed": (lambda x: F.dropout(norm(x).transpose(-1, 0), 0.1), 0),
    "reshaped": (lambda x: F.dropout(norm(x).transpose(0, 1).reshape(-1, 65), 0.1).t(), 0),
    "with a mask of booleans": (lambda x: as_on_a_gpu(norm(x)), 0),
    "after a softmax": (lambda x: F.dropout(x.softmax(-1), 0.1), 1),
    "after what is not kept": (lambda x: F.dropout(x + 1, 0.1), 1),
    "in place": (lambda x: F.dropout(norm(x), 0.1, inplace=True), 1),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("name", BODIES)
def test_the_gradients_have_the_same_bits(name, dtype, device):
    assert_same_bits(partial(gradients_of, BODIES[name][0], dtype=dtype, device=device))


@pytest.mark.parametrize("name", BODIES)
def test_neither_the_mask_nor_the_result_is_kept(name):
    body, expected = BODIES[name]
    assert results_kept(body) == pytest.approx(expected, abs=0.1)


@pytest.mark.parametrize("values", [[0.0, 1.0, 2.0], [0.0, -0.0, 2.0], [0.0, -2.0], [0.0], [3.0]])
def test_a_tensor_that_is_written_like_a_mask_keeps_its_values(values):
    factor = torch.tensor(values)[torch.randint(len(values), SHAPE)].mul_(1).mul_(1)
    got = gradients_of(lambda x: x * factor, warpnorm.recompute)[0]
    assert torch.equal(got.view(torch.int32), factor.view(torch.int32))


def test_a_true_may_be_any_byte():
    mask = (torch.randint(3, SHAPE, dtype=torch.uint8) * 127).view(torch.bool)
    assert_same_bits(partial(gradients_of, lambda x: x.masked_fill(mask, 0)))


def test_a_frozen_weight_is_not_searched_for_a_mask():
    layer = nn.Linear(65, 65).requires_grad_(False)
    layer.load_state_dict(layer.state_dict())
    assert layer.weight._version == 2
    assert "aten::max" not in ops_run(lambda: step(layer, warpnorm.recompute))


def test_a_mask_that_is_changed_before_backward_raises_torchs_error():
    mask = torch.rand(SHAPE) < 0.5
    loss, _ = step(lambda x: x.masked_fill(mask, 0), warpnorm.recompute)
    mask.logical_not_()
    with pytest.raises(RuntimeError, match=CHANGED):
        loss.backward()


def changed(change, where):
    def body(x):
        def maybe(y, here):
            return CHANGES[change](y) if where == here else y

        output = maybe(norm(x.view(-1, 65)), "output")
        return maybe(F.dropout(maybe(output.double(), "input"), 0.1), "result").float()

    return body


@pytest.mark.parametrize("where", ["output", "input", "result"])
@pytest.mark.parametrize("change", [name for name in CHANGES if name != "other data in a view"])
def test_a_result_is_kept_if_anything_on_its_way_was_changed(change, where):
    assert_same_bits(partial(gradients_of, changed(change, where)))


@pytest.mark.parametrize("where", ["input", "result"])
def test_where_the_check_must_wait_a_write_without_a_gradient_is_an_error(where):
    with mock.patch.object(dropped, "_checked_now", dropped._checked_later):
        assert_same_bits(partial(gradients_of, changed("none", where)))
        with pytest.raises(RuntimeError, match="written to without a gradient"):
            gradients_of(changed("without a gradient", where), warpnorm.recompute)


def test_a_dropouts_input_may_be_written_to_afterwards():
    def body(x):
        output = norm(x)
        result = F.dropout(output, 0.1) * torch.ones((), requires_grad=True)
        return output.add_(result)

    assert_same_bits(partial(gradients_of, body))


@pytest.mark.parametrize("around", ["checkpoint", "reentrant", "offloading", "nothing"])
def test_backward_can_run_twice_under_other_hooks(around):
    def run(context):
        layers = nn.Sequential(warpnorm.nn.RMSNorm(65), nn.Dropout(), nn.Linear(65, 65))
        block, x = (
            context()(layers) if context is warpnorm.recompute else layers,
            torch.randn(SHAPE),
        )
        if around in ("checkpoint", "reentrant"):
            block = partial(checkpoint, block, use_reentrant=around == "reentrant")
        with save_on_cpu() if around == "offloading" else contextlib.nullcontext():
            loss = block(x.requires_grad_()).square().sum()
        loss.backward(retain_graph=True)
        loss.backward()
        return [x.grad, *gradients(layers)]

    assert_same_bits(run)


def test_second_derivatives_are_the_same():
    def run(context):
        loss, leaves = step(lambda x: F.dropout(norm(x), 0.1), context)
        first = torch.autograd.grad(loss, leaves, create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in first), leaves)

    assert_same_bits(run)


@pytest.mark.parametrize("name", ["after a norm", "after a softmax"])
def test_nothing_stays_alive(name):
    gc.disable()
    try:
        assert bytes_kept(lambda: step(BODIES[name][0], warpnorm.recompute) and None) == 0
    finally:
        gc.enable()


def lora(p):
    import peft

    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, lora_dropout=p)
    model = peft.get_peft_model(llama().bfloat16(), config).train()
    model.enable_input_require_grads()
    return model


def bert(attention, p):
    rates = {"attention_probs_dropout_prob": p, "hidden_dropout_prob": p}
    return transformer("BertModel", **DECODER | rates, attn_implementation=attention).train()


MODELS = {
    "LoRA": (lora, contextlib.nullcontext),
    "LoRA under autocast": (lora, lambda: torch.autocast("cpu")),
    "BERT": (partial(bert, "sdpa"), contextlib.nullcontext),
    "BERT with attention written out": (partial(bert, "eager"), contextlib.nullcontext),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_keeps_little_more_than_without_dropout(name):
    make, context = MODELS[name]

    def forward(model):
        with context():
            return loss_of(model)

    twins = [model := make(0.05), copy.deepcopy(model)]
    for twin, flag in zip(twins, (False, True), strict=True):
        warpnorm.patch(twin, recompute=flag)
        forward(twin).backward()
    same_bits(*map(gradients, twins))

    # Only attention that is written out keeps its weights when there is no dropout.
    without = bert("eager", 0.0) if "BERT" in name else make(0.0)
    warpnorm.patch(without, recompute=True)
    forward(without)
    kept = [bytes_kept(partial(forward, each)) for each in (*twins, without)]
    assert kept[1] < 0.7 * kept[0]
    assert kept[1] < 1.1 * kept[2]
