"""The backend fuses a cross-entropy, and a patched model keeps its own under any compiler."""

import copy

import pytest
import torch
from loss_models import (
    ALONE,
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
    widened,
)
from model_support import assert_all_near, assert_near
from test_losses import WRITERS, both_modes, other_outputs

import warpnorm

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def loss_only(model, **options):
    return torch.compile(lambda *args: model(*args)[:1], backend="warpnorm", **options)


def whole(model):
    return torch.compile(model, backend="warpnorm")


@pytest.mark.parametrize("name", [*SPELLINGS, *NEAR_MISSES, *LEFT_ALONE])
def test_the_backend_takes_the_head_in_where_nothing_else_reads_the_logits(name):
    tolerance = 2e-3 if name == "narrowed" else None
    op = compare(model_for(name), loss_only, tolerance=tolerance)[2]
    assert op == (WITH_HEAD if name in SPELLINGS else ALONE if name in NEAR_MISSES else None)


@pytest.mark.parametrize("name", ["shifted", "soft cap"])
def test_returned_logits_have_their_gradient_and_may_be_overwritten(name):
    stock = model_for(name, torch.bfloat16)
    assert compare(stock, whole)[2] == ALONE
    grads = []
    for run in (whole(stock), stock):
        loss, logits = run()
        logits.register_hook(grads.append)
        logits.detach().zero_()
        loss.backward()
    assert_near(*grads, 0.02)


@pytest.mark.parametrize("tail", WRITERS)
def test_writes_in_place_act_as_they_did(tail):
    compare(Model(tail).bfloat16(), loss_only)


@pytest.mark.parametrize("name", ["flat", "offsets"])
def test_under_autocast(name):
    with torch.autocast("cpu", torch.bfloat16):
        assert compare(model_for(name), loss_only, tolerance=0.04)[2] == WITH_HEAD


@pytest.mark.parametrize("name", ["unpacked", "soft cap"])
def test_one_graph_serves_every_size(name):
    stock = model_for(name)
    run = loss_only(stock, dynamic=True)
    assert compare(stock, lambda x: loss_only(x, dynamic=True), TOKENS, LABELS)[2] == WITH_HEAD
    run(TOKENS, LABELS)
    larger = TOKENS.repeat(2, 3), LABELS.repeat(2, 3)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_near(run(*larger)[0], stock(*larger)[0])


def test_explain_says_why_a_loss_stays():
    report = warpnorm.explain(model_for("class weights"))
    assert "cross_entropy has class weights" in report.skipped[""]


# ---- `patch`, and then a compiler ----


def patched_then(compiler, logits, **options):
    def change(model):
        warpnorm.patch(model, logits=logits, recompute=True)
        model.compile(backend=compiler, **options)

    return change


@both_modes
@pytest.mark.parametrize("compiler", ["warpnorm", "eager"])
def test_the_loss_is_fused_in_one_graph(compiler, logits):
    stock = model_for("soft cap", torch.bfloat16)
    got, _, op = compare(stock, patched_then(compiler, logits, fullgraph=True))
    assert op == (ALONE if logits else WITH_HEAD) and (got[1] is None) != logits


def test_what_else_the_head_computes_is_returned():
    got, want, op = compare(Model(other_outputs), patched_then("eager", False, fullgraph=True))
    assert op == ALONE
    assert_all_near(got[1:], want[1:])


def test_inductor_gets_the_fused_loss():
    got, _, op = compare(model_for("widened"), patched_then("inductor", False, fullgraph=True))
    assert op == WITH_HEAD and got[1] is None


@both_modes
@pytest.mark.parametrize(
    ("place", "compiler"), [("before the head", "eager"), ("after it", "warpnorm")]
)
def test_a_graph_break_changes_nothing(place, compiler, logits):
    def tail(model, hidden, labels):
        if place == "before the head":
            torch._dynamo.graph_break()
        logits = model.head(hidden)
        if place == "after it":
            torch._dynamo.graph_break()
        return widened(logits, labels), logits

    patched_then(compiler, logits)(model := copy.deepcopy(stock := Model(tail).bfloat16()))
    model(TOKENS, LABELS)
    with torch.compiler.set_stance("fail_on_recompile"):
        got, _, op = compare(stock, model)
    assert type(got[1]) is (torch.Tensor if logits else type(None))
    assert op == (ALONE if logits else WITH_HEAD)


@both_modes
def test_a_compiled_function_may_read_the_logits(logits):
    read = torch.compile(lambda z: z.sin().mean(), backend="aot_eager")
    stock = Model(spelt(lambda z, y: widened(z, y) + read(z) + read(z.float()))).bfloat16()
    assert compare(stock, lambda model: warpnorm.patch(model, logits=logits))[2]


def test_a_loss_function_that_is_compiled_whole_stays_so():
    class Own(Model):
        def forward(self, tokens, labels):
            hidden = self.embedding(tokens)
            return [self.loss_function(self.head(hidden), labels) + flat_loss(hidden, labels % 8)]

    stock = Own(None)
    stock.loss_function = torch.compile(flat_loss, backend="eager", fullgraph=True)
    compare(stock, warpnorm.patch)


@both_modes
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_holds_the_fused_loss(strict, logits):
    stock = Model(spelt(flat_loss, lambda model, hidden: model.head(hidden).float().tanh() * 3))
    warpnorm.patch(model := copy.deepcopy(stock), logits=logits)
    program = torch.export.export(model, (TOKENS, LABELS), strict=strict)
    assert (ALONE if logits else WITH_HEAD).replace("::", ".") in str(program.graph)
    loss, returned = program.module()(TOKENS, LABELS)
    assert_near(loss, stock()[0])
    assert (returned is None) != logits
