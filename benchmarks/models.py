"""What one line does for a whole model: `patch`, the backend and `recompute`, beside torch's own.

Downloads the pretrained models from the Hugging Face Hub, and needs timm and diffusers for the
others. Runs on the GPU if there is one.
"""

import argparse
import os
import random
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import transformers
from torch import nn
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from harness import phases, zoo
from harness.environment import describe
from harness.phases import DECODE_STEPS, Run
from harness.timing import Entrant, race
from harness.treatments import TREATMENTS, twin

MODELS = [
    *("efficientnet_b0", "resnet50", "vit", "vae_decoder", "unet"),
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
# A warm heap on huge pages for all. Otherwise only warpnorm's outputs would get huge pages.
ALLOCATOR = "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=68719476736:glibc.malloc.hugetlb=1"
ROW = "{:24}{:11}{:19}{:>10}{:>10}  {:28}{:>11}{:>16}{:>16}"


@dataclass
class Result:
    model: str
    phase: str
    treatment: str
    speedup: float
    kept: float | None  # As a share of eager's.
    peak: float | None


def timed(run: Run) -> tuple[float, torch.Tensor]:
    start = time.perf_counter()
    result = run()
    result.flatten()[0].item()  # Waits for the device.
    return time.perf_counter() - start, result.float()


def compare(
    name: str, subject: zoo.Subject, phase: str, options: argparse.Namespace
) -> list[Result]:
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

    times: dict[str, list[float]] = defaultdict(list)
    deadline = time.perf_counter() + options.seconds
    while len(times["eager"]) < 3 or time.perf_counter() < deadline:
        for treatment in random.sample(list(runs), len(runs)):
            times[treatment].append(timed(runs[treatment])[0])

    sizes = {t: phases.memory(m, subject) for t, m in models.items() if phase == "training"}
    results = []
    for treatment in runs:
        own = times[treatment]
        ratios = [before / after for before, after in zip(times["eager"], own, strict=True)]
        low, speedup, high = statistics.quantiles(ratios, method="inclusive")
        shares = [
            a / b for a, b in zip(sizes.get(treatment, ()), sizes.get("eager", ()), strict=True)
        ]
        results.append(Result(name, phase, treatment, speedup, *shares or (None, None)))
        memory = [
            f"{size / 1e6:.0f} MB {share:.2f}"
            for size, share in zip(sizes.get(treatment, ()), shares, strict=True)
        ]
        cells = [
            f"{statistics.median(own) / (DECODE_STEPS if phase == 'decode' else 1) * 1e3:.1f} ms",
            f"{speedup:.2f}x",
            "" if treatment == "eager" else f"{low:.2f} to {high:.2f} in {len(own)} rounds",
            f"{first[treatment]:.1f} s",
        ]
        print(ROW.format(name, phase, treatment, *cells, *memory or ("", "")).rstrip(), flush=True)
    return results


def one_token(device: str, seconds: float) -> None:
    """On a GPU, decoding is bound by this host time."""
    for width in (768, 4096):
        norms = [nn.LayerNorm(width), nn.RMSNorm(width), LlamaRMSNorm(width)]
        norms += [nn.GroupNorm(32, width), nn.BatchNorm1d(width).eval()]
        x = torch.randn(1, width, device=device)
        for stock in (*norms, nn.GELU(), nn.SiLU()):
            TREATMENTS["patch"](patched := twin(stock.to(device)))
            calls = {str(i): Entrant([partial(each, x)]) for i, each in enumerate((stock, patched))}
            with torch.no_grad():
                before, after = (t.host_seconds for t in race(calls, device, seconds).values())
            times = f"{before * 1e6:6.1f} us stock{after * 1e6:6.1f} us patched"
            print(f"{type(stock).__name__:14}{width:5}{times}{before / after:6.2f}x")


def plot(results: list[Result], path: Path) -> None:
    from matplotlib.figure import Figure

    results = [
        r
        for r in results
        if r.kept is not None and r.treatment not in ("eager", "patch", "backend")
    ]
    models = list(dict.fromkeys(result.model for result in results))
    treatments = list(dict.fromkeys(result.treatment for result in results))
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    panels = {
        "Kept for backward": lambda r: r.kept,
        "Peak of a step": lambda r: r.peak,
        "Time of a step": lambda r: 1 / r.speedup,
    }
    for axes, (title, value) in zip(
        figure.subplots(1, 3, sharey=True), panels.items(), strict=True
    ):
        for index, treatment in enumerate(treatments):
            own = [result for result in results if result.treatment == treatment]
            rows = [
                models.index(r.model) + (index + 0.5) / len(treatments) * 0.8 - 0.4 for r in own
            ]
            axes.barh(rows, list(map(value, own)), 0.8 / len(treatments), label=treatment)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(title=title, xlabel="share of eager PyTorch's", ylim=(len(models) - 0.5, -0.5))
        axes.set_yticks(range(len(models)), models)
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside lower center", ncols=len(treatments)
    )
    figure.savefig(path, dpi=90)


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "models", nargs="*", help=f"Hub names, local folders, or {', '.join(zoo.BUILT)}"
    )
    parser.add_argument("--memory", action="store_true", help="race the ways of training in less")
    parser.add_argument("--one-token", action="store_true", help="time single patched modules")
    parser.add_argument("--against", nargs="+", choices=list(TREATMENTS)[1:], help="beside eager")
    parser.add_argument("--phases", nargs="+", choices=PHASES)
    parser.add_argument("--plot", type=Path, help="draw the training rows into this file")
    parser.add_argument(
        "--tokens", type=int, default=256, help="for a pretrained model, at batch 1"
    )
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], help="default: the model's own")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--seconds", type=float, default=8, help="time spent on each phase")
    options = parser.parse_args(argv)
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


