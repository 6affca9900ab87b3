"""What a model is timed on, and where such a run's memory and time go."""

import re
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from .zoo import Subject

DECODE_STEPS = 8

Run = Callable[[], Tensor]

# The ops that do the work themselves, by the profiler's names. Attention is two matrix products.
_PRODUCTS = re.compile(r"aten::(\w*mm_?|\w*conv(?!ert)\w*|\w*attention\w*)")


def _first(output: Any) -> Tensor:
    return output if isinstance(output, Tensor) else output[0]


def inference(model: Any, subject: Subject) -> Run:
    """For a language model, one pass over the prompt, and logits for as few tokens as it allows."""
    options: dict[str, Any] = {}
    if subject.generates:
        options["logits_to_keep"] = 1
    elif isinstance(model, transformers.GenerationMixin):
        options["decoder_input_ids"] = subject.inputs[0][:, :1]
    model.eval()
    return torch.no_grad()(lambda: _first(model(*subject.inputs, **options)))


def decode(model: Any, subject: Subject) -> Run:
    """DECODE_STEPS single tokens, on a static cache as long as the prompt."""
    (text,) = subject.inputs
    cache = transformers.StaticCache(model.eval().config, max_cache_len=text.size(1))
    tokens = [text[:, [step]] for step in range(DECODE_STEPS)]
    with torch.no_grad():  # The cache takes its memory at first use, which would be compiled too.
        subject.model(tokens[0], past_key_values=cache, use_cache=True)

    @torch.no_grad()
    def run() -> Tensor:
        cache.reset()
        return [model(token, past_key_values=cache, use_cache=True).logits for token in tokens][-1]

    return run


def training(model: Any, subject: Subject) -> Run:
    """Forward and backward, without an optimiser."""
    options: dict[str, Any] = {"use_cache": False} if subject.generates else {}
    model.train()

    def run() -> Tensor:
        torch.manual_seed(0)  # The same dropout for all.
        if subject.labels is None:
            loss = _first(model(*subject.inputs)).square().mean()
        else:
            loss = model(*subject.inputs, labels=subject.labels, **options).loss
        loss.backward()
        model.zero_grad()
        return loss.detach()

    return run


def peak_bytes(run: Callable[[], object], device: str) -> int:
    """The most that the allocator has out during the run, above what it had before."""
    if device != "cpu":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        run()
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in events if event.name() == "[memory]"))


def share_of_products(run: Run, device: str) -> float:
    """Of the time within torch's ops, that of matrix products, convolutions and attention."""
    on_gpu = [ProfilerActivity.CUDA] * (device != "cpu")
    with profile(activities=[ProfilerActivity.CPU, *on_gpu]) as profiler:
        run()
    field = "device_time_total" if on_gpu else "cpu_time_total"

    def within_products(event: Any) -> float:
        is_fallback = event.name.endswith(("attention", "attention_math"))  # They also do softmax.
        if _PRODUCTS.fullmatch(event.name) and not is_fallback:
            return getattr(event, field)
        return sum(map(within_products, event.cpu_children))

    events: Any = profiler.events()
    outermost = [x for x in events if x.cpu_parent is None and x.device_type.name == "CPU"]
    return sum(map(within_products, outermost)) / sum(getattr(x, field) for x in outermost)
