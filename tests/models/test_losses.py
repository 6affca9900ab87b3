"""`patch` fuses a model's cross-entropy by its structure, and nothing but the memory can tell."""

import copy
import dataclasses
import gc
import pickle
import weakref
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import Barrier

import pytest
import torch
from loss_models import (
    ALONE,
    CLASSES,
    LABELS,
    LEFT_ALONE,
    NEAR_MISSES,
    SPELLINGS,
    TOKENS,
    WITH_HEAD,
    Model,
    compare,
    flat_loss,
    model_for,
    spelt,
    step,
    widened,
)
from model_support import assert_all_near, assert_near, memory_of
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import warpnorm
from probes import ops_run

both_modes = pytest.mark.parametrize("logits", [True, False])
both_types = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])


def patched(logits, **options):
    return partial(warpnorm.patch, logits=logits, **options)


def half_model(tail):
    return Model(tail).bfloat16()


@both_types
@both_modes
@pytest.mark.parametrize("name", [*SPELLINGS, *NEAR_MISSES, *LEFT_ALONE])
def test_each_spelling_gives_stock_s_loss_and_gradients(name, logits, dtype):
    tolerance = 2e-3 if (name, dtype) == ("narrowed", torch.float32) else None
    got, want, op = compare(model_for(name, dtype), patched(logits), tolerance=tolerance)
    if name in LEFT_ALONE:
        assert op is None
    elif name in SPELLINGS:
        assert op == (ALONE if logits else WITH_HEAD)
    if logits or op is None:
        assert type(got[1]) is torch.Tensor and got[1].stride() == want[1].stride()
        assert_near(got[1], want[1])
    else:
        assert got[1] is None


@both_modes
@pytest.mark.parametrize("name", ["flat", "widened", "soft cap", "offsets", "transposed"])
def test_under_autocast(name, logits):
    with torch.autocast("cpu", torch.bfloat16):
        assert compare(model_for(name), patched(logits), tolerance=0.04)[2]


@both_modes
def test_a_batch_that_is_all_ignored_gives_no_gradient(logits):
    warpnorm.patch(model := model_for("widened"), logits=logits)
    output, grads, ops = step(model, None, TOKENS, torch.full_like(TOKENS, -100))
    assert ops and output[0].isnan() and not any(grad.any() for grad in grads)


@both_modes
def test_bad_targets_get_an_error_that_names_them(logits):
    warpnorm.patch(model := model_for("widened"), logits=logits)
    with pytest.raises(IndexError, match="77"):
        model(TOKENS, torch.full_like(TOKENS, 77))
    with pytest.raises(ValueError, match="batch_size"):
        model(TOKENS, LABELS[:1])
    with pytest.raises(RuntimeError, match="Int"):
        model(TOKENS, LABELS.int())


def test_the_peak_falls_to_a_third_and_without_logits_below_their_size():
    stock = Model(spelt(widened), classes=2048).bfloat16()
    tokens = torch.randint(2048, (1, 512))

    def peak(model):
        def run():
            output = model(tokens, tokens)
            output[0].backward()

        return memory_of(run)[1] / (512 * 2048)

    warpnorm.patch(kept := copy.deepcopy(stock))
    warpnorm.patch(dropped := copy.deepcopy(stock), logits=False)
    assert peak(stock) > 13.5 and peak(kept) < 4.5 and peak(dropped) < 2


def test_logits_are_returned_in_evaluation_and_by_a_call_without_a_loss():
    def tail(model, hidden, labels):
        logits = model.head(hidden).float() / 2
        return logits.sum() if labels is None else flat_loss(logits, labels), logits

    stock = Model(tail)
    for mode, labels in (("train", None), ("eval", LABELS)):
        got, want, _ = compare(getattr(stock, mode)(), patched(False), TOKENS, labels)
        assert type(got[1]) is torch.Tensor
        assert_near(got[1], want[1])


@both_modes
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_loss_of_an_evaluation_is_fused_and_its_logits_are_returned(mode, logits):
    stock, batch = model_for("widened", torch.bfloat16).eval(), [TOKENS, LABELS]
    warpnorm.patch(model := copy.deepcopy(stock), logits=logits)
    with mode():
        batch = [x.repeat(4, 4) for x in batch]
        assert ALONE in ops_run(lambda: model(*batch))
        assert_all_near(model(*batch), stock(*batch), 0.04)


@dataclasses.dataclass(frozen=True)
class Record:
    logits: torch.Tensor
    guess: torch.Tensor


Pair = namedtuple("Pair", "logits hidden")