def main(argv: list[str] | None = None) -> None:
    options = parse(argv)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    machine = describe(options.device, peers=[])
    print(
        f"{machine['hardware']}, {machine['instruction_set']}, {machine['threads']} threads, "
        f"torch {torch.__version__}, transformers {transformers.__version__}"
    )
    if options.one_token:
        return one_token(options.device, options.seconds)
    for treatment in set(options.against) - {"checkpointing"}:  # Imports and probes, paid once.
        TREATMENTS[treatment](warm_up := nn.TransformerEncoderLayer(8, 1, 8).to(options.device))
        warm_up(torch.randn(2, 8, device=options.device))

    print(
        ROW.format(
            "model", "phase", "", "time", "speed-up", "quartiles", "first call", "kept", "peak"
        )
    )
    results = []
    for name in options.models:
        torch.manual_seed(0)
        subject = zoo.BUILT[name]() if name in zoo.BUILT else zoo.pretrained(name, options.tokens)
        subject = subject.to(options.device, options.dtype and getattr(torch, options.dtype))
        for phase in options.phases:
            if phase != "decode" or (subject.is_language_model and subject.model.can_generate()):
                results += compare(name.rstrip("/").split("/")[-1], subject, phase, options)
    speedups = defaultdict(list)
    for result in results:
        speedups[result.phase, result.treatment].append(result.speedup)
    for (phase, treatment), values in speedups.items():
        if treatment != "eager":
            mean = statistics.geometric_mean(values)
            print(f"{'geometric mean':24}{phase:11}{treatment:29}{mean:9.2f}x")
    if options.plot:
        plot(results, options.plot)


if __name__ == "__main__":
    if "GLIBC_TUNABLES" not in os.environ:  # It is read when the process starts.
        os.execve(sys.executable, sys.orig_argv, os.environ | {"GLIBC_TUNABLES": ALLOCATOR})
    with tempfile.TemporaryDirectory() as cache:  # So that first calls are cold.
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or the profiler announces each use.
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        main()
