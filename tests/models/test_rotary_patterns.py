"""The backend finds rotary embeddings as the libraries write them, and a norm before one."""

import pytest
import torch
from diffusers.models.embeddings import apply_rotary_emb
from model_support import assert_near, bytes_kept
from test_backend import DECODER, TOKENS, assert_trains_the_same, compiled, transformer
from torch.autograd import forward_ad
from torch.nn import functional as F
from transformers.models.deepseek_v3.modeling_deepseek_v3 import apply_rotary_pos_emb_interleave
from transformers.models.ernie4_5 import modeling_ernie4_5 as ernie
from transformers.models.gpt_neox import modeling_gpt_neox as gpt_neox
from transformers.models.gpt_oss import modeling_gpt_oss as gpt_oss
from transformers.models.llama import modeling_llama as llama
from transformers.models.nanochat import modeling_nanochat as nanochat

import warpnorm

pytestmark = pytest.mark.usefixtures("fresh_compiler")

F32, BF16 = torch.float32, torch.bfloat16
WIDTH = 8


def of_queries(apply, width=WIDTH):
    """From transformers' function of queries and keys."""
    return lambda x, cos, sin: apply(x, x.detach(), cos[..., :width], sin[..., :width])[0]


def turned(x, cos, sin):
    return x * cos + llama.rotate_half(x) * sin


def as_complex(x, cos, sin):
    return apply_rotary_emb(x.transpose(1, 2), torch.complex(cos, sin)[..., :4].conj(), False)


def by_matrices(x, cos, sin):
    matrices = torch.cat([cos, sin], -1).unflatten(-1, (4, 2, 2))
    pairs = x.float().reshape(*x.shape[:-1], -1, 1, 2)
    summed = matrices[..., 0] * pairs[..., 0] + matrices[..., 1] * pairs[..., 1]
    return summed.reshape(x.shape).type_as(x)


def written_in_place(x, cos, sin):
    a, b, result = x[..., ::2], x[..., 1::2], torch.empty_like(x)
    result[..., ::2] = a * cos[..., :4] - b * sin[..., :4]
    result[..., 1::2] = a * sin[..., :4] + b * cos[..., :4]
    return result


SPELLINGS = {
    "halves": of_queries(llama.apply_rotary_pos_emb),
    "part of a head": of_queries(gpt_neox.apply_rotary_pos_emb, 4),
    "neighbours, in float32": of_queries(ernie.apply_rotary_pos_emb),
    "one angle for a pair": of_queries(gpt_oss.apply_rotary_pos_emb, 4),
    "from neighbours to halves": of_queries(apply_rotary_pos_emb_interleave),
    "the other way round": of_queries(nanochat.apply_rotary_pos_emb),
    "unbound pairs": lambda x, cos, sin: apply_rotary_emb(x, (cos[0], sin[0])),
    "complex": as_complex,
    "matrices": by_matrices,
    "written in place": written_in_place,
}


def operands(dtype=F32, tokens=5):
    """Heads as a projection leaves them, and float32 tables."""
    x = torch.randn(2, tokens, 3, WIDTH).to(dtype).transpose(1, 2).requires_grad_()
    return x, *torch.randn(2, 1, tokens, WIDTH)


def assert_same(function, fused, x, *others):
    expected, got = function(x, *others), fused(x, *others)
    assert got.stride() == expected.stride()
    tolerance = 1e-5 if x.dtype == F32 else 2**-6
    assert_near(got, expected, tolerance)
    cotangent = torch.randn_like(got)
    assert_near(*(torch.autograd.grad(y, x, cotangent)[0] for y in (got, expected)), tolerance)


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_is_fused_for_any_length_and_keeps_no_more(name, log):
    function, (x, cos, sin) = SPELLINGS[name], operands(BF16)
    torch._dynamo.mark_dynamic(x, 2)
    for table in (cos, sin):
        torch._dynamo.mark_dynamic(table, 1)
    assert_same(function, fused := compiled(function, fullgraph=True), x, cos, sin)
    assert log().startswith("fused") and "(rotary" in log() and "left" not in log()
    longer = operands(BF16, tokens=64)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(function, fused, *longer)
    assert bytes_kept(lambda: fused(*longer)) <= bytes_kept(lambda: function(*longer))


def test_tables_made_in_each_call_have_every_derivative(log):
    function, (x, cos, sin) = SPELLINGS["one angle for a pair"], operands(tokens=2)
    fused, tables = compiled(function), (cos.double(), sin.double())
    x = x[:1, :1].detach().double().requires_grad_()
    assert torch.autograd.gradgradcheck(lambda x: fused(x, *tables), x, fast_mode=True)

    def tangent(x, cos, sin):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x * x), cos, sin))[1]

    assert_near(compiled(tangent)(x, *tables), tangent(x, *tables))
    assert "(rotary)" in log()


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (
            lambda x, cos, sin: x[..., :4] * cos[..., :4] - x[..., 4:] * sin[..., :4],
            "does not end in one tensor",
        ),
        (as_complex, "is one complex product already"),
        (lambda x, cos, sin: turned(x.double(), cos, sin), "mixes torch.float32 and torch.float64"),
        (
            lambda x, cos, sin: (h := x * cos) + llama.rotate_half(x) * sin + h,
            "has an intermediate",
        ),
    ],
)
def test_what_is_left_has_a_reason_and_fixes_no_size(function, reason, log):
    assert_same(function, fused := compiled(function, dynamic=True), *operands())
    assert f"fused nothing\nleft 1 x rotary embedding: it {reason}" in log()
    with torch.compiler.set_stance("fail_on_recompile"):
        fused(*operands(tokens=7))


def test_a_rotation_of_single_columns_reads_its_angles_by_row():
    def function(x, cos, sin):
        a, b = x[..., :2].unbind(-1)
        return torch.stack([a * cos - b * sin, a * sin + b * cos], -1)

    x, cos, sin = operands()
    assert_same(function, compiled(function), x, cos[..., 0], sin[..., 0])


def test_code_that_rounds_before_it_turns_still_rounds():
    def function(x, cos, sin):
        return turned(x.bfloat16(), cos, sin)

    inputs = operands()
    assert_near(compiled(function)(*inputs), function(*inputs), 1e-6)


def test_a_norm_over_all_heads_stays_apart(log):
    def function(x, cos, sin):
        normed = F.rms_norm(x.transpose(1, 2).flatten(2), [3 * WIDTH])
        return turned(normed.unflatten(2, (3, WIDTH)).transpose(1, 2), cos, sin)

    assert_same(function, compiled(function), *operands())
    assert log() == "fused 1 x (rms_norm), 1 x (rotary)"


@pytest.mark.parametrize("name", ["Qwen3Model", "Gemma3TextModel"])
def test_a_patched_norm_joins_its_rotary_embedding(name, log):
    model = transformer(name, **DECODER | {"num_hidden_layers": 1}, head_dim=WIDTH)
    warpnorm.patch(model)
    expected = model(TOKENS)[0]
    assert_near(compiled(model, dynamic=True)(TOKENS)[0], expected)
    assert "2 x (rotary_rms_norm" in log()


def test_a_norm_joins_its_rotary_embedding_under_autocast(log):
    model = transformer("Qwen3Model", **DECODER | {"num_hidden_layers": 1}, head_dim=WIDTH)
    with torch.autocast("cpu", BF16):
        assert_trains_the_same(model, TOKENS, tolerance=0.05)
    assert "2 x (rotary_rms_norm)" in log()