def test_only_the_logits_are_dropped_from_each_kind_of_result():
    def tail(model, hidden, labels):
        logits = model.head(hidden)
        loss = flat_loss(logits, labels)
        record = Record(logits, logits.softmax(-1))
        return [loss, {"logits": logits.float()}, Pair(logits, hidden), record]

    (_, table, pair, record), want, _ = compare(Model(tail), patched(False))
    assert table == {"logits": None} and pair.logits is None and record.logits is None
    assert_all_near([pair.hidden, record.guess], [want[2].hidden, want[3].guess])


def other_outputs(model, hidden, labels):
    """The last column is no class, and the hidden state only takes the logits' type."""
    packed = model.head(hidden)
    logits = packed[..., :-1]
    return flat_loss(logits, labels % 5), packed[..., -1:], hidden.type_as(logits), logits.tanh()


def test_what_else_the_head_computes_is_returned():
    got, want, _ = compare(Model(other_outputs), patched(False))
    assert_all_near(got[1:], want[1:])


# ---- No stand-in outlives the call ----


@both_modes
@pytest.mark.parametrize("fails", [False, True])
def test_what_the_model_keeps_is_a_plain_tensor_afterwards(logits, fails):
    kept = []

    def tail(model, hidden, labels):
        logits = model.head(hidden)
        kept.extend([logits, wide := logits.float(), rows := wide.view(-1, CLASSES)])
        loss = F.cross_entropy(rows, labels.flatten())
        if fails:
            raise KeyError
        return loss

    stock = half_model(tail)
    warpnorm.patch(model := copy.deepcopy(stock), logits=logits)
    for each in (stock, model):
        with pytest.raises(KeyError) if fails else torch.enable_grad():
            each()
    assert all(type(x) is torch.Tensor and x.requires_grad and not vars(x) for x in kept)
    assert_all_near(kept[3:], kept[:3], 0.02)
    kept[5].detach().zero_()
    assert not kept[4].any() and kept[3].any()


@both_modes
def test_a_hook_on_the_head_gets_its_logits_and_their_gradient(logits):
    stock, seen = half_model(spelt(widened)), []

    def hook(module, args, output):
        seen.append(output)
        output.register_hook(seen.append)
        return output * 2

    stock.head.register_forward_hook(hook)
    got, _, op = compare(stock, patched(logits))
    assert op == ALONE and (got[1] is None) != logits
    assert all(type(x) is torch.Tensor for x in seen)
    assert_near(seen[2], seen[0], 0.02)
    assert_near(seen[3], seen[1], 0.02)


@pytest.mark.parametrize("index", range(4))
def test_returned_logits_have_the_loss_s_gradient_even_if_the_loss_read_their_source(index):
    def tail(model, hidden, labels):
        values = [logits := model.head(hidden), wide := logits.float(), shifted := wide[:, 1:]]
        values.append(shifted.reshape(-1, CLASSES))
        return F.cross_entropy(values[-1], labels[:, 1:].flatten()), values[index]

    stock = half_model(tail)
    assert compare(stock, patched(True))[2] == ALONE
    warpnorm.patch(model := copy.deepcopy(stock))
    got, want = (torch.autograd.grad(*each())[0] for each in (model, stock))
    assert_near(got, want, 0.02)


@both_modes
def test_nothing_is_kept_alive(logits):
    warpnorm.patch(model := half_model(spelt(widened)), logits=logits)
    gc.disable()
    try:
        outputs = [x for x in model() if x is not None]
        references = list(map(weakref.ref, (*outputs, model)))
        del outputs, model
        assert not any(reference() is not None for reference in references)
    finally:
        gc.enable()


# ---- Writes ----


def writes_to_the_source(model, hidden, labels):
    wide = (logits := model.head(hidden)).float()
    logits.detach().mul_(3)
    return flat_loss(wide, labels), logits


def writes_through_a_view(model, hidden, labels):
    wide = model.head(hidden).float()
    rows, copied = wide.view(-1, CLASSES), wide[:, 1:].contiguous()
    wide[..., :3] += 2
    return flat_loss(rows, labels) + flat_loss(copied, labels[:, 1:]), wide


def writes_after_the_loss(model, hidden, labels):
    loss = flat_loss(logits := model.head(hidden), labels)
    return loss, logits.mul_(0)


def writes_to_the_hidden_state(model, hidden, labels):
    logits = F.linear(hidden, model.embedding.weight.detach())
    hidden.detach().zero_()
    return widened(logits, labels), logits


def writes_to_the_labels(model, hidden, labels):
    labels, rows = labels.flatten().clone(), model.head(hidden).float().flatten(0, 1)
    labels[:4] = -100
    return F.cross_entropy(rows, labels), rows


