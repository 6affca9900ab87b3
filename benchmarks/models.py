"""Times pretrained models with and without `warpnorm.patch`: prefill, decode and a training step.

Downloads the models from the Hugging Face Hub. Runs on the GPU if there is one.
"""

import argparse
import copy
import random
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

import warpnorm
from harness.environment import describe

MODELS = [
    "openai-community/gpt2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "google-bert/bert-base-uncased",
    "google-t5/t5-small",
]
DECODE_STEPS = 8
ROW = "{:24}{:10}{:>12}{:>12}{:>10}  {}"


def load(name: str, dtype: torch.dtype, device: str) -> Any:
    config = transformers.AutoConfig.from_pretrained(name)
    loader: Any = transformers.AutoModelForCausalLM
    if config.is_encoder_decoder:
        loader = transformers.AutoModelForSeq2SeqLM
    elif config.model_type == "bert":
        loader = transformers.AutoModelForMaskedLM
    return loader.from_pretrained(name, dtype=dtype).to(device)


def patched_twin(model: Any) -> Any:
    """A patched copy on the very same parameters, so that neither has luckier memory."""
    twin = copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})
    warpnorm.patch(twin)
    return twin


def prefill(model: Any, tokens: Tensor) -> Callable[[], Tensor]:
    """One pass over the prompt, with logits for its last token where the model allows."""
    options: dict[str, Any] = {}
    if model.config.is_encoder_decoder:
        options["decoder_input_ids"] = tokens[:, :1]
    elif model.can_generate():
        options["logits_to_keep"] = 1
    model.eval()
    return torch.no_grad()(lambda: model(tokens, **options).logits)


def decode(model: Any, tokens: Tensor) -> Callable[[], Tensor]:
    """DECODE_STEPS single tokens, on an empty cache."""
    model.eval()
    name, context = "input_ids", {}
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


def training_step(model: Any, tokens: Tensor) -> Callable[[], Tensor]:
    """Forward and backward, without an optimiser."""
    model.train()

    def run() -> Tensor:
        torch.manual_seed(0)  # The same dropout for both.
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        model.zero_grad()
        return loss.detach()

    return run


def saved_megabytes(model: Any, tokens: Tensor) -> float:
    """What autograd keeps for backward, parameters aside."""
    sizes = {}

    def pack(tensor: Tensor) -> Tensor:
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        model.train()(tokens, labels=tokens)
    for parameter in model.parameters():
        sizes.pop(parameter.untyped_storage().data_ptr(), None)
    return sum(sizes.values()) / 1e6


def race(calls: list[Callable[[], Tensor]], seconds: float) -> list[list[float]]:
    """Checks that the calls agree, then times them in shuffled rounds."""
    expected, got = (call().float() for call in calls)
    times: list[list[float]] = [[] for _ in calls]
    error = ((got - expected).abs().max() / expected.abs().max()).item()
    if not error < 0.05:
        raise SystemExit(f"the patched model is off by {error:.1e}")
    deadline = time.perf_counter() + seconds
    while len(times[0]) < 3 or time.perf_counter() < deadline:
        for index in random.sample(range(len(calls)), len(calls)):
            start = time.perf_counter()
            calls[index]().flatten()[0].item()  # Waits for the device.
            times[index].append(time.perf_counter() - start)
    return times


def report(name: str, model: Any, options: argparse.Namespace) -> None:
    pair = (model, patched_twin(model))
    tokens = torch.randint(model.config.vocab_size, (1, options.tokens), device=model.device)
    phases = {"prefill": prefill, "decode": decode, "training": training_step}
    if not model.can_generate():
        del phases["decode"]
    for phase, prepare in phases.items():
        stock, fused = race([prepare(each, tokens) for each in pair], options.seconds)
        steps = DECODE_STEPS if phase == "decode" else 1
        times = [f"{statistics.median(each) / steps * 1e3:.1f} ms" for each in (stock, fused)]
        ratios = [before / after for before, after in zip(stock, fused, strict=True)]
        low, median, high = statistics.quantiles(ratios, method="inclusive")
        spread = f"{low:.2f} to {high:.2f} in {len(ratios)} rounds"
        print(ROW.format(name, phase, *times, f"{median:.2f}x", spread), flush=True)
    before, after = (saved_megabytes(each, tokens) for each in pair)
    sizes = (f"{before:.0f} MB", f"{after:.0f} MB", f"{after / before - 1:+.0%}")
    print(ROW.format(name, "saved", *sizes, ""), flush=True)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, help="Hub names or local folders")
    parser.add_argument("--tokens", type=int, default=256, help="sequence length, at batch 1")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--seconds", type=float, default=8, help="time spent on each row")
    options = parser.parse_args(argv)
    if options.tokens < DECODE_STEPS:
        parser.error(f"--tokens must be at least {DECODE_STEPS}, but got {options.tokens}")

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    machine = describe(options.device, peers=[])
    print(
        f"{machine['hardware']}, {machine['threads']} threads, torch {torch.__version__}, "
        f"transformers {transformers.__version__}, {options.dtype}, {options.tokens} tokens"
    )
    print(ROW.format("model", "phase", "stock", "patched", "change", "quartiles"))
    for name in options.models:
        model = load(name, getattr(torch, options.dtype), options.device)
        report(name.rstrip("/").split("/")[-1], model, options)


if __name__ == "__main__":
    main()
