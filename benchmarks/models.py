"""What one line does for a whole model: `patch`, the backend and `recompute`, beside torch's own.

Downloads the pretrained models from the Hugging Face Hub, and needs timm and diffusers for the
others. Runs on the GPU if there is one.
"""

import argparse
import os
import random
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from unittest import mock

from harness import allocator

if __name__ == "__main__":
    allocator.restart_as_asked()

import torch
import transformers
from torch import nn
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from harness import phases, zoo
from harness.environment import describe
from harness.model_results import ModelResult, ModelRun
from harness.phases import DECODE_STEPS, Run
from harness.results import STEADY
from harness.timing import Entrant, race_until_steady
from harness.treatments import TREATMENTS, twin

MODELS = [
    *("efficientnet_b0", "resnet50", "convnext", "vit", "dit", "mamba2", "vae_decoder", "unet"),
    "openai-community/gpt2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "google-bert/bert-base-uncased",
    "google-t5/t5-small",
]
MEMORY_MODELS = ["llama", "gemma3", "vit", "bert", "resnet50", "efficientnet_b0"]
RIVALS = ["patch", "backend", "inductor"]
MEMORY_RIVALS = [
    *RIVALS,
    "inductor+budget",
    "checkpointing",
    "patch+recompute",
    "backend+recompute",
]
PHASES = {"inference": phases.inference, "decode": phases.decode, "training": phases.training}
ROW = "{:24}{:11}{:19}{:>10}{:>10}  {:28}{:>11}{:>16}{:>16}"


def timed(run: Run) -> tuple[float, torch.Tensor]:
    start = time.perf_counter()
    result = run()
    result.flatten()[0].item()  # Waits for the device.
    return time.perf_counter() - start, result.float()


def quartiles(before: list[float], after: list[float]) -> list[float]:
    """Of the speed-ups of single rounds."""
    ratios = [a / b for a, b in zip(before, after, strict=True)]
    return statistics.quantiles(ratios, method="inclusive")


def rounds(runs: dict[str, Run], seconds: float, patience: float) -> dict[str, list[float]]:
    """Each treatment's times: for `seconds`, and on while one is noisy and `patience` lasts."""
    times: dict[str, list[float]] = {treatment: [] for treatment in runs}
    start = time.perf_counter()

    def enough() -> bool:
        spreads = (quartiles(times["eager"], own) for own in times.values())
        steady = all((high - low) / median < STEADY for low, median, high in spreads)
        return time.perf_counter() - start >= (seconds if steady else max(seconds, patience))

    while len(times["eager"]) < 3 or not enough():
        for treatment in random.sample(list(runs), len(runs)):
            times[treatment].append(timed(runs[treatment])[0])
    return times


def compare(
    name: str, subject: zoo.Subject, phase: str, options: argparse.Namespace
) -> list[ModelResult]:
    """Checks that the treatments agree with eager, then times them in shuffled rounds."""
    torch.compiler.reset()
    models, runs, outputs, first = {}, {}, {}, {}
    for treatment in ["eager", *options.against]:
        if phase == "decode" and treatment not in ("eager", "patch"):
            continue  # A growing cache would be compiled again and again.
        model = models[treatment] = twin(subject.model)
        start = time.perf_counter()
        TREATMENTS[treatment](model)
        runs[treatment] = PHASES[phase](model, subject)
        outputs[treatment] = timed(runs[treatment])[1]
        first[treatment] = time.perf_counter() - start
        expected = outputs["eager"]
        error = ((outputs[treatment] - expected).abs().max() / expected.abs().max()).item()
        draws_its_own_dropout = phase == "training" and "inductor" in treatment
        if not error < 0.05 and not draws_its_own_dropout:
            raise SystemExit(f"{name} with {treatment} is off by {error:.1e}")

    times = rounds(runs, options.seconds, options.patience)
    sizes = {t: phases.memory(m, subject) for t, m in models.items() if phase == "training"}
    results = []
    for treatment in runs:
        own = times[treatment]
        low, speedup, high = quartiles(times["eager"], own)
        seconds = statistics.median(own) / (DECODE_STEPS if phase == "decode" else 1)
        shares = [
            a / b for a, b in zip(sizes.get(treatment, ()), sizes.get("eager", ()), strict=True)
        ]
        figures = seconds, speedup, [low, high], len(own), first[treatment]
        results.append(ModelResult(name, phase, treatment, *figures, *shares))
        memory = [
            f"{size / 1e6:.0f} MB {share:.2f}"
            for size, share in zip(sizes.get(treatment, ()), shares, strict=True)
        ]
        cells = [
            f"{seconds * 1e3:.1f} ms",
            f"{speedup:.2f}x",
            "" if treatment == "eager" else f"{low:.2f} to {high:.2f} in {len(own)} rounds",
            f"{first[treatment]:.1f} s",
        ]
        print(ROW.format(name, phase, treatment, *cells, *memory or ("", "")).rstrip(), flush=True)
    return results