WRITERS = [writes_to_the_source, writes_through_a_view, writes_after_the_loss]
WRITERS += [writes_to_the_hidden_state, writes_to_the_labels]


@both_modes
@pytest.mark.parametrize("tail", WRITERS)
def test_writes_in_place_act_as_they_did(tail, logits):
    stock = Model(tail, has_head=tail is not writes_to_the_hidden_state).bfloat16()
    assert compare(stock, patched(logits))[2]


@both_types
def test_the_caller_may_overwrite_the_logits_before_backward(dtype):
    def overwriting(model):
        warpnorm.patch(model)
        return lambda *args: ((output := model(*args))[0], output[1].zero_())

    assert compare(model_for("widened", dtype), overwriting)[2] == ALONE


def test_a_weight_that_changes_before_the_logits_are_read_is_an_error():
    def tail(model, hidden, labels):
        logits = model.head(hidden.detach())
        model.head.weight.detach().mul_(2)
        return flat_loss(logits, labels)

    warpnorm.patch(model := Model(tail), logits=False)
    with pytest.raises(RuntimeError, match="weight was changed in place"):
        model()


@both_modes
def test_a_reader_in_inference_mode_does_not_cut_the_gradient(logits):
    def loss(z, labels):
        z = z.float()
        with torch.inference_mode():
            z.argmax(-1)
        return flat_loss(z, labels) + z.square().mean()

    assert compare(half_model(spelt(loss)), patched(logits))[2] == ALONE


@both_modes
def test_training_mode_runs_in_inference_mode(logits):
    stock = model_for("offsets")
    warpnorm.patch(model := copy.deepcopy(stock), logits=logits)
    with torch.inference_mode(), torch.autocast("cpu"):
        assert_near(model()[0], stock()[0], 0.04)


@both_modes
def test_rows_may_be_chosen_by_a_list_of_booleans(logits):
    tail = spelt(lambda z, y: flat_loss(z.float()[[False, True]], y[1:]))
    assert compare(half_model(tail), patched(logits))[2] == ALONE


@pytest.mark.parametrize("ask", [lambda z: z.register_hook(torch.neg), lambda z: z.retain_grad()])
def test_asking_for_the_gradient_of_skipped_logits_is_an_error(ask):
    late = Model(spelt(lambda z, y: (flat_loss(z, y), ask(z.contiguous()))[0]))
    assert compare(late, patched(True))[2] == ALONE
    with pytest.raises(RuntimeError, match="would miss that gradient"):
        compare(late, patched(False))
    early = Model(spelt(lambda z, y: (ask(z), flat_loss(z, y))[1]))
    assert compare(early, patched(False))[2] == ALONE


# ---- Code that passes `__torch_function__` by ----


