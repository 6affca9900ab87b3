"""Fine-tunes SmolLM2-135M twice, stock and patched, and shows each step's loss and peak memory.

It trains LoRA adapters under gradient checkpointing, where the loss holds most of the peak.
It needs transformers and peft, downloads the model, and takes a few minutes on a CPU.
"""

import argparse
import copy
import inspect
import os
from itertools import accumulate
from typing import Any

import peft
import torch
import transformers
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

import warpnorm


def forward_and_backward(model: Any, tokens: Tensor) -> tuple[float, float]:
    """The loss, and the most megabytes in use above the weights and the optimiser's state."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        loss = model(tokens, labels=tokens).loss
        loss.backward()
    events = profiler.profiler.kineto_results.events()  # type: ignore[union-attr]
    changes = [event for event in events if event.name() == "[memory]"]
    changes.sort(key=lambda event: event.start_ns())
    return loss.item(), max(accumulate(event.nbytes() for event in changes)) / 1e6


def fine_tune(model: Any, batches: Tensor, device: str) -> list[tuple[float, float]]:
    trained = [parameter for parameter in model.train().parameters() if parameter.requires_grad]
    optimiser = torch.optim.AdamW(trained, lr=1e-3, fused=True)
    history = []
    for tokens in batches.to(device):
        history.append(forward_and_backward(model, tokens))
        optimiser.step()
        optimiser.zero_grad()
    return history


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args(argv)

    text = inspect.getsource(argparse)  # Some text that every machine has.
    ids = transformers.AutoTokenizer.from_pretrained(options.model)(text, verbose=False).input_ids
    if not 0 < options.steps * options.tokens <= len(ids):
        parser.error(f"--steps times --tokens must be from 1 to {len(ids)}")
    batches = torch.tensor(ids[: options.steps * options.tokens]).view(options.steps, 1, -1)

    loader: Any = transformers.AutoModelForCausalLM
    stock = loader.from_pretrained(options.model, dtype=torch.float32, use_cache=False)
    stock.activation_checkpointing_enable()
    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
    stock = peft.get_peft_model(stock, lora)
    patched = copy.deepcopy(stock.to(options.device))
    warpnorm.patch(patched, recompute=True, logits=False)

    histories = [fine_tune(model, batches, options.device) for model in (stock, patched)]
    print("step   stock: loss     peak   warpnorm: loss     peak")
    for step, (before, after) in enumerate(zip(*histories, strict=True), 1):
        print("{:4} {:13.4f} {:5.0f} MB {:16.4f} {:5.0f} MB".format(step, *before, *after))


if __name__ == "__main__":
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or the profiler announces each use.
    main()