def one_token(device: str, seconds: float, patience: float) -> Iterator[ModelResult]:
    """On a GPU, decoding is bound by this host time."""
    for width in (768, 4096):
        norms = [nn.LayerNorm(width), nn.RMSNorm(width), LlamaRMSNorm(width)]
        norms += [nn.GroupNorm(32, width), nn.BatchNorm1d(width).eval()]
        x = torch.randn(1, width, device=device)
        for stock in (*norms, nn.GELU(), nn.SiLU()):
            TREATMENTS["patch"](patched := twin(stock.to(device)))
            calls = {str(i): Entrant([partial(each, x)]) for i, each in enumerate((stock, patched))}
            with torch.no_grad():
                pair = race_until_steady(
                    calls,
                    device,
                    seconds,
                    patience,
                    lambda pair: max(t.noise for t in pair.values()),
                )
            before, after = (each.host_seconds for each in pair.values())
            name, times = type(stock).__name__, f"{before * 1e6:6.1f} us stock{after * 1e6:6.1f}"
            print(f"{name:14}{width:5}{times} us patched{before / after:6.2f}x")
            yield ModelResult(name, f"1x{width}", "patch", after, before / after)


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, parents=[allocator.PARSER])
    parser.add_argument(
        "models", nargs="*", help=f"Hub names, local folders, or {', '.join(zoo.BUILT)}"
    )
    parser.add_argument("--memory", action="store_true", help="race the ways of training in less")
    parser.add_argument("--one-token", action="store_true", help="time single patched modules")
    parser.add_argument("--against", nargs="+", choices=list(TREATMENTS)[1:], help="beside eager")
    parser.add_argument("--phases", nargs="+", choices=PHASES)
    parser.add_argument("--json", type=Path, help="save the results in this file")
    parser.add_argument("--plot", type=Path, help="draw the training rows into this file")
    parser.add_argument(
        "--tokens", type=int, default=256, help="for a pretrained model, at batch 1"
    )
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], help="default: the model's own")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--seconds", type=float, default=8, help="time spent on each phase")
    parser.add_argument(
        "--patience", type=float, help="the most spent on a noisy phase; default: thrice --seconds"
    )
    parser.add_argument(
        "--warm-cache", action="store_true", help="let Inductor use what it has compiled before"
    )
    options = parser.parse_args(argv)
    if options.patience is None:
        options.patience = 3 * options.seconds
    if options.json and (options.json.is_dir() or not options.json.parent.is_dir()):
        parser.error(f"cannot write {options.json}: name a file in a directory that exists")
    if options.tokens < DECODE_STEPS:
        parser.error(f"--tokens must be at least {DECODE_STEPS}, but got {options.tokens}")
    options.models = options.models or (MEMORY_MODELS if options.memory else MODELS)
    options.against = options.against or (MEMORY_RIVALS if options.memory else RIVALS)
    options.phases = options.phases or (["training"] if options.memory else list(PHASES))
    if options.plot and not ("training" in options.phases and options.plot.parent.is_dir()):
        parser.error(
            f"--plot needs the training phase and an existing folder, but got {options.plot}"
        )
    return options


def race_models(options: argparse.Namespace) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    machine = describe(options.device, peers=[])
    machine["cold_cache"] = not options.warm_cache
    machine["versions"]["transformers"] = transformers.__version__
    print(
        f"{machine['hardware']}, {machine['instruction_set']}, {machine['threads']} threads, "
        f"{machine['allocator']} allocators, torch {torch.__version__}, "
        f"transformers {transformers.__version__}"
    )
    results: list[ModelResult] = []

    def keep(more: Iterable[ModelResult]) -> None:
        results.extend(more)
        if options.json:  # An interrupted run keeps what it has measured.
            ModelRun(machine, results).save(options.json)

    if options.one_token:
        return keep(one_token(options.device, options.seconds, options.patience))
    for treatment in set(options.against) - {"checkpointing"}:  # Imports and probes, paid once.
        TREATMENTS[treatment](warm_up := nn.TransformerEncoderLayer(8, 1, 8).to(options.device))
        warm_up(torch.randn(2, 8, device=options.device))

    print(
        ROW.format(
            "model", "phase", "", "time", "speed-up", "quartiles", "first call", "kept", "peak"
        )
    )
    for name in options.models:
        torch.manual_seed(0)
        subject = zoo.BUILT[name]() if name in zoo.BUILT else zoo.pretrained(name, options.tokens)
        subject = subject.to(options.device, options.dtype and getattr(torch, options.dtype))
        for phase in options.phases:
            if phase != "decode" or (subject.is_language_model and subject.model.can_generate()):
                keep(compare(name.rstrip("/").split("/")[-1], subject, phase, options))
    speedups = defaultdict(list)
    for result in results:
        speedups[result.phase, result.treatment].append(result.speedup)
    for (phase, treatment), values in speedups.items():
        if treatment != "eager":
            mean = statistics.geometric_mean(values)
            print(f"{'geometric mean':24}{phase:11}{treatment:29}{mean:9.2f}x")
    if options.plot:
        from harness.plot import plot_memory

        plot_memory(results, options.plot)


def main(argv: list[str] | None = None) -> None:
    options = parse(argv)
    with tempfile.TemporaryDirectory() as empty:
        cold = {} if options.warm_cache else {"TORCHINDUCTOR_CACHE_DIR": empty}
        with mock.patch.dict(os.environ, cold):
            race_models(options)


if __name__ == "__main__":
    main()
