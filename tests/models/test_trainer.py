"""The README's lines under transformers' Trainer, with LoRA, checkpointing and a saved adapter."""

import copy

import peft
import pytest
import torch
import transformers
from model_support import assert_all_near, assert_near, randomised
from safetensors.torch import load_file
from test_backend import DECODER, transformer

import warpnorm
from probes import ops_run

pytestmark = pytest.mark.usefixtures("fresh_compiler")
TOKENS = torch.randint(32, (4, 9), generator=torch.Generator().manual_seed(0))


def trained_adapter(model, folder):
    settings = {"max_steps": 2, "per_device_train_batch_size": 2, "gradient_checkpointing": True}
    settings |= {"optim": "sgd", "learning_rate": 1.0, "use_cpu": True, "report_to": []}
    data = [{"input_ids": row, "labels": row, "unused": "text"} for row in TOKENS]
    trainer = transformers.Trainer(
        model, transformers.TrainingArguments(folder, **settings), train_dataset=data
    )
    ops = ops_run(trainer.train)
    trainer.save_model(folder)
    return load_file(folder / "adapter_model.safetensors"), ops


@pytest.mark.parametrize("compiles", [False, True])
def test_the_saved_adapter_is_stocks_and_the_fused_ops_trained_it(compiles, tmp_path):
    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
    base = randomised(transformer("LlamaForCausalLM", **DECODER))
    stock = peft.get_peft_model(copy.deepcopy(base), lora)
    warpnorm.patch(model := copy.deepcopy(stock), recompute=True)
    if compiles:
        model.compile(backend="warpnorm")
    expected, _ = trained_adapter(stock, tmp_path / "stock")
    got, ops = trained_adapter(model, tmp_path / "fused")
    assert got.keys() == expected.keys() and all(x.any() for x in expected.values())
    assert_all_near([got[key] for key in expected], list(expected.values()), 1e-4)
    assert {"warpnorm::rms_norm", "warpnorm::gated_activation"} <= ops
    assert not {"aten::rsqrt", "aten::silu"} & ops
    assert ("warpnorm::add_rms_norm" in ops) == compiles

    warpnorm.patch(loaded := peft.PeftModel.from_pretrained(base, tmp_path / "fused"))
    assert_near(loaded(TOKENS).logits, stock.eval()(TOKENS).logits, 1e-4)
