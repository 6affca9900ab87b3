"""`generate` gives stock's tokens, and stays fused whatever batches it meets."""

import copy

import pytest
import torch
import transformers
from model_support import assert_near, randomised
from test_backend import DECODER, transformer

import warpnorm
from probes import ops_run

pytestmark = pytest.mark.usefixtures("fresh_compiler")

# Rows, tokens, and the padding of the first row.
BATCHES = [(1, 5, 0), (2, 4, 0), (3, 6, 2), (1, 1, 0), (1, 7, 3), (2, 1, 0), (4, 3, 0), (2, 5, 1)]


def llama():
    settings = DECODER | {"num_hidden_layers": 1, "use_cache": True, "eos_token_id": None}
    return randomised(transformer("LlamaForCausalLM", **settings, pad_token_id=0)).eval()


def assert_generates_the_same_fused(stock, model, batches, cache, **settings):
    for rows, length, padding in batches:
        tokens, mask = torch.randint(1, 32, (rows, length)), torch.ones(rows, length).long()
        mask[0, :padding] = 0
        given = {"input_ids": tokens, "attention_mask": mask, "cache_implementation": cache}
        given |= {"max_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}
        expected, got = stock.generate(**given), model.generate(**given, **settings)
        assert got.sequences.equal(expected.sequences)
        assert_near(torch.stack(got.logits), torch.stack(expected.logits))
        ops = ops_run(lambda: model.generate(**given, **settings))  # noqa: B023
        assert "warpnorm::rms_norm" in ops and "aten::rsqrt" not in ops
    return ops


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_patched_model_stays_fused(cache):
    warpnorm.patch(model := copy.deepcopy(stock := llama()), recompute=True)
    assert_generates_the_same_fused(stock, model, BATCHES, cache)


def test_the_backend_stays_fused_past_dynamos_usual_limit():
    model = copy.deepcopy(stock := llama())
    model.compile(backend="warpnorm")
    counters = torch._dynamo.utils.counters
    counters.clear()
    for cache, batches in (("dynamic", BATCHES[:5]), ("static", BATCHES[1:3])):
        ops = assert_generates_the_same_fused(stock, model, batches, cache)
        assert "warpnorm::add_rms_norm" in ops
    assert counters["stats"]["unique_graphs"] > torch._dynamo.config.recompile_limit


@pytest.mark.parametrize("mode", [{}, {"mode": "default"}], ids=["inductor", "alone"])
def test_compile_config_decodes_through_the_backend(mode):
    """Its own mode, "reduce-overhead", hands the rest of the graph to Inductor."""
    warpnorm.patch(model := copy.deepcopy(stock := llama()))
    config = transformers.CompileConfig(backend="warpnorm", **mode)
    config._compile_all_devices = True  # Or transformers compiles only on an accelerator.
    ops = assert_generates_the_same_fused(
        stock, model, BATCHES[2:3], "static", compile_config=config
    )
    by_inductor = any("CompiledFxGraph" in name for name in ops)
    assert "warpnorm::add_rms_norm" in ops if mode else by_inductor
