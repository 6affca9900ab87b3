"""Fine-tunes SmolLM2-135M twice, stock and with `patch(model, recompute=True)`, and compares them.

It needs transformers, downloads the model, and takes a few minutes on a CPU.
"""

import argparse
import copy
import inspect
import os
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

import warpnorm


def with_memory(forward: Callable[[], Tensor], device: str) -> tuple[Tensor, float]:
    """The loss, and the megabytes that computing it leaves allocated until backward."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        loss = forward()
    kind = "cpu" if device == "cpu" else "device"
    return loss, sum(getattr(op, f"self_{kind}_memory_usage") for op in profiler.events()) / 1e6  # type: ignore[union-attr]


def fine_tune(model: Any, batches: Tensor, device: str) -> list[tuple[float, float]]:
    optimiser = torch.optim.AdamW(model.train().parameters(), lr=1e-4, fused=True)
    history = []
    for tokens in batches.to(device):
        loss, megabytes = with_memory(lambda x=tokens: model(x, labels=x).loss, device)  # type: ignore[misc]
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        history.append((loss.item(), megabytes))
    return history


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=5)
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
    patched = copy.deepcopy(stock.to(options.device))
    warpnorm.patch(patched, recompute=True)

    histories = [fine_tune(model, batches, options.device) for model in (stock, patched)]
    print("step   stock: loss  kept      warpnorm: loss  kept")
    for step, (before, after) in enumerate(zip(*histories, strict=True), 1):
        print("{:4} {:13.4f} {:5.0f} MB {:16.4f} {:5.0f} MB".format(step, *before, *after))


if __name__ == "__main__":
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or the profiler announces each use.
    main()
