"""Real weights give the same logits and text after `patch`. Run with `-m download`."""

import pytest
import torch
import transformers
from model_support import assert_near, fused_calls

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
