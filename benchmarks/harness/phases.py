"""What a model is timed on, and what a training step takes from the allocator."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from .zoo import Subject

DECODE_STEPS = 8

Run = Callable[[], Tensor]


def _first(output: Any) -> Tensor:
    return output if isinstance(output, Tensor) else output[0]


def inference(model: Any, subject: Subject) -> Run:
    """For a language model, one pass over the prompt, and logits for as few tokens as it allows."""
    options: dict[str, Any] = {}
    if subject.is_language_model and model.config.is_encoder_decoder:
        options["decoder_input_ids"] = subject.inputs[0][:, :1]
    elif subject.is_language_model and model.can_generate():
        options["logits_to_keep"] = 1
    model.eval()
    return torch.no_grad()(lambda: _first(model(*subject.inputs, **options)))


def decode(model: Any, subject: Subject) -> Run:
    """DECODE_STEPS single tokens, on an empty cache."""
    model.eval()
    (tokens,), name, context = subject.inputs, "input_ids", {}
    if model.config.is_encoder_decoder:
        with torch.no_grad():
            name, context = "decoder_input_ids", {"encoder_outputs": model.encoder(tokens)}

    @torch.no_grad()
    def run() -> Tensor:
        cache = None
        for token in tokens[0, :DECODE_STEPS]:
            output = model(**{name: token.view(1, 1)}, **context, past_key_values=cache)
            cache = output.past_key_values
        return output.logits

    return run


def _loss(model: Any, subject: Subject) -> Tensor:
    torch.manual_seed(0)  # The same dropout for all.
    if subject.is_language_model:
        return model(*subject.inputs, labels=subject.inputs[0]).loss
    return _first(model(*subject.inputs)).square().mean()


def training(model: Any, subject: Subject) -> Run:
    """Forward and backward, without an optimiser."""
    model.train()

    def run() -> Tensor:
        loss = _loss(model, subject)
        loss.backward()
        model.zero_grad()
        return loss.detach()

    return run


def memory(model: Any, subject: Subject) -> tuple[int, int]:
    """The bytes alive between forward and backward, and the most during the step.

    The weights' gradients are there beforehand, as when accumulating, so neither counts them.
    """
    _loss(model, subject).backward()
    if subject.inputs[0].is_cuda:
        torch.cuda.reset_peak_memory_stats()
        before, loss = torch.cuda.memory_allocated(), _loss(model, subject)
        kept = torch.cuda.memory_allocated() - before
        loss.backward()
        peak = torch.cuda.max_memory_allocated() - before
    else:
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
            loss = _loss(model, subject)
            with torch.profiler.record_function("between"):
                loss.backward()
        events = sorted(profiler.profiler.kineto_results.events(), key=lambda e: e.start_ns())
        totals = list(accumulate(e.nbytes() * (e.name() == "[memory]") for e in events))
        kept, peak = totals[[e.name() for e in events].index("between")], max(totals)
    model.zero_grad()
    return kept, peak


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