class Squared(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.square()

    @staticmethod
    def backward(ctx, grad):
        return 2 * ctx.saved_tensors[0] * grad


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return -grad


def unseen(logits):
    with torch._C.DisableTorchFunction():
        return logits * logits


READERS = {
    "a Function": Squared.apply,
    "a Function that returns its input": Reversed.apply,
    "C++": unseen,
    "a constructor": lambda z: z + torch.as_tensor(z, dtype=torch.float64).float(),
    "NumPy": lambda z: z * torch.from_numpy(z.detach().numpy()),
    "pickle": lambda z: z * pickle.loads(pickle.dumps(z.detach())),
    "vmap": torch.vmap(torch.sin),
    "a checkpoint": lambda z: checkpoint(lambda x: x.float().sin(), z, use_reentrant=False),
    "warpnorm": warpnorm.gelu,
    "another thread": lambda z: ThreadPoolExecutor(1).submit(torch.sin, z).result(),
}


@both_modes
@pytest.mark.parametrize("name", READERS)
def test_any_reader_gets_the_values_and_passes_the_gradient_on(name, logits):
    read = READERS[name]
    stock = half_model(spelt(lambda z, y: flat_loss(read(z.float()), y) + widened(z, y)))
    assert compare(stock, patched(logits))[2]


# ---- Around the call ----


@both_modes
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("part", ["loss", "head and loss", "model"])
def test_a_checkpoint_runs_the_same_code_again(part, reentrant, logits):
    again = partial(checkpoint, use_reentrant=reentrant)

    def tail(model, hidden, labels):
        if part == "loss":
            return again(widened, model.head(hidden), labels)
        if part == "head and loss":
            return again(lambda x: widened(model.head(x), labels), hidden)
        return widened(model.head(hidden), labels)

    stock = half_model(tail)
    warpnorm.patch(model := copy.deepcopy(stock), logits=logits, recompute=True)
    for each in (stock, model):
        one = torch.ones((), requires_grad=True)
        (again(lambda x, f=each: x * f(), one) if part == "model" else each()).backward()
    assert_all_near(*([x.grad for x in each.parameters()] for each in (model, stock)), 0.04)


@both_modes
def test_a_checkpointed_norm_may_read_the_logits(logits):
    def tail(model, hidden, labels):
        logits = model.head(hidden).float()
        return [flat_loss(checkpoint(model.last, logits, use_reentrant=False), labels)]

    stock = half_model(tail)
    stock.last = nn.RMSNorm(CLASSES)
    compare(stock, patched(logits))


class Wrapper(nn.Module):
    """It has a loss of its own, on the logits of a model that has one too."""

    def __init__(self):
        super().__init__()
        self.inner = Model(spelt(widened))

    def forward(self, tokens, labels):
        first, logits = self.inner(tokens, labels)
        return first + flat_loss(logits / 2, TOKENS), logits


@both_modes
def test_a_wrapper_s_loss_is_fused_with_the_head_within(logits):
    got, _, op = compare(Wrapper(), patched(logits))
    assert op == (ALONE if logits else WITH_HEAD) and (got[1] is None) != logits


@both_modes
def test_a_model_may_call_itself(logits):
    def tail(model, hidden, labels):
        logits = model.head(hidden).float()
        inner = model(TOKENS[:1], labels[:1])[0] if len(labels) > 1 else 0
        return inner + flat_loss(logits, labels), logits

    assert compare(half_model(tail), patched(logits))[2]


@both_modes
def test_two_threads_may_be_in_one_model(logits):
    barrier = Barrier(1)

    def tail(model, hidden, labels):
        logits = model.head(hidden).float()
        barrier.wait(60)
        return flat_loss(logits, labels)

    warpnorm.patch(model := half_model(tail), logits=logits)
    alone = [model(TOKENS, labels) for labels in (LABELS, TOKENS)]
    barrier = Barrier(2)
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(partial(model, TOKENS), (LABELS, TOKENS))) == alone


@both_modes
def test_second_derivatives_and_transforms_are_stock_s(logits):
    stock = model_for("soft cap")
    warpnorm.patch(model := copy.deepcopy(stock), logits=logits)

    def derivatives(each):
        weights = dict(each.named_parameters())
        grads = torch.autograd.grad(each()[0], [*weights.values()], create_graph=True)
        second = torch.autograd.grad(sum(x.square().sum() for x in grads), [*weights.values()])
        first = torch.func.grad(lambda w: torch.func.functional_call(each, w, ())[0])(weights)
        return [*second, *first.values()]

    assert_all_near(derivatives(model), derivatives(stock), 1e-4)


# ---- Patching ----


def a_tail(model, hidden, labels):
    return flat_loss(logits := model.head(hidden), labels), logits


def test_copies_and_pickles_stay_fused_and_unpatch_undoes_it():
    warpnorm.patch(model := Model(a_tail), logits=False)
    for each in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert step(each)[2] == {WITH_HEAD}
    warpnorm.patch(model)
    assert step(model)[2] == {ALONE}
    warpnorm.unpatch(model)
    assert not step(model)[2] and not any("forward" in vars(x) for x in model.modules())


@both_modes
def test_a_head_is_found_whose_weight_is_no_parameter_as_in_a_replica(logits):
    def unregistered(model):
        warpnorm.patch(model, logits=logits)
        for layer in model.children():
            for name, parameter in list(layer.named_parameters()):
                model.register_parameter(f"{name}_{id(layer)}", parameter)
                delattr(layer, name)
                setattr(layer, name, parameter.clone())

    assert compare(model_for("flat"), unregistered)[2] == (ALONE if logits else WITH_HEAD)


def test_a_new_head_is_found():
    warpnorm.patch(model := Model(a_tail), logits=False)
    model.head = nn.Linear(8, CLASSES)
    assert step(model)[2] == {WITH_HEAD}


def test_the_report_names_the_loss_or_says_why_it_stays():
    model = Model(a_tail)
    assert warpnorm.patch(model, dry_run=True).fused[""] == "cross_entropy"
    assert warpnorm.patch(model, dry_run=True, logits=False).fused[""] == "linear_cross_entropy"
    assert "excluded head" in warpnorm.patch(model, exclude="head").skipped[""]
    assert not step(model)[2]
    assert "logits=False does nothing" in warpnorm.patch(model.norm, logits=False).skipped[""]
