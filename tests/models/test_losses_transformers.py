"""The losses of transformers' models, alone and under PEFT."""

import copy
from functools import partial
from pathlib import Path

import peft
import pytest
import torch
import transformers
from loss_models import ALONE, LABELS, TOKENS, WITH_HEAD, compare
from model_support import assert_all_near
from test_backend import DECODER, transformer
from test_losses import both_modes

import warpnorm
from probes import ops_run

pytestmark = pytest.mark.usefixtures("fresh_compiler")

SMALL = DECODER | {"num_hidden_layers": 1, "pad_token_id": 0}
SEQ2SEQ = {"vocab_size": 32, "d_model": 16, "decoder_start_token_id": 0, "use_cache": False}
BART = {
    f"{side}_{key}": value
    for side in ("encoder", "decoder")
    for key, value in {"layers": 1, "attention_heads": 2, "ffn_dim": 24}.items()
}
MODELS = {
    "LlamaForCausalLM": SMALL | {"tie_word_embeddings": True},
    "Gemma2ForCausalLM": SMALL | {"head_dim": 8, "final_logit_softcapping": 0.2},
    "GraniteForCausalLM": SMALL | {"logits_scaling": 0.1},
    "BertForMaskedLM": SMALL,
    "T5ForConditionalGeneration": SEQ2SEQ | {"num_layers": 1, "d_ff": 24, "d_kv": 4},
    "BartForConditionalGeneration": SEQ2SEQ | BART,
}


def llama():
    return transformer("LlamaForCausalLM", **SMALL)


@both_modes
@pytest.mark.parametrize("name", MODELS)
def test_causal_masked_and_encoder_decoder_losses(name, logits):
    def change(model):
        fused = warpnorm.patch(model, logits=logits).fused
        assert [key for key in fused if "cross_entropy" in fused[key]] == [""]

    got, _, op = compare(transformer(name, **MODELS[name]), change, TOKENS, labels=LABELS)
    assert op == (ALONE if logits else WITH_HEAD) and (got.logits is None) != logits


@both_modes
def test_a_count_of_items_and_a_tuple_of_results(logits):
    options = {"labels": LABELS, "num_items_in_batch": torch.tensor(31), "return_dict": False}
    stock = llama().bfloat16()
    got, want, op = compare(stock, lambda x: warpnorm.patch(x, logits=logits), TOKENS, **options)
    assert op and len(got) == len(want) and (got[1] is None) != logits


@both_modes
@pytest.mark.parametrize("patches_first", [False, True])
@pytest.mark.parametrize("targets", [["q_proj"], ["q_proj", "lm_head"]])
def test_under_lora(targets, patches_first, logits):
    def adapted(model):
        torch.manual_seed(0)
        options = {"task_type": "CAUSAL_LM", "init_lora_weights": False}
        return peft.get_peft_model(model, peft.LoraConfig(target_modules=targets, **options))

    base = llama().bfloat16()
    stock = adapted(copy.deepcopy(base))
    if patches_first:
        warpnorm.patch(base, logits=logits)
    model = adapted(base)
    if not patches_first:
        warpnorm.patch(model, logits=logits)
    got, _, op = compare(stock, model, TOKENS, labels=LABELS)
    assert op == (ALONE if logits or "lm_head" in targets else WITH_HEAD)
    assert (got.logits is None) != logits


def test_generation_gets_its_logits_even_in_training_mode():
    warpnorm.patch(model := copy.deepcopy(stock := llama()), logits=False)
    got, want = (x.generate(TOKENS, max_new_tokens=2, do_sample=False) for x in (model, stock))
    assert got.equal(want)


def test_a_patched_model_compiles_to_one_graph_without_its_logits():
    def change(model):
        warpnorm.patch(model, logits=False)
        model.compile(backend="warpnorm", fullgraph=True)

    got, _, op = compare(llama(), change, TOKENS, labels=LABELS)
    assert op == WITH_HEAD and got.logits is None


@pytest.mark.parametrize(("logits", "compiles"), [(True, False), (False, False), (False, True)])
def test_the_trainer_keeps_the_gain_with_autocast_and_accumulation(logits, compiles, tmp_path):
    def train(model):
        settings = {"max_steps": 1, "per_device_train_batch_size": 1, "bf16": True}
        settings |= {"gradient_accumulation_steps": 2, "gradient_checkpointing": True}
        settings |= {"optim": "sgd", "learning_rate": 1.0, "use_cpu": True, "report_to": []}
        settings |= {"save_strategy": "no", "max_grad_norm": 0}
        data = [{"input_ids": x, "labels": y} for x, y in zip(TOKENS, LABELS, strict=True)]
        arguments = transformers.TrainingArguments(tmp_path, **settings)
        trainer = transformers.Trainer(model, arguments, train_dataset=data)
        before = [x.detach().clone() for x in model.parameters()]
        ops = ops_run(trainer.train)
        changes = [x - y for x, y in zip(model.parameters(), before, strict=True)]
        return changes, ops, trainer.predict(data).predictions

    warpnorm.patch(model := copy.deepcopy(stock := llama()), recompute=True, logits=logits)
    if compiles:
        model.compile(backend="warpnorm")
    (got, ops, predictions), (want, _, _) = train(model), train(stock)
    assert (ALONE if logits else WITH_HEAD) in ops and "aten::_log_softmax_backward_data" not in ops
    assert_all_near(got, want, 0.05)
    assert predictions.shape == (*TOKENS.shape, 32)


def test_the_benchmark_s_peak_is_that_of_a_step_with_arithmetic(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    from harness import peaks

    base, ones = (
        peaks.build(transformer("LlamaModel", **SMALL | {"vocab_size": 2048}).config, "cpu"),
        torch.ones(2, 2),
    )
    measure = partial(peaks.step_peak, base, peaks.SETTINGS["full fine-tune"], tokens=32)
    with peaks.without_arithmetic():
        assert not (ones @ ones).any()
        cheap = [measure(options) for options in peaks.TREATMENTS.values()]
    true = [measure(options) for options in peaks.TREATMENTS.values()]
    assert (ones @ ones).all() and cheap == pytest.approx(true, rel=0.02)
