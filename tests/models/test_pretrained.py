"""Real weights give the same results, gradients and text once fused. Run with `-m download`."""

import copy

import pytest
import torch
import transformers
from model_support import assert_all_near, assert_near, fused_calls

import warpnorm

pytestmark = pytest.mark.download

# Name: (loader, prompt, norms, fused kernels in one forward pass)
MODELS = {
    "openai-community/gpt2": ("CausalLM", "The history of the bicycle begins", 25, 37),
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("CausalLM", "The three primary colours are", 61, 91),
    "google-bert/bert-base-uncased": ("MaskedLM", "The capital of France is [MASK].", 26, 39),
    "google-t5/t5-small": ("Seq2SeqLM", "translate English to German: The house is old.", 32, 32),
}


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_logits_and_greedy_text_stay(name, device):
    loader, prompt, norms, kernels = MODELS[name]
    model = getattr(transformers, f"AutoModelFor{loader}").from_pretrained(
        name, dtype=torch.float32
    )
    model.to(device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(prompt, return_tensors="pt").input_ids.to(device)
    extra = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}

    def observe():
        logits = model(tokens, **extra).logits
        greedy = logits.argmax(-1)
        if model.can_generate():
            greedy = model.generate(tokens, max_new_tokens=20, do_sample=False)
        return logits, tokenizer.decode(greedy[0])

    logits, text = observe()
    report = warpnorm.patch(model)
    assert sum("norm" in formula for formula in report.fused.values()) == norms
    assert fused_calls(model, tokens, **extra) == kernels
    patched_logits, patched_text = observe()
    assert_near(patched_logits, logits)
    assert patched_text == text


IMAGE_MODELS = ["google/vit-base-patch16-224", "microsoft/resnet-50"]


@pytest.mark.parametrize("name", [*list(MODELS)[:3], *IMAGE_MODELS])
def test_outputs_and_gradients_stay(name, device):
    loader = "ImageClassification" if name in IMAGE_MODELS else MODELS[name][0]
    stock = getattr(transformers, f"AutoModelFor{loader}").from_pretrained(
        name, dtype=torch.float32
    )
    # In float32, rounding puts a few of ResNet's millions of ReLUs on the other side of zero.
    stock.to(device, torch.float64 if "resnet" in name else None)
    if name in IMAGE_MODELS:
        input = torch.randn(1, 3, 224, 224).to(device, stock.dtype)
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        input = tokenizer(MODELS[name][1], return_tensors="pt").input_ids.to(device)

    def observe(model):
        logits = model(input).logits
        return logits, torch.autograd.grad(logits.logsumexp(-1).sum(), list(model.parameters()))

    patched, compiled = (copy.deepcopy(stock) for _ in range(2))
    warpnorm.patch(patched, recompute=True)
    torch.compiler.reset()
    compiled.compile(backend="warpnorm", options={"recompute": True})
    logits, gradients = observe(stock)
    for model in (patched, compiled):
        own_logits, own_gradients = observe(model)
        assert_near(own_logits, logits)
        assert_all_near(own_gradients, gradients, 1e-3)
